"""This suite kills its broker, so it has servers of its own. They stop when it ends."""

import pytest

from bed.fixtures import glue, glue_server, rest, s3  # noqa: F401
from bed.jobs.site import Site
from bed.servers.kafka import Kafka


@pytest.fixture(scope="package")
def broker(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("faults-kafka"), {"log.cleaner.backoff.ms": 500}) as server:
        yield server


@pytest.fixture
def kafka(broker):
    """Each test finds the broker up and without topics, however the one before it ended."""
    yield broker
    if not broker.process.running():
        broker.start()
    if topics := [name for name in broker.admin.list_topics(timeout=60).topics if not name.startswith("__")]:
        for deleted in broker.admin.delete_topics(topics).values():
            deleted.result()


@pytest.fixture
def site(kafka, rest, s3, frazil):  # noqa: F811
    with Site(frazil, kafka, rest, s3) as ready:
        yield ready
