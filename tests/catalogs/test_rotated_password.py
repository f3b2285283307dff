"""`frazil serve` has Kafka clients of its own, for the connectors' topic."""

import pytest

from bed.api import Worker
from bed.servers.secure_kafka import USER

pytestmark = pytest.mark.full


def test_the_connectors_topic_is_read_with_a_rotated_password(frazil, broker, tmp_path):
    secret = tmp_path / "password"
    secret.write_text("an-expired-password")
    login = broker.sasl("PLAIN", username=USER, password=f"${{file:{secret}}}")
    frazil.configure(kafka=login, api={"config_topic": "rotated-connectors"})
    with Worker(frazil, "serve") as worker:
        worker.process.wait_until(lambda: b"the connectors' topic" in worker.ask("GET", "/readyz").body, "a refusal")
        secret.write_text(broker.password)
        worker.process.wait_until(lambda: worker.ask("GET", "/connectors").status == 200, "the new password", 45)
        assert broker.password not in worker.process.output()
