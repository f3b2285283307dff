"""Apache's real sink writes a part of a topic, and Frazil, given the same file, writes the rest."""

import contextlib
import sqlite3
import uuid

import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, TopicPartition
from pyiceberg.catalog.sql import SqlCatalog

from bed import readers
from bed.process import wait_until
from bed.servers.apache_sink import SinkWorker, chain, connector, transforms, write_connector
from bed.sources import corpus
from bed.sources.orders import COLUMNS, START_MS, Encoder, Orders


@pytest.fixture(scope="module")
def worker(tmp_path_factory, kafka):
    with SinkWorker(tmp_path_factory.mktemp("sink"), kafka) as running:
        yield running


class Migration:
    """A topic, a connector's file, and the two programs that run it."""

    def __init__(self, kafka, worker, frazil, more, encoding="json", table="lake.orders"):
        self.kafka, self.worker, self.frazil, self.table = kafka, worker, frazil, table
        self.name = f"t{uuid.uuid4().hex[:8]}"
        self.group = f"connect-{self.name}"
        self.topic = kafka.create_topic(f"{self.name}.public.orders", 2)
        self.control = kafka.create_topic(f"control-{self.name}")
        self.lake = frazil.directory / "lake"
        own = {
            "iceberg.control.topic": self.control,
            "iceberg.control.commit.interval-ms": "1000",
            "iceberg.control.commit.timeout-ms": "2000",
            # With `latest`, a coordinator that has never committed forgets its files when it restarts.
            "iceberg.kafka.auto.offset.reset": "earliest",
        }
        self.keys = connector(self.name, self.lake, self.topic, own | more)
        self.file = write_connector(frazil.directory / "connector.json", self.keys)
        self._orders, self._encoder = Orders(), Encoder(encoding)

    def change(self, count):
        self.kafka.send(self.topic, self._encoder.records(self._orders.changes(count)))

    def records(self):
        """The partition and offset of each record, tombstones aside."""
        return sorted((record.partition(), record.offset()) for record in self.kafka.read(self.topic) if record.value())

    def location(self, lake=None):
        database = (lake or self.lake) / "catalog.db"
        if not database.exists():
            return None
        with contextlib.closing(sqlite3.connect(database, timeout=60)) as connection:
            if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'iceberg_tables'").fetchall():
                return None
            query = "SELECT metadata_location FROM iceberg_tables WHERE table_namespace || '.' || table_name = ?"
            return next((location for (location,) in connection.execute(query, [self.table]).fetchall()), None)

    def row_count(self):
        location = self.location()
        snapshot = location and readers.load(location).current_snapshot()
        return int(snapshot.summary["total-records"]) if snapshot else 0

    def wait_for(self, condition, what):
        def checked():
            self.worker.check(self.name)
            return condition()

        self.worker.process.wait_until(checked, what, 300)

    def wait_for_sink(self):
        count = len(self.records())
        self.wait_for(lambda: self.row_count() == count, f"the sink to commit {count} rows")

    def stop_sink(self):
        self.worker.stop(self.name)
        self.worker.process.wait_until(lambda: not self.kafka.assignments(self.group), "the sink to leave", 300)

    def run_frazil(self, *flags, status=0):
        return self.frazil.run(self.file, "--worker", self.worker.properties, "--until-idle", *flags, status=status)

    def check(self, status=0):
        """What `frazil check` says of the takeover."""
        done = self.frazil.call("check", self.file, "--worker", self.worker.properties, status=status)
        return "".join(line for line in done.stdout.splitlines() if f"takeover of {self.table}:" in line)

    def places(self, java):
        rows = java.read(self.location()).to_pylist()
        return sorted((row["_kafka_metadata_partition"], row["_kafka_metadata_offset"]) for row in rows)


