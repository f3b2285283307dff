"""Connectors with transforms and routes, run on dumps. test_takeover.py compares transforms with the real sink."""

import dataclasses
import datetime
import json

import pytest
from pyiceberg.catalog.sql import SqlCatalog

from bed import readers
from bed.servers.apache_sink import TABULAR, chain, connector, write_connector
from bed.sources import corpus
from bed.stream.debezium import Table
from bed.stream.dump import Log, Record, flatten
from bed.stream.encoding import Converter
from bed.stream.schemas import DOUBLE, INT, LONG, STRING, struct, with_schema
from bed.tables.decode import decoded
from bed.tables.files import SECRET, contents

TOPIC = "shop.public.items"
NOON = datetime.datetime(2023, 11, 14, 12, tzinfo=datetime.UTC)
NOON_MS = 1_699_963_200_000
DEBEZIUM = ("DebeziumTransform", {})
UPSERTS = {"connector.class": TABULAR, "iceberg.tables.cdc-field": "_cdc.op"}
TEXT = {"value.converter": "StringConverter"}


class Sink:
    """Each call of `feed` is another run over a longer dump, so each is a restart."""

    def __init__(self, frazil):
        self.frazil, self.lake, self._log = frazil, frazil.directory / "lake", Log()

    def configure(self, more, topic=TOPIC):
        keys = connector("items", self.lake, topic, {"iceberg.tables.evolve-schema-enabled": "true"} | more)
        self.file = write_connector(self.frazil.directory / "connector.json", keys)

    def feed(self, *records, status=0):
        for record in flatten(records):
            self._log.append(record)
        dump = self.frazil.directory / "dump.jsonl"
        dump.write_bytes(self._log.dump())
        return self.frazil.run(self.file, "--from-file", dump, status=status)

    def table(self, name="lake.orders"):
        catalog = SqlCatalog("iceberg", uri=f"sqlite:///{self.lake / 'catalog.db'}", warehouse=f"file://{self.lake}")
        return catalog.load_table(name)

    def rows(self, *columns, name="lake.orders"):
        """In the order of the first column."""
        rows = readers.rows(self.table(name).scan().to_arrow(), columns[0])
        return [tuple(row[column] for column in columns) for row in rows]

    def types(self, name="lake.orders"):
        return {field.name: str(field.field_type) for field in self.table(name).schema().fields}


@pytest.fixture
def sink(frazil):
    return Sink(frazil)


def plain(value, topic=TOPIC, **more):
    return Record(topic, None, value, **more)


RESHAPING = chain(
    ("Flatten$Value", {"delimiter": "_"}),
    ("ReplaceField$Value", {"blacklist": "note", "renames": "user_name:name,n:id"}),
    ("CopyValue", {"source.field": "at", "target.field": "day"}),
    ("TimestampConverter$Value", {"field": "at", "target.type": "Timestamp"}),
    ("TimestampConverter$Value", {"field": "day", "target.type": "string", "format": "d MMM yyyy"}),
    ("Cast$Value", {"spec": "price:int32,user_age:string"}),
    ("MaskField$Value", {"fields": "name", "replacement": "someone"}),
    ("InsertField$Value", {"static.field": "site", "static.value": "west"}),
)
EVENT = struct(
    {"n": LONG, "at": LONG, "price": DOUBLE, "note": STRING, "user": struct({"name": STRING, "age": INT}, "User")},
    "Event",
)


@pytest.mark.parametrize("form", ["json", "schemaless", "avro", "converted"])
def test_a_chain_gives_the_same_rows_in_each_form_and_after_restarts(sink, frazil, registry, form):
    avro = {"value.converter": "AvroConverter", "value.converter.schema.registry.url": registry.url}
    sink.configure(RESHAPING | (avro if form == "avro" else {}))
    if form == "converted":
        printed = frazil.call("convert", sink.file).stdout
        sink.file = frazil.directory / "converted.toml"
        sink.file.write_text(printed)

    def event(n, at, user):
        value = {"n": n, "at": at, "price": n + 0.9, "note": "x", "user": user}
        record = plain(value if form == "schemaless" else with_schema(EVENT | {"optional": False}, value))
        return Converter(registry)(record) if form == "avro" else record

    sink.feed(event(1, None, None), event(2, NOON_MS, {"name": "Ann", "age": 30}))
    sink.feed(event(3, NOON_MS + 1000, {"name": None, "age": 4}))
    assert sink.rows("id", "at", "day", "price", "name", "user_age", "site") == [
        (1, None, None, 1, None, None, "west"),
        (2, NOON, "14 Nov 2023", 2, "someone", "30", "west"),
        (3, NOON + datetime.timedelta(seconds=1), "14 Nov 2023", 3, None, "4", "west"),
    ]
    assert set(sink.types()) == {"id", "at", "day", "price", "name", "user_age", "site"}


