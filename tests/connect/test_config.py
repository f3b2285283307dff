"""Connector files as Frazil's settings. The records come from dumps; test_takeover.py compares with the real sink."""

import json
import tomllib

import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from bed import readers
from bed.servers.apache_sink import JSON_CONVERTER, TABULAR, connector, transforms, write_connector
from bed.servers.kafka import write_properties
from bed.sources.orders import COLUMNS, Dump, Orders

TOPIC = "shop.public.orders"
BROKERS = "kafka.invalid:9092"  # Only printed: the records come from dumps.
UPSERTS = {"connector.class": TABULAR, "iceberg.tables.default-id-columns": "id"}
BY_TARGET = {"iceberg.tables.dynamic-enabled": "true", "iceberg.tables.route-field": "_cdc.target"}


class Sink:
    """Frazil with a connector's file, and a dump of changing orders."""

    def __init__(self, frazil):
        self.frazil, self.lake = frazil, frazil.directory / "lake"
        self.orders = Orders()
        self.events = [*self.orders.snapshot(20), *self.orders.changes(60)]
        self.envelopes = [envelope for _, envelope in self.events if envelope]
        self.dump = self.dump_of(TOPIC)

    def dump_of(self, topic):
        dump = Dump(self.frazil.directory / f"{topic}.jsonl", topic, 2)
        dump.add(self.events)
        return dump.path

    def keys(self, more):
        return connector("orders", self.lake, TOPIC, more)

    def file(self, more):
        return write_connector(self.frazil.directory / "connector.json", self.keys(more))

    def run(self, more, status=0, dump=None):
        return self.frazil.run(self.file(more), "--from-file", dump or self.dump, status=status)

    def catalog(self):
        self.lake.mkdir(exist_ok=True)
        return SqlCatalog("iceberg", uri=f"sqlite:///{self.lake / 'catalog.db'}", warehouse=f"file://{self.lake}")

    def table(self, name="lake.orders"):
        return self.catalog().load_table(name)

    def rows(self, name="lake.orders"):
        return readers.rows(self.table(name).scan().to_arrow(), "id")

    def create(self, **columns):
        self.catalog().create_namespace("lake")
        return self.catalog().create_table("lake.orders", pa.schema(columns))


@pytest.fixture
def sink(frazil):
    return Sink(frazil)


@pytest.mark.parametrize("form", ["body", "object", "properties", "converted"])
def test_each_form_of_file_gives_the_same_table(sink, frazil, form):
    more = transforms(debezium={})
    file = sink.file(more)
    if form == "object":
        file.write_text(json.dumps(sink.keys(more)))
    elif form == "properties":
        file = write_properties(frazil.directory / "connector.properties", sink.keys(more))
    elif form == "converted":
        printed = frazil.call("convert", file).stdout
        file = frazil.directory / "converted.toml"
        file.write_text(printed)
    frazil.run(file, "--from-file", sink.dump)

    assert sink.table().schema().column_names[: len(COLUMNS)] == COLUMNS.names
    got = sorted((row["id"], row["_cdc"]["op"], row["due"] or 0) for row in sink.rows())
    changes = {"r": "I", "c": "I", "u": "U", "d": "D"}
    rows = [(event["after"] or event["before"], changes[event["op"]]) for event in sink.envelopes]
    assert got == sorted((row["id"], change, row["due"] or 0) for row, change in rows)


@pytest.mark.parametrize(
    "more",
    [
        transforms(debezium={}) | {"iceberg.tables.cdc-field": "_cdc.op"},
        transforms(unwrap={"add.fields": "op", "delete.handling.mode": "rewrite"})
        | {"iceberg.tables.cdc-field": "__op"},
    ],
    ids=["debezium", "unwrap"],
)
def test_a_cdc_field_upserts_and_deletes(sink, more):
    sink.run(UPSERTS | more)
    expected = sink.orders.table().select(["id", "sku", "price"]).to_pylist()
    assert [{name: row[name] for name in ("id", "sku", "price")} for row in sink.rows()] == expected


def test_upsert_mode_alone_keeps_deleted_rows_as_the_sink_does(sink):
    sink.run(UPSERTS | transforms(debezium={}) | {"iceberg.tables.upsert-mode-enabled": "true"})
    deleted = sorted(event["before"]["id"] for event in sink.envelopes if event["op"] == "d")
    assert deleted
    assert [row["id"] for row in sink.rows() if row["_cdc"]["op"] == "D"] == deleted
    assert [row["id"] for row in sink.rows() if row["_cdc"]["op"] != "D"] == sorted(sink.orders.written_by)


def plain_dump(frazil, values):
    lines = ({"topic": TOPIC, "partition": 0, "offset": n, "payload": json.dumps(v)} for n, v in enumerate(values))
    dump = frazil.directory / "plain.jsonl"
    dump.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return dump


