"""Tables with what only other engines give them: former partition fields, column defaults and Avro files."""

from pathlib import Path

import fastavro
import pyarrow as pa
import pytest
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record as Partition

from bed import maven
from bed.jobs.sink import ITEMS, assert_mentions
from bed.process import Process
from bed.readers import JAVA_ARTIFACTS
from bed.stream.debezium import Table
from bed.stream.dump import Record
from bed.stream.schemas import STRING, struct
from bed.tables.files import table_files
from bed.tables.stored import COMPACT


@pytest.fixture
def create(shop):
    """Has PyIceberg make an empty table with the columns `id`, `v` and the given ones."""

    def create(version, *more):
        shop.catalog.create_namespace("shop_public")
        schema = pa.schema([("id", pa.int32()), ("v", pa.string()), *more])
        return shop.catalog.create_table(ITEMS, schema, properties={"format-version": str(version)})

    return create


@pytest.mark.parametrize(
    ("version", "column", "deletes"),
    [
        (1, "kept", "position"),
        (1, "dropped", "position"),
        (2, "dropped", "position"),
        (2, "dropped", "vector"),
        (2, "dropped", "equality"),
        (2, "dropped", "rewrite"),
    ],
)
def test_a_table_that_was_once_partitioned(sink, source, items, create, java, tmp_path, version, column, deletes):
    """Version 1 keeps a former partition field in its current spec, with the transform `void`."""
    create(version, ("region", pa.string()))
    jars = maven.compiled([Path(__file__).parent / "java" / "Unpartition.java"], maven.classpath(*JAVA_ARTIFACTS))
    command = maven.java(jars, "Unpartition", sink.frazil.warehouse / "catalog.db", ITEMS, column)
    engine = Process(command, tmp_path / "engine.log")
    assert engine.wait() == 0, engine.output()

    def values():
        return sorted((row["id"], row["v"]) for row in java.read(items.location()).to_pylist())

    assert values() == [(1, "theirs"), (2, "theirs"), (3, "theirs")]
    sink.set(adopt=True, deletes=deletes)
    sink.feed(source.update(id=1, v="ours"), source.delete(id=3), source.insert(id=4, v="ours"))
    expected = [(1, "ours"), (2, "theirs"), (4, "ours")]
    assert values() == expected
    items.maintain(COMPACT)
    assert values() == expected
    sink.frazil.call("verify", ITEMS)


def set_write_defaults(items, **defaults):
    """By the name of a field at any depth. Only version 3 has defaults, and PyIceberg does not write it."""

    def visit(fields):
        for field in fields:
            if field["name"] in defaults:
                field["write-default"] = defaults[field["name"]]
            if isinstance(field["type"], dict):
                visit(field["type"]["fields"])

    with items.editing() as metadata:
        metadata |= {"format-version": 3, "next-row-id": 0}
        visit(metadata["schemas"][0]["fields"])


@pytest.fixture(params=["upsert", "append"])
def insert(request, sink):
    """Feeds one new row, to a table of each mode."""
    if request.param == "upsert":
        return lambda source, **row: sink.feed(source.insert(**row))
    sink.set(mode="append")
    return lambda source, **row: sink.feed(source.flattened(row))


def test_a_column_that_the_stream_lacks_gets_its_write_default(sink, source, items, create, insert):
    create(2, ("origin", pa.string()), ("rank", pa.int64()), ("note", pa.string()))
    set_write_defaults(items, v="unused", origin="stream", rank=5)
    insert(source, id=1, v="a")
    insert(source, id=2, v=None)
    defaults = {"origin": "stream", "rank": 5, "note": None}
    assert sink.rows() == [{"id": 1, "v": "a", **defaults}, {"id": 2, "v": None, **defaults}]


def test_a_nested_field_that_the_stream_lacks_gets_its_write_default(sink, items, create, insert):
    create(2, ("place", pa.struct({"city": pa.string(), "country": pa.string()})))
    set_write_defaults(items, country="NO")
    source = Table({"v": STRING, "place": struct({"city": STRING})})
    insert(source, id=1, place={"city": "Oslo"})
    insert(source, id=2)
    assert sink.column("place") == {1: {"city": "Oslo", "country": "NO"}, 2: None}


def test_without_a_schema_each_record_that_lacks_a_column_gets_its_write_default(sink, items, create):
    create(2)
    set_write_defaults(items, v="unsaid")
    rows = [{"id": 1}, {"id": 2, "v": "said"}, {"id": 3}, {"id": 4, "v": None}]
    sink.feed(Record("shop.public.items", None, row) for row in rows)
    assert sink.column("v") == {1: "unsaid", 2: "said", 3: "unsaid", 4: None}


def test_a_required_column_with_a_write_default_stays_required(sink, source, items, create, insert):
    create(2, pa.field("origin", pa.string(), nullable=False))
    set_write_defaults(items, origin="stream")
    insert(source, id=1, v="a")
    assert sink.column("origin") == {1: "stream"}
    assert sink.table().schema().find_field("origin").required


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize("settings", [{}, {"start": "latest", "deletes": "vector"}], ids=["plain", "with settings"])
def test_a_table_of_avro_files_is_refused_before_it_is_changed(sink, source, items, create, command, settings):
    table, path = create(1), items.root() / "theirs.avro"
    with path.open("wb") as stored:
        fields = [{"name": "id", "type": "int", "field-id": 1}]
        fastavro.writer(stored, {"type": "record", "name": "row", "fields": fields}, [{"id": 1}])
    file = DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=path.as_uri(),
        file_format=FileFormat.AVRO,
        partition=Partition(),
        record_count=1,
        file_size_in_bytes=path.stat().st_size,
    )
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(file)
    sink.set(adopt=True, **settings)

    before = sink.locations(), table_files(sink.frazil)
    done = sink.frazil.call(command, "--from-file", sink.write(source.update(id=1, v="ours")), status=None)
    assert (sink.locations(), table_files(sink.frazil)) == before
    assert done.returncode == (2 if command == "run" else 1), done.stdout + done.stderr
    assert_mentions(done.stdout + done.stderr, ITEMS, "Parquet")