def test_a_value_that_cannot_be_converted_is_a_bad_record_and_hidden_values_reach_no_file(sink, frazil):
    hiding = chain(
        ("Cast$Value", {"spec": "n:int8"}),
        ("MaskField$Value", {"fields": "email"}),
        ("ReplaceField$Value", {"exclude": "copy"}),
    )
    sink.configure(hiding)
    records = [plain({"n": n, "email": SECRET, "copy": SECRET}) for n in (1, SECRET, 3)]
    said = sink.feed(records, status=1).stderr
    assert all(words in said for words in (TOPIC, "partition 0", "offset 1", '"n"', "int8"))
    assert SECRET not in said

    sink.configure(hiding | {"errors.tolerance": "all"})
    sink.feed()
    assert sink.rows("n", "email") == [(1, ""), (3, "")]
    assert len(sink.table("frazil_internal.dead_letters").scan().to_arrow()) == 1

    def holders():
        files = contents(sink.lake) | contents(frazil.state_dir)
        return [path for path, data in files.items() if SECRET.encode() in decoded(path, data)]

    assert not holders()
    sink.configure({"iceberg.tables": "lake.clear"})
    sink.feed()
    assert holders()


def test_filters_and_conditions(sink):
    predicates = {
        "predicates": "gone,test,eu",
        "predicates.gone.type": "RecordIsTombstone",
        "predicates.test.type": "org.apache.kafka.connect.transforms.predicates.HasHeaderKey",
        "predicates.test.name": "test",
        "predicates.eu.type": "TopicNameMatches",
        "predicates.eu.pattern": "eu",
    }
    steps = chain(
        ("Filter", {"predicate": "gone"}),
        ("Filter", {"predicate": "test"}),
        ("RegexRouter", {"regex": r"shop\.(.*)", "replacement": "$1"}),
        ("MaskField$Value", {"fields": "v", "predicate": "eu"}),
        ("InsertField$Value", {"topic.field": "abroad", "predicate": "eu", "negate": "true"}),
    )
    sink.configure(steps | predicates, "shop.eu,shop.us")
    sink.feed(plain({"n": 1, "v": "a"}, "shop.eu"), plain({"n": 2, "v": "b"}, "shop.us"), plain(None, "shop.eu"))
    sink.feed(plain({"n": 3, "v": "c"}, "shop.us", headers=[("test", "")]), plain({"n": 4, "v": "d"}, "shop.eu"))
    assert sink.rows("n", "v", "abroad") == [(1, "", None), (2, "b", "us"), (4, "", None)]


@pytest.mark.parametrize("schemas", [True, False])
@pytest.mark.parametrize("id_columns", [{"iceberg.tables.default-id-columns": "item"}, {}], ids=["named", "kafka"])
def test_upserts_by_a_renamed_key_and_a_flattened_operation(sink, schemas, id_columns):
    source = Table({"v": STRING, "at": LONG}, schemas=schemas)
    steps = chain(
        DEBEZIUM,
        ("ReplaceField$Value", {"renames": "id:item,v:id"}),
        ("TimestampConverter$Value", {"field": "at", "target.type": "Timestamp"}),
        ("Flatten$Value", {"delimiter": "_"}),
    )
    sink.configure(steps | UPSERTS | {"iceberg.tables.cdc-field": "_cdc_op"} | id_columns)
    sink.feed(source.insert(id=1, v="a", at=0), source.insert(id=2, v="b", at=0), source.insert(id=3, v="c", at=0))
    sink.feed(source.update(id=1, v="__debezium_unavailable_value", at=NOON_MS), source.delete(id=2))
    assert sink.rows("item", "id", "_cdc_op", "_cdc_key_id") == [(1, "a", "U", 1), (3, "c", "I", 3)]
    assert sink.rows("item", "at")[0] == (1, NOON)


def test_an_upsert_stops_where_a_transform_has_changed_the_kafka_key(sink):
    sink.configure(chain(DEBEZIUM, ("MaskField$Value", {"fields": "id"})) | UPSERTS)
    assert "id columns" in sink.feed(Table().insert(id=1, v="a"), status=2).stderr