def test_a_cdc_field_of_plain_records(sink, frazil):
    values = [{"id": 1, "do": "I"}, {"id": 2, "do": "I"}, {"id": 1, "do": "update"}, {"id": 2, "do": "delete"}]
    sink.run(UPSERTS | {"iceberg.tables.cdc-field": "do"}, dump=plain_dump(frazil, values))
    assert sink.rows() == [{"id": 1, "do": "update"}]


def test_a_change_removes_both_copies_of_a_key(sink, frazil):
    twice = pa.table({"id": [1, 1, 2, 2, 3], "do": ["I"] * 5})
    sink.create(id=pa.int64(), do=pa.string()).append(twice)
    dump = plain_dump(frazil, [{"id": 1, "do": "U"}, {"id": 2, "do": "D"}])
    sink.run(UPSERTS | {"iceberg.tables.cdc-field": "do", "frazil.defaults.adopt": "true"}, dump=dump)
    assert sink.rows() == [{"id": 1, "do": "U"}, {"id": 3, "do": "I"}]


def test_apaches_sink_appends_whatever_tabulars_keys_say(sink):
    done = sink.run(transforms(debezium={}) | {"iceberg.tables.cdc-field": "_cdc.op", "tasks.max": "4"})
    assert len(sink.rows()) == len(sink.envelopes)
    for key in ("iceberg.tables.cdc-field", "tasks.max"):
        assert f"no meaning here: {key}" in done.stderr


def test_routing_by_patterns_with_a_tables_own_settings(sink):
    routing = {
        "iceberg.tables": "lake.orders,lake.others",
        "iceberg.tables.route-field": "_cdc.source",
        "iceberg.table.lake.orders.route-regex": r"public\.ord.*",
        "iceberg.table.lake.others.route-regex": "sales.*",
        "iceberg.table.lake.orders.partition-by": "bucket(id, 4)",
        "iceberg.table.lake.orders.commit-branch": "staging",
        "iceberg.tables.auto-create-props.owner": "shop",
    }
    sink.run(transforms(debezium={}) | routing)
    table = sink.table()
    assert sink.catalog().list_tables("lake") == [("lake", "orders")]
    assert [str(field.transform) for field in table.spec().fields] == ["bucket[4]"]
    assert table.properties["owner"] == "shop"
    assert table.current_snapshot() is None
    assert len(table.scan(snapshot_id=table.refs()["staging"].snapshot_id).to_arrow()) == len(sink.envelopes)


def test_a_topic_that_no_pattern_matches_is_named(sink):
    routing = {"iceberg.tables": "lake.others", "iceberg.tables.route-field": "_cdc.source"}
    routing["iceberg.table.lake.others.route-regex"] = "sales.*"
    routing |= {"topics": "", "topics.regex": "shop.*"}
    assert f"topic {TOPIC} is not read" in sink.run(transforms(debezium={}) | routing, status=2).stderr


def test_a_record_that_the_sink_would_route_elsewhere_stops_the_table(sink):
    renamed = "shop.public.renamed"
    done = sink.run(transforms(debezium={}) | BY_TARGET | {"topics": renamed}, status=2, dump=sink.dump_of(renamed))
    assert all(words in done.stderr for words in ("_cdc.target", "offset 0", '"public.renamed"'))
    assert '"public.orders"' not in done.stderr
    assert sink.catalog().list_namespaces() == []


def test_a_missing_table_is_created_only_if_allowed(sink):
    done = sink.run({"iceberg.tables.auto-create-enabled": "false"}, status=2)
    assert "auto-create-enabled" in done.stderr
    assert sink.catalog().list_namespaces() == []


def test_a_field_that_the_table_lacks_stops_it_until_the_connector_says_what_to_do(sink):
    sink.create(id=pa.int64())
    assert "evolve-schema-enabled" in sink.run(transforms(unwrap={}), status=1).stderr
    assert sink.rows() == []
    sink.run(transforms(unwrap={}) | {"iceberg.tables.evolve-schema-enabled": "true"})
    assert set(sink.table().schema().column_names) == set(COLUMNS.names)
    assert sink.rows()


@pytest.mark.parametrize("evolves", [False, True])
def test_a_table_of_ones_own_keeps_its_types_and_spec(sink, evolves):
    sink.create(id=pa.int64(), SKU=pa.string(), due=pa.date32())
    more = {
        "iceberg.tables.evolve-schema-enabled": str(evolves).lower(),
        "iceberg.tables.schema-case-insensitive": "true",
        "iceberg.tables.default-partition-by": "id",
    }
    done = sink.run(transforms(unwrap={}) | more)
    others = [name for name in COLUMNS.names if name not in ("id", "sku", "due")]
    assert sink.table().schema().column_names == ["id", "SKU", "due", *(others if evolves else [])]
    assert ('no column "status"' in done.stderr) != evolves
    assert sink.table().spec().is_unpartitioned()
    written = {(row["id"], row["SKU"], row["due"]) for row in sink.rows()}
    assert {(row["id"], row["sku"], row["due"]) for row in sink.orders.table().to_pylist()} <= written