@pytest.fixture
def migration(kafka, worker, frazil):
    started = []

    def start(more, records=None, **options):
        started.append(made := Migration(kafka, worker, frazil, more, **options))
        if records:
            kafka.send(made.topic, records, partition=0)
        else:
            made.change(40)
        worker.create(made.file)
        made.wait_for_sink()
        return made

    yield start
    for made in started:
        worker.delete(made.name)


def test_frazil_writes_the_other_half(migration, java, frazil):
    move = migration(
        transforms(debezium={"cdc.target.pattern": "lake.{table}"}, metadata={})
        | {"iceberg.tables.dynamic-enabled": "true", "iceberg.tables.route-field": "_cdc.target"}
        | {"iceberg.tables.default-partition-by": "day(_cdc.ts), bucket(id, 2)"}
    )
    before = move.location()
    assert "is still running" in move.check(status=1)
    assert "is still running" in move.run_frazil(status=1).stderr
    move.stop_sink()
    assert f"would resume from consumer group {move.group}" in move.check()
    assert move.location() == before

    move.change(40)
    move.run_frazil()
    assert move.check() == ""
    assert move.places(java) == move.records()
    assert columns(move.location()) == columns(before)
    assert readers.load(move.location()).spec() == readers.load(before).spec()

    # From here on the table's own offsets count, although the old group's stay behind.
    for _ in range(8):
        move.change(2)
        move.run_frazil()
    frazil.call("maintain", "--config", move.file, "--worker", move.worker.properties)
    assert move.places(java) == move.records()
    # The sink's name for the day is not one that Avro allows. Its values must survive the rewriting of manifests.
    days = {entry.data_file.partition[0] for entry in readers.live_entries(readers.load(move.location()))}
    assert days == {START_MS // 86_400_000}


def test_uncommitted_files_stop_the_takeover(migration, java):
    move = migration(transforms(metadata={}))
    committed = move.row_count()
    # A catalog that takes no commit, while the tasks go on writing files and advancing their offsets.
    refuse = "CREATE TRIGGER refuse BEFORE UPDATE ON iceberg_tables BEGIN SELECT RAISE(FAIL, 'refused'); END"
    execute(move.lake, refuse)
    move.change(1)
    ends = move.kafka.end_offsets(move.topic)
    move.worker.process.wait_until(lambda: move.kafka.group_offsets(move.group, move.topic) == ends, "the offsets", 300)
    move.stop_sink()
    execute(move.lake, "DROP TRIGGER refuse")
    assert move.row_count() == committed < len(move.records())

    before = move.location()
    assert "left files uncommitted" in move.check(status=1)
    refusal = move.run_frazil(status=1).stderr
    assert "left files uncommitted" in refusal
    assert "Resume the connector" in refusal
    assert move.location() == before

    move.worker.resume(move.name)
    move.wait_for_sink()
    move.stop_sink()
    move.change(20)
    move.run_frazil()
    assert move.places(java) == move.records()


def test_a_sink_that_ran_again_moves_the_start(migration, java):
    move = migration(transforms(metadata={}))
    move.stop_sink()
    move.run_frazil()
    move.change(20)
    move.worker.resume(move.name)
    move.wait_for_sink()
    move.stop_sink()

    misspelt = "--set=takeover.group=connect-misspelt"
    assert "adopt = true" in move.run_frazil(misspelt, status=2).stderr
    assert "added twice" in move.run_frazil(misspelt, "--set=defaults.adopt=true", status=1).stderr
    move.change(20)
    move.run_frazil()
    assert move.places(java) == move.records()


def assert_it_stops_until_the_user_accepts(move, java):
    move.change(20)
    before = move.location()
    assert "takeover.accept_unchecked = true" in move.run_frazil(status=1).stderr
    assert "takeover.accept_unchecked = true" in move.check(status=1)
    assert move.location() == before

    write_connector(move.file, move.keys | {"frazil.takeover.accept_unchecked": "true"})
    move.run_frazil()
    assert move.places(java) == move.records()

    write_connector(move.file, move.keys)
    move.change(2)
    move.run_frazil()
    assert move.places(java) == move.records()


def test_lost_control_events_stop_the_takeover(migration, java, kafka):
    move = migration(transforms(metadata={}))
    move.stop_sink()
    kafka.send(move.control, [(None, b"an event that nobody has read")])
    kafka.delete_records(move.control, 0, before=kafka.end_offsets(move.control)[0])
    assert_it_stops_until_the_user_accepts(move, java)


def test_a_group_whose_members_are_not_listed_stops_the_takeover(migration, java, kafka):
    move = migration(transforms(metadata={}))
    move.stop_sink()
    # Kafka's older call lists no members for a group of the newer protocol.
    settings = {"group.id": move.group, "group.protocol": "consumer", "enable.auto.commit": False}
    with contextlib.closing(Consumer({"bootstrap.servers": kafka.brokers, **settings})) as member:
        member.subscribe([move.topic])
        wait_until(lambda: (member.poll(0.1), member.assignment())[1], "the member to join")
        assert_it_stops_until_the_user_accepts(move, java)


@pytest.mark.parametrize("has", ["nothing", "offsets", "snapshots"])
def test_a_takeover_needs_the_sinks_offsets_and_its_snapshots(kafka, frazil, has):
    name, lake = f"t{uuid.uuid4().hex[:8]}", frazil.directory / "lake"
    topic, control = kafka.create_topic(f"{name}.public.orders"), kafka.create_topic(f"control-{name}")
    group, orders = f"connect-{name}", Orders()
    kafka.send(topic, Encoder().records(orders.snapshot(10)))
    keys = connector(name, lake, topic, {"iceberg.control.topic": control} | transforms(debezium={}))
    if has == "offsets":
        offsets = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, 0, 6)])
        kafka.admin.alter_consumer_group_offsets([offsets])[group].result()
    catalog = SqlCatalog("iceberg", uri=f"sqlite:///{lake}/catalog.db", warehouse=lake.as_uri())
    catalog.create_namespace("lake")
    theirs = catalog.create_table("lake.orders", COLUMNS)
    mark = {f"kafka.connect.offsets.{control}.{group}": "{}"}
    theirs.append(orders.table(), snapshot_properties=mark if has == "snapshots" else {})

    file = write_connector(frazil.directory / "connector.json", keys)
    done = frazil.run(file, "--brokers", kafka.brokers, "--until-idle", status=None)
    assert catalog.load_table("lake.orders").metadata_location == theirs.metadata_location
    status, cause = (1, "added twice") if has == "snapshots" else (2, "adopt = true")
    assert done.returncode == status, done.stderr
    assert cause in done.stderr