def test_value_to_key_gives_the_key_of_an_upsert_and_is_noted_otherwise(sink, frazil):
    steps = chain(("ValueToKey", {"fields": "n"}), ("ExtractField$Key", {"field": "n"}))
    sink.configure(steps)
    assert "changes only the Kafka key" in frazil.call("convert", sink.file).stdout
    sink.configure(steps | {"connector.class": TABULAR, "iceberg.tables.upsert-mode-enabled": "true"})
    sink.feed(plain({"n": 1, "v": "a"}), plain({"n": 2, "v": "b"}))
    sink.feed(plain({"n": 1, "v": "c"}))
    assert sink.rows("n", "v") == [(1, "c"), (2, "b")]


def test_extract_field_skips_a_null_with_a_warning(sink):
    source = Table()
    sink.configure(chain(("ExtractField$Value", {"field": "after"})))
    assert "field to extract is null" in sink.feed(source.insert(id=1, v="a"), source.delete(id=1)).stderr
    sink.feed(source.insert(id=2, v="b"))
    assert sink.rows("id", "v") == [(1, "a"), (2, "b")]


def test_text_is_hoisted(sink):
    sink.configure(chain(("HoistField$Value", {"field": "line"})) | TEXT)
    sink.feed(plain(b"a b"))
    sink.feed(plain(b'{"c": 1}'))
    assert sink.rows("line") == [("a b",), ('{"c": 1}',)]


def test_json_becomes_maps(sink):
    sink.configure(chain(("JsonToMapTransform", {})) | TEXT)
    sink.feed(plain({"n": 1, "o": {"a": [1, 2]}}))
    sink.feed(plain({"n": 5_000_000_000, "o": {"b": "x"}, "more": [1, "a"]}))
    assert sink.rows("n", "o", "more") == [(1, [("a", "[1,2]")], None), (5_000_000_000, [("b", "x")], ["1", "a"])]


def test_dms_records_are_upserted(sink):
    def change(operation, **data):
        metadata = {"operation": operation, "timestamp": "2023-11-14T12:00:00Z", "schema-name": "s", "table-name": "t"}
        return plain({"data": data, "metadata": metadata})

    sink.configure(chain(("DmsTransform", {})) | UPSERTS | {"iceberg.tables.default-id-columns": "n"})
    sink.feed(plain({"control": {}, "metadata": {}}), change("load", n=1, v="a"), change("insert", n=2, v="b"))
    sink.feed(change("update", n=1, v="c"), change("delete", n=2))
    assert sink.rows("n", "v", "_cdc") == [(1, "c", {"op": "U", "ts": "2023-11-14T12:00:00Z", "source": "s.t"})]


def test_mongodbs_documents_become_columns(sink):
    case, topic = corpus.Case("mongo-basic"), "cdc.shop.products"
    records = [record for record in case.records if record.topic == topic]
    # One array has several types, and `qty` changes its type.
    parse = ("MongoDebeziumTransform", {"array_handling_mode": "document"})
    sink.configure(chain(parse, DEBEZIUM, ("ReplaceField$Value", {"exclude": "qty"})) | UPSERTS, topic)
    sink.feed(records[:8])
    sink.feed(records[8:])
    lines = (case.directory / "expected" / f"{topic}.jsonl").read_text().splitlines()
    expected = sorted((own["_id"], own.get("name"), own.get("size")) for own in map(json.loads, lines))
    assert sink.rows("_id", "name", "size") == expected
    assert sink.rows("_id", "tags")[2][1] == {"_0": "a", "_1": "b", "_2": 3}
    types = sink.types()
    assert [types[name] for name in ("big", "made", "raw", "price")] == ["long", "timestamptz", "binary", "string"]

    mixed = [record for record in case.records if record.topic == "cdc.shop.mixed_keys"]
    keys = chain(("MongoDebeziumTransform", {}), DEBEZIUM) | UPSERTS | {"iceberg.tables": "lake.mixed"}
    sink.configure(keys, "cdc.shop.mixed_keys")
    assert "could share a row" in sink.feed(mixed, status=1).stderr