def test_bad_records_follow_the_tolerance(sink):
    with sink.dump.open("a") as dump:
        print(json.dumps({"topic": TOPIC, "partition": 0, "offset": 900, "payload": "{"}), file=dump)
    assert "offset 900" in sink.run({}, status=1).stderr
    sink.run({"errors.tolerance": "all"})
    assert len(sink.table().scan().to_arrow()) == len(sink.envelopes)
    assert len(sink.table("frazil_internal.dead_letters").scan().to_arrow()) == 1


def test_a_stray_key_gets_a_warning_without_its_value(sink, frazil):
    printed = frazil.call(
        "convert", sink.file({"flush.size": "1000", "s3.secret": "hunter2"}), "--brokers", BROKERS
    ).stdout
    assert "# no meaning here: flush.size, s3.secret (Frazil does not know it" in printed
    assert "hunter2" not in printed


@pytest.mark.parametrize("command", ["run", "convert"])
def test_every_refused_key_is_named_with_its_reason(sink, frazil, command):
    reasons = {
        "iceberg.tables.evolve-schema-enable": ("true", "did you mean iceberg.tables.evolve-schema-enabled?"),
        "iceberg.tables.write-props.write.format.default": ("orc", "only Parquet"),
        "transforms.mask.type": ("com.example.transforms.MaskField$Value", "is not supported"),
        "consumer.override.sasl.mechanism": ("GSSAPI", "supports only"),
    }
    more = {key: value for key, (value, _) in reasons.items()} | {"transforms": "mask"}
    done = frazil.call(command, sink.file(more), status=2)
    for key, (_, reason) in reasons.items():
        assert reason in done.stderr.split(f"`{key}`: ")[1].split(". `")[0]
    assert not (sink.lake / "catalog.db").exists()


def test_providers_fill_values_that_convert_never_prints(sink, frazil):
    secrets = write_properties(frazil.directory / "secrets.properties", {"kafka": "hunter2-kafka", "lake": sink.lake})
    frazil.env["CATALOG_PASSWORD"] = "hunter2-catalog"
    login = "org.apache.kafka.common.security.plain.PlainLoginModule required"
    worker = {
        "bootstrap.servers": BROKERS,
        "group.id": "connect-cluster",
        "value.converter": JSON_CONVERTER,
        "config.providers": "vault",
        "config.providers.vault.class": "org.apache.kafka.common.config.provider.FileConfigProvider",
        "consumer.sasl.jaas.config": f'{login} username="shop" password="${{vault:{secrets}:kafka}}";',
    }
    flags = ["--worker", write_properties(frazil.directory / "worker.properties", worker)]
    file = sink.file(
        {
            "iceberg.catalog.jdbc.password": "${env:CATALOG_PASSWORD}",
            "iceberg.catalog.uri": f"jdbc:sqlite:${{vault:{secrets}:lake}}/catalog.db",
        }
    )
    done = frazil.call("convert", file, *flags)
    assert "hunter2" not in done.stdout + done.stderr
    assert "# no meaning here: the worker's group.id" in done.stdout
    settings = tomllib.loads(done.stdout)
    assert settings["kafka"]["brokers"] == BROKERS
    assert settings["kafka"]["properties"]["sasl.password"] == f"${{properties:{secrets}:kafka}}"
    assert settings["catalog"]["properties"]["jdbc.password"] == "${env:CATALOG_PASSWORD}"

    # The two commands reach one catalog only if both read the provider's file.
    frazil.run(file, *flags, "--from-file", sink.dump)
    converted = frazil.directory / "converted.toml"
    converted.write_text(done.stdout)
    rows = frazil.call("scan", "lake.orders", "--format", "jsonl", "--config", converted).stdout.splitlines()
    assert len(rows) == len(sink.envelopes)

    del frazil.env["CATALOG_PASSWORD"]
    assert "CATALOG_PASSWORD is not set" in frazil.run(file, *flags, "--from-file", sink.dump, status=2).stderr


def test_frazils_own_settings_lie_over_the_connectors(sink, frazil):
    file = sink.file({"frazil.defaults.readers": "spark", "iceberg.control.commit.interval-ms": "60000"})
    settings = tomllib.loads(frazil.call("convert", file, "--brokers", BROKERS).stdout)
    assert (settings["defaults"]["readers"], settings["kafka"]["brokers"]) == ("spark", BROKERS)
    assert settings["commit"]["interval"] == "60000ms"
    assert (
        tomllib.loads(frazil.call("convert", file, "--set", "commit.interval=5s").stdout)["commit"]["interval"] == "5s"
    )
    assert "did you mean" in frazil.call("convert", sink.file({"frazil.defaults.reader": "spark"}), status=2).stderr
