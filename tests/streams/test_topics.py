"""Flattened and plain topics, and which table a topic feeds."""

import pytest

from bed.jobs.sink import ITEMS, assert_mentions
from bed.stream.avro import datum, framed
from bed.stream.debezium import PLACEHOLDER, Table, tombstone
from bed.stream.dump import Record
from bed.stream.schemas import STRING

TOPIC = "shop.public.items"
CONTEXT = [("__debezium.context.connectorName", "postgresql"), ("__debezium.context.connectorLogicalName", "shop")]


@pytest.mark.parametrize("encoding", ["json", "schemaless", "avro"])
@pytest.mark.parametrize("mode", ["drop", "tombstone", "rewrite", "rewrite-with-tombstone"])
def test_flattened_records_in_each_delete_mode(sink, request, mode, encoding):
    """Under `delete-to-tombstone` the topic looks as it does under `tombstone`."""
    if encoding == "avro":
        request.getfixturevalue("avro")
    table = Table(schemas=encoding != "schemaless")

    def flat(deleted="false", **row):
        return (
            table.flattened(row, {"__deleted": deleted}) if "rewrite" in mode else table.flattened(row, headers=CONTEXT)
        )

    sink.feed(flat(id=1, v="a"), flat(id=2, v="b"), flat(id=3, v="c"))
    deletes = [flat("true", id=2)] * ("rewrite" in mode) + [tombstone(flat(id=2))] * ("tombstone" in mode)
    sink.feed(flat(id=1, v="new"), deletes, flat(id=3, v=PLACEHOLDER))
    kept = [{"id": 2, "v": "b"}] if mode == "drop" else []
    assert sink.rows() == [{"id": 1, "v": "new"}, *kept, {"id": 3, "v": "c"}]


def test_flattened_records_lose_the_added_fields_and_keep_lookalikes(sink):
    table = Table({"op": STRING, "source": STRING})

    def flat(operation, **row):
        return table.flattened(row, {"__op": operation, "__table": "items", "__lsn": 7, "__source_ts_ms": 1})

    sink.feed(flat("r", id=1, op="d", source="web"), flat("c", id=2), flat("d", id=2))
    assert sink.rows() == [{"id": 1, "op": "d", "source": "web"}]


def test_a_plain_topic_is_appended_with_a_warning_about_tombstones(sink):
    log = sink.feed([Record(TOPIC, b"k", value) for value in ({"id": 1}, {"id": 1}, None, {"id": 2})])
    assert sink.rows() == [{"id": 1}, {"id": 1}, {"id": 2}]
    assert_mentions(log, "tombstone")
    assert sink.frazil.tables()[ITEMS]["changelog"] is None
    assert sink.offsets() == {0: 4}


@pytest.mark.parametrize(
    ("key", "column", "want"),
    [
        (lambda n: f"user-{n}".encode(), "_key", ["user-1", "user-3"]),
        (lambda n: {"schema": {"type": "int32", "optional": False}, "payload": n}, "_key", [1, 3]),
        (lambda n: {"user": n}, "user", [1, 3]),
    ],
    ids=["text", "number", "object"],
)
def test_a_plain_topic_is_upserted_by_its_kafka_key(sink, key, column, want):
    sink.set(mode="upsert")
    sink.feed([Record(TOPIC, key(n), {"v": "old"}) for n in (1, 2, 3)])
    sink.feed(Record(TOPIC, key(1), {"v": "new"}), Record(TOPIC, key(2), None))
    assert sink.rows(by=column) == [{column: want[0], "v": "new"}, {column: want[1], "v": "old"}]


def test_text_keys_that_look_like_json_stay_apart(sink):
    sink.set(mode="upsert")
    keys = ["a", "007", "7", "7.0", "true", "{oops"]
    sink.feed([Record(TOPIC, key.encode(), {"v": key}) for key in keys])
    assert sink.column("v", by="_key") == {key: key for key in keys}


def test_a_plain_topic_is_upserted_by_named_columns(sink):
    sink.set(key=["region", "id"])
    rows = [{"region": region, "id": 1, "v": v} for region, v in ["a1", "b2", "a3"]]
    sink.feed(Record(TOPIC, None, rows[0]), Record(TOPIC, b"ignored", rows[1]))
    sink.feed(Record(TOPIC, None, rows[2]))
    assert sink.rows(by="v") == rows[1:]


def test_a_record_without_its_key_column_is_bad(sink):
    sink.set(mode="upsert", key=["sku"])
    log = sink.feed(Record(TOPIC, None, {"sku": "a"}), Record(TOPIC, None, {"sku": None}), status=1)
    assert_mentions(log, "sku", "offset 1")