def test_without_a_route_field_every_table_gets_every_record(sink):
    sink.configure({"iceberg.tables": "lake.a,lake.b"})
    sink.feed(plain({"n": 1}))
    sink.feed(plain({"n": 2}))
    assert sink.rows("n", name="lake.a") == sink.rows("n", name="lake.b") == [(1,), (2,)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_records_are_routed_by_a_field_that_a_transform_made(sink, dynamic):
    listed = {"iceberg.tables": "lake.a,lake.b"} | {f"iceberg.table.lake.{n}.route-regex": f".*{n}" for n in "ab"}
    routes = {"iceberg.tables.dynamic-enabled": "true"} if dynamic else listed
    sink.configure(chain(("Flatten$Value", {"delimiter": "_"})) | routes | {"iceberg.tables.route-field": "goes_to"})
    sink.feed(plain({"n": 1, "goes": {"to": "lake.a"}}), plain({"n": 2, "goes": {"to": "lake.b"}, "own": 1}))
    sink.feed(plain({"n": 3, "goes": {"to": "lake.a"}}))
    assert (sink.rows("n", name="lake.a"), sink.rows("n", name="lake.b")) == ([(1,), (3,)], [(2,)])
    assert "own" not in sink.types("lake.a")


def test_shards_with_the_same_ids_are_kept_apart_by_an_inserted_topic(sink):
    east, west = Table(name="east"), Table(name="west")
    steps = chain(DEBEZIUM, ("InsertField$Value", {"topic.field": "shard"}))
    sink.configure(steps | UPSERTS | {"iceberg.tables.default-id-columns": "shard,id"}, f"{east.topic},{west.topic}")
    sink.feed(east.insert(id=1, v="a"), west.insert(id=1, v="b"), west.insert(id=2, v="c"))
    sink.feed(east.update(id=1, v="d"), west.delete(id=1))
    assert sink.rows("v", "shard", "id") == [("c", west.topic, 2), ("d", east.topic, 1)]


def test_routed_upserts_of_one_id_in_several_kinds_stay_apart(sink):
    def change(table, operation, **data):
        metadata = {"operation": operation, "timestamp": "2023-11-14T12:00:00Z", "schema-name": "lake"}
        return plain({"data": data, "metadata": metadata | {"table-name": table}})

    routes = {
        "iceberg.tables.dynamic-enabled": "true",
        "iceberg.tables.route-field": "_cdc.source",
    }
    keys = {"iceberg.table.lake.a.id-columns": "n", "iceberg.table.lake.b.id-columns": "m"}
    sink.configure(chain(("DmsTransform", {})) | UPSERTS | routes | keys)
    sink.feed(change("a", "insert", n=1, v="a"), change("a", "insert", n=2, v="b"), change("b", "insert", m=1, n=1))
    sink.feed(change("b", "insert", m=2), change("b", "insert", m=3, n=2), change("b", "delete", m=3, n=2))
    assert sink.rows("n", "v", name="lake.a") == [(1, "a"), (2, "b")]
    assert sink.rows("m", "n", name="lake.b") == [(1, 1), (2, None)]
    assert "m" not in sink.types("lake.a")


def test_source_tables_that_share_a_topic_are_routed_one_by_one(sink):
    orders, users = Table(name="orders"), Table(name="users")
    routes = {
        "iceberg.tables.dynamic-enabled": "true",
        "iceberg.tables.route-field": "_cdc.target",
    }
    steps = chain(("DebeziumTransform", {"cdc.target.pattern": "lake.{table}"}))
    sink.configure(steps | UPSERTS | routes | {"iceberg.tables.default-id-columns": "id", "frazil.routing.value": ""})
    records = [orders.insert(id=1, v="a"), orders.insert(id=2, v="b"), users.insert(id=1, v="c"), users.insert(id=2)]
    sink.feed(dataclasses.replace(record, topic=TOPIC) for record in flatten([records, users.delete(id=2)]))
    assert sink.rows("id", "v") == [(1, "a"), (2, "b")]
    assert sink.rows("id", "v", name="lake.users") == [(1, "c")]


def test_a_transform_that_is_not_listed_gets_a_warning_unless_it_looks_misspelt(sink):
    listed = {"transforms": "flat", "transforms.flat.type": "org.apache.kafka.connect.transforms.Flatten$Value"}
    sink.configure(listed | {"transforms.retired.type": "org.example.Gone"})
    assert "transforms.retired.type" in sink.feed(plain({"n": 1})).stderr
    sink.configure(listed | {"transforms.flta.delimiter": "_"})
    assert "did you mean flat?" in sink.feed(status=2).stderr