def test_a_table_that_is_missing_starts_at_the_earliest_offset(kafka, frazil, java):
    name = f"t{uuid.uuid4().hex[:8]}"
    topic, control = kafka.create_topic(f"{name}.public.orders"), kafka.create_topic(f"control-{name}")
    kafka.send(topic, Encoder().records(Orders().snapshot(10)))
    offsets = ConsumerGroupTopicPartitions(f"connect-{name}", [TopicPartition(topic, 0, 6)])
    kafka.admin.alter_consumer_group_offsets([offsets])[f"connect-{name}"].result()
    keys = connector(name, frazil.directory / "lake", topic, {"iceberg.control.topic": control})
    file = write_connector(frazil.directory / "connector.json", keys)
    assert "does not exist" in frazil.run(file, "--brokers", kafka.brokers, "--until-idle").stderr
    assert len(java.read_from_catalog(frazil.directory / "lake" / "catalog.db", "iceberg", "lake.orders")) == 10


def without_tombstones(*steps):
    """MaskField fails on a tombstone, and HoistField makes a row of one."""
    test = "org.apache.kafka.connect.transforms.predicates.RecordIsTombstone"
    return chain(("Filter", {"predicate": "gone"}), *steps) | {"predicates": "gone", "predicates.gone.type": test}