def test_key_gives_a_keyless_debezium_table_one(sink):
    sink.set(key=["code"])
    table = Table({"code": STRING, "v": STRING}, key=())
    sink.feed(table.insert(code="a", v="1"), table.insert(code="b", v="1"), table.insert(code="c", v="1"))
    sink.feed(
        table.insert(code="a", v="2"),
        table.delete(code="b", v="1"),
        table.update({"code": "c", "v": "1"}, code="d", v="1"),
    )
    assert sink.column("v", by="code") == {"a": "2", "d": "1"}


@pytest.mark.parametrize("mode", ["append", "upsert"])
def test_plain_avro_with_an_avro_key(sink, registry, mode):
    sink.configure(schema_registry={"url": registry.url}, defaults={"mode": mode})
    schema = {"type": "record", "name": "Click", "fields": [{"name": "id", "type": "int"}]}
    key_id, value_id = registry.register("key", '"string"'), registry.register("value", schema)
    sink.feed(
        Record(TOPIC, framed(key_id, datum("string", "k")), framed(value_id, datum(schema, {"id": n}))) for n in (1, 2)
    )
    assert sink.rows() == ([{"id": 1}, {"id": 2}] if mode == "append" else [{"_key": "k", "id": 2}])


def test_tables_are_named_after_topics(sink):
    topics = {
        "clicks": "default.clicks",
        "web.clicks": "web.clicks",
        "Shop.My-Schema.Order-Lines": "shop_my_schema.order_lines",
        "erp.sales.dbo.orders": "erp_sales.dbo_orders",
    }
    sink.feed(Record(topic, None, {"id": 1}) for topic in topics)
    assert {table["topics"][0]: name for name, table in sink.frazil.tables().items()} == topics


def test_a_template_names_tables_otherwise(sink):
    sink.configure(naming={"table": "lake.{schema}_{table}"})
    sink.feed(Table().insert(id=1))
    assert sink.names() == {"lake.public_items"}


@pytest.mark.parametrize("together", [True, False], ids=["one run", "a run each"])
def test_two_topics_that_land_on_one_name_are_an_error(sink, together):
    first, second = Table(topic="shop.public.a-b").insert(id=1), Table(topic="shop.public.a_b").insert(id=2)
    if not together:
        sink.feed(first)
    assert_mentions(sink.feed([first] * together, second, status=2), "shop.public.a-b", "shop.public.a_b")
    assert all(len(sink.rows(name)) <= 1 for name in sink.names())


def test_topics_share_an_append_only_table(sink):
    sink.set("lake.all", topics=["a", "b"], mode="append", metadata_columns=["topic"])
    sink.feed(Record("a", None, {"id": 1}), Record("b", None, {"id": 2, "v": "x"}))
    sink.feed(Record("a", None, {"id": 3}))
    assert sink.column("_topic", "lake.all") == {1: "a", 2: "b", 3: "a"}


def test_topics_share_a_table_whose_key_holds_the_topic(sink):
    sink.set("lake.all", topics=["eu.public.items", "us.public.items"], key=["_topic", "id"])
    eu, us = Table(topic="eu.public.items"), Table(topic="us.public.items")
    sink.feed(
        eu.insert(id=1, v="eu 1"), us.insert(id=1, v="us 1"), us.insert(id=2, v="us 2"), eu.insert(id=2, v="eu 2")
    )
    sink.feed(us.delete(id=2))
    assert sorted(sink.arrow("lake.all")["v"].to_pylist()) == ["eu 1", "eu 2", "us 1"]
    sink.feed(eu.truncate())
    assert sink.rows("lake.all") == [{"_topic": "us.public.items", "id": 1, "v": "us 1"}]


def test_topics_may_not_share_an_upserted_table_otherwise(sink):
    sink.set("lake.all", topics=["a", "b"], mode="upsert")
    assert_mentions(sink.feed(Table(topic="a").insert(id=1), status=2), "lake.all", "_topic")


@pytest.mark.parametrize("asked_for", [{}, {"topics_regex": "shop.*"}])
def test_excluded_topics_are_left_out(sink, asked_for):
    sink.configure(kafka=asked_for | {"exclude_topics_regex": r".*\.audit_\w+"})
    audit = Table(name="audit_log")
    assert_mentions(sink.feed(audit.insert(id=1), status=2), "exclude_topics_regex")
    sink.feed(Table().insert(id=1), Table(name="no_audit_log").insert(id=1))
    assert sink.names() == {ITEMS, "shop_public.no_audit_log"}
    sink.set("shop.audit", topics=[audit.topic])
    assert_mentions(sink.feed(status=2), audit.topic, "exclude_topics_regex")
