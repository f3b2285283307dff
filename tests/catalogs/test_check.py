"""`frazil check` tries everything that a run needs, and leaves nothing behind."""

import pytest

from bed.process import HOST, free_port
from bed.servers.faults import always
from bed.servers.rest import Vending, bearer, is_creation, rest_error
from bed.servers.s3 import BUCKET, TemporaryKeys, s3_error
from bed.servers.secure_kafka import USER
from bed.servers.web import forward
from bed.sources.orders import Encoder


def check(shop, status=0):
    done = shop.frazil.call("check", status=status, timeout=120)
    return done.stdout + done.stderr


def line_with(text, word):
    return next(line for line in text.splitlines() if word in line)


def test_it_shows_the_tables_that_a_run_would_make(shop, broker):
    shop.publish_to(broker)
    shop.change()
    clicks = broker.create_topic(f"{shop.name}.clicks")
    broker.send(clicks, [(None, b'{"page": "/"}')])
    shop.frazil.configure(kafka={"topics": [shop.topic, clicks]}, tables={shop.table: {"readers": ["databricks"]}})
    report = check(shop)

    planned = line_with(report, shop.table)
    assert all(word in planned for word in ("key id", "vector"))
    assert any(clicks in line and "append" in line for line in report.splitlines())
    assert [file.name for file in shop.frazil.directory.iterdir()] == ["frazil.toml"]
    assert shop.name not in [group.group_id for group in broker.admin.list_consumer_groups().result().valid]


def test_it_takes_the_file_as_its_argument(shop, broker):
    shop.publish_to(broker)
    shop.change()
    shop.frazil.settings = {}
    assert shop.table in shop.frazil.call("check", "frazil.toml").stdout


@pytest.mark.parametrize("vended", [False, True], ids=["own keys", "vended keys"])
def test_it_writes_to_the_storage_and_leaves_nothing(shop, broker, registry, front, serve, s3, vended):
    vault = TemporaryKeys()
    if vended:
        gate = serve(s3.as_owner, vault)
        front(Vending(vault, s3.address(gate.url)), storage=s3.address(gate.url))
    else:
        gate = serve(forward(s3.url))
        front(storage=s3.properties() | s3.address(gate.url))
    shop.publish_to(broker, Encoder("avro", registry))
    shop.frazil.configure(schema_registry={"url": registry.url})
    shop.change()

    assert shop.table in check(shop)
    assert any(request.method == "PUT" for request in gate.requests(200))
    assert any(path.startswith("/schemas/ids/") for path in registry.requests)
    assert shop.catalog.list_namespaces() == []
    assert s3.objects(shop.name) == {}


def test_it_changes_no_table_that_exists(shop, broker):
    shop.publish_to(broker)
    shop.sync()
    before = set(shop.frazil.warehouse.rglob("*.*")), shop.load().metadata_location
    shop.frazil.configure(defaults={"deletes": "vector"})
    shop.change()

    assert "vector" in line_with(check(shop), shop.table)
    assert (set(shop.frazil.warehouse.rglob("*.*")), shop.load().metadata_location) == before


def test_it_reports_every_failure_with_the_setting_to_change(shop, front):
    front(bearer(lambda _: False))
    nowhere = f"{HOST}:{free_port()}"
    shop.frazil.configure(
        kafka={"brokers": nowhere, "topics": [shop.topic]}, schema_registry={"url": f"http://{nowhere}"}
    )
    report = check(shop, status=1)
    assert all(setting in report for setting in ("kafka.brokers", "schema_registry.url", "credential"))


def test_a_wrong_password(shop, broker):
    shop.publish_to(broker)
    shop.frazil.configure(kafka=broker.sasl("PLAIN", username=USER, password="not-the-password"))
    failure = line_with(check(shop, status=1), "FAILED")
    assert "Authentication failed" in failure
    assert "kafka.properties" in failure


def test_a_missing_topic(shop, broker):
    shop.frazil.configure(kafka={"brokers": broker.brokers, "topics": [shop.topic]})
    assert shop.topic in check(shop, status=1)
    assert shop.topic not in broker.admin.list_topics(timeout=60).topics


def test_avro_without_a_registry(shop, broker, registry):
    shop.publish_to(broker, Encoder("avro", registry))
    shop.change()
    assert "schema_registry" in check(shop, status=1).replace("schema-registry", "schema_registry")


def test_a_partition_column_that_the_topic_lacks(shop, broker):
    shop.publish_to(broker)
    shop.change()
    shop.frazil.configure(defaults={"partition_by": ["day(shipped_at)"]})
    assert "shipped_at" in check(shop, status=1)


def test_a_bucket_that_refuses_writes(shop, broker, s3, serve):
    gate = serve(forward(s3.url), always(lambda request: request.method == "PUT", s3_error(403, "AccessDenied")))
    shop.publish_to(broker)
    shop.change()
    properties = s3.properties() | s3.address(gate.url)
    shop.frazil.configure(catalog={"warehouse": f"s3://{BUCKET}/{shop.name}", "properties": properties})
    report = check(shop, status=1)
    assert "AccessDenied" in report
    assert f"s3://{BUCKET}/{shop.name}" in report


def test_a_catalog_that_will_not_create_the_table(shop, broker, front):
    front(always(is_creation, rest_error(403, "ForbiddenException", "no CREATE_TABLE grant")))
    shop.frazil.configure(kafka={"brokers": broker.brokers, "topics": [shop.topic]})
    assert "not tried" in line_with(check(shop, status=1), "storage")

    shop.publish_to(broker)
    shop.change()
    assert "no CREATE_TABLE grant" in line_with(check(shop, status=1), "FAILED")