SCHEMALESS = {
    f"{part}.converter{option}": value
    for part in ("key", "value")
    for option, value in (("", "org.apache.kafka.connect.json.JsonConverter"), (".schemas.enable", "false"))
}
EVOLVING = {"iceberg.tables.evolve-schema-enabled": "true"}
MICROS = {"unix.precision": "microseconds"}
LAYOUTS = {
    "envelopes": transforms(metadata={"nested": "true", "external_field": "cluster,west"}),
    "debezium": transforms(debezium={}, insert={"timestamp.field": "at", "static.field": "a", "static.value": "b"})
    | {"key.converter": "org.apache.kafka.connect.storage.StringConverter"},
    "unwrapped": transforms(
        unwrap={"delete.tombstone.handling.mode": "rewrite", "add.fields": "op,table,source.ts_ms,lsn:position,xmin"},
        router={"regex": r"\w+\.public\.(.*)", "replacement": "lake.$1"},
        insert={"topic.field": "goes_to", "partition.field": "part", "offset.field": "place!"},
    )
    | {"iceberg.tables.dynamic-enabled": "true", "iceberg.tables.route-field": "goes_to"},
    "schemaless debezium": transforms(debezium={}, metadata={}) | SCHEMALESS | EVOLVING,
    "converted": without_tombstones(
        ("DebeziumTransform", {}),
        ("CopyValue", {"source.field": "created_at", "target.field": "day"}),
        ("CopyValue", {"source.field": "created_at", "target.field": "shown"}),
        ("TimestampConverter$Value", {"field": "created_at", "target.type": "Timestamp"} | MICROS),
        ("TimestampConverter$Value", {"field": "day", "target.type": "Date"} | MICROS),
        (
            "TimestampConverter$Value",
            {"field": "shown", "target.type": "string", "format": "dd.MM.yy h:mm:ss"} | MICROS,
        ),
        ("TimestampConverter$Value", {"field": "updated_at", "target.type": "Time", "format": "yyyy-MM-dd'T'HH:mm:ss"}),
        ("Cast$Value", {"spec": "quantity:string,price:float64,weight:int32,gift:int8,customer_id:float32"}),
        ("MaskField$Value", {"fields": "note,due"}),
        ("MaskField$Value", {"fields": "sku", "replacement": "hidden"}),
    ),
    "restructured": without_tombstones(
        ("ExtractField$Key", {"field": "id"}),
        ("DebeziumTransform", {}),
        ("ReplaceField$Value", {"include": "id,sku,price,_cdc", "renames": "sku:article"}),
        ("InsertField$Value", {"partition.field": "part"}),
        ("Flatten$Value", {"delimiter": "_"}),
        ("HoistField$Value", {"field": "row"}),
    ),
    "schemaless converted": without_tombstones(
        ("DebeziumTransform", {}),
        ("Flatten$Value", {"delimiter": "_"}),
        ("TimestampConverter$Value", {"field": "created_at", "target.type": "Date"} | MICROS),
        ("Cast$Value", {"spec": "quantity:float32,weight:string,gift:int32"}),
        ("MaskField$Value", {"fields": "sku"}),
    )
    | SCHEMALESS
    | EVOLVING,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_new_table_equals_the_sinks(migration, java, layout):
    schemaless = layout.startswith("schemaless")
    move = migration(LAYOUTS[layout], encoding="schemaless" if schemaless else "json")
    # Without a schema, the sink's columns come in the order of a hash map.
    assert_frazil_makes_the_same_table(move, java, in_order=not schemaless)


# The sink fails on the corpus's widest numbers, and stores 0 for NaN.
RECORDED = [
    ("pg-types", "cdc.public.times"),
    ("pg-ddl", "cdc.public.items"),
    *(
        pytest.param(case, topic, marks=pytest.mark.full)
        for case, topics in {
            "pg-types": ["cdc.public.others", "cdc.public.texts", "cdc.public.defaults"],
            "pg-modes": ["cdc.public.times", "cdc.public.texts", "cdc.public.special_numerics"],
            "pg-odd-names": ["cdc.public.Order_Items", "cdc.public.reserved"],
            "mysql-types": ["cdc.shop.times", "cdc.shop.texts", "cdc.shop.huge_unsigned"],
        }.items()
        for topic in topics
    ),
]


@pytest.mark.parametrize(("case", "topic"), RECORDED)
def test_debeziums_recorded_types_are_stored_as_the_sink_stores_them(migration, java, case, topic):
    records = [(record.key, record.value) for record in corpus.Case(case).records if record.topic == topic]
    assert records
    assert_frazil_makes_the_same_table(migration(transforms(debezium={}, metadata={}) | EVOLVING, records), java)


def test_json_becomes_the_sinks_maps(migration, java):
    value = b'{"n":1,"big":5000000000,"x":1.5,"no":null,"o":{"a":{"b":1.50}},"l":[1,2],"m":[1,"a"],"r":[{"a":null}]}'
    text = {"value.converter": "org.apache.kafka.connect.storage.StringConverter"}
    move = migration(chain(("JsonToMapTransform", {})) | text, [(None, value)])
    assert_frazil_makes_the_same_table(move, java)


def test_avro_gives_the_table_that_json_gives(kafka, registry, frazil, java):
    name = f"t{uuid.uuid4().hex[:8]}"
    events = list(Orders().changes(40))
    avro = {
        f"{part}.converter{option}": value
        for part in ("key", "value")
        for option, value in (("", "io.confluent.connect.avro.AvroConverter"), (".schema.registry.url", registry.url))
    }
    tables = []
    for encoding, converters in (("json", {}), ("avro", avro)):
        topic, lake = kafka.create_topic(f"{name}-{encoding}.public.orders"), frazil.directory / encoding
        kafka.send(topic, Encoder(encoding, registry).records(events))
        keys = connector(f"{name}-{encoding}", lake, topic, transforms(debezium={}) | converters)
        frazil.run(write_connector(lake / "connector.json", keys), "--brokers", kafka.brokers, "--until-idle")
        tables.append(java.read_from_catalog(lake / "catalog.db", "iceberg", "lake.orders"))
    assert len(tables[0]) == sum(1 for _, envelope in events if envelope)
    assert tables[1].schema == tables[0].schema
    assert sorted(map(canonical, tables[1].to_pylist())) == sorted(map(canonical, tables[0].to_pylist()))


def assert_frazil_makes_the_same_table(move, java, in_order=True):
    move.stop_sink()
    ours = move.frazil.directory / "ours"
    catalog = {key: value.replace(str(move.lake), str(ours)) for key, value in move.keys.items()}
    write_connector(move.file, catalog)
    move.run_frazil("--set", "defaults.start=earliest")

    def rows(location):
        return sorted(map(canonical, java.read(location).to_pylist()))

    expected, got = columns(move.location()), columns(move.location(ours))
    assert got == expected if in_order else dict(got) == dict(expected)
    assert rows(move.location(ours)) == rows(move.location())


def canonical(value):
    return repr(sorted((name, canonical(item)) for name, item in value.items()) if isinstance(value, dict) else value)


def columns(location):
    """The path and type of each leaf."""

    def leaves(fields, prefix):
        for field in fields:
            if field.field_type.is_struct:
                yield from leaves(field.field_type.fields, f"{prefix}{field.name}.")
            else:
                yield prefix + field.name, str(field.field_type)

    return list(leaves(readers.load(location).schema().fields, ""))


def execute(lake, statement):
    with contextlib.closing(sqlite3.connect(lake / "catalog.db", timeout=60, isolation_level=None)) as connection:
        connection.execute(statement)
