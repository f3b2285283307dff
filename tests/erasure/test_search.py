"""The search itself: it sees through each format, and passes over no file."""

import base64
import contextlib
import gzip
import io
import json
import sqlite3

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bed.jobs.sink import ITEMS
from bed.tables.decode import UndecodableError
from bed.tables.files import holders
from erasure.people import EMAIL, KEY
from erasure.traces import traces

# Compression stores the value as a reference to the text before it, and its neighbours keep it out of the statistics.
TEXTS = ["a", f"{EMAIL[:-1]} " * 20 + EMAIL, "z"]
ESCAPED = '"' + "".join(f"\\u{ord(letter):04x}" for letter in EMAIL) + '"'


def parquet(column, **options):
    file = io.BytesIO()
    pq.write_table(pa.table({"c": column}), file, **{"compression": "gzip", "store_schema": False} | options)
    return file.getvalue()


def avro(value):
    file = io.BytesIO()
    fastavro.writer(file, "bytes", [value * 20], codec="deflate")
    return file.getvalue()


def arrow(column):
    file, table = io.BytesIO(), pa.table({"c": column})
    with pa.ipc.new_file(file, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(table)
    return file.getvalue()


def sqlite(text):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE t AS SELECT ? AS c", [text])
        return database.serialize()


HIDING_PLACES = {
    "page.parquet": parquet(TEXTS, use_dictionary=False),
    "nested.parquet": parquet([{"inner": TEXTS}], use_dictionary=False),
    "unused-entry.parquet": parquet(pa.DictionaryArray.from_arrays([0, 2], TEXTS)),
    "number.parquet": parquet([0, KEY, 2 * KEY], use_dictionary=False, column_encoding="DELTA_BINARY_PACKED"),
    "text-bound.avro": avro(EMAIL.encode()),
    "number-bound.avro": avro(KEY.to_bytes(8, "little")),
    "run.arrow": arrow(TEXTS),
    "escaped.json": ESCAPED.encode(),
    "statistics.json": b"{}\n" + json.dumps({"stats": f"[{ESCAPED}]"}).encode(),
    "base64.json": json.dumps(base64.b64encode(f"x{EMAIL}y".encode()).decode()).encode(),
    "packed.gz.metadata.json": gzip.compress(ESCAPED.encode()),
    "20260131.commit": f"[{ESCAPED}]".encode(),
    "catalog.db": sqlite(f"[{ESCAPED}]"),
    f"email={EMAIL}/empty": b"",
}
UNDECODABLE = {
    "torn.parquet": parquet(TEXTS)[:-10],
    "torn.avro": avro(b"value")[:-20],
    "torn.puffin": b"PFA1" + bytes(20),
    "torn.json": b'{"a": ',
    "torn.gz": gzip.compress(b"value")[:-10],
    "deletion_vector_0.bin": b"\1\0\0\0\4junk\0\0\0\0",
    "unknown.zst": pa.compress(b"value", "zstd", asbytes=True),
}


def store(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def test_it_finds_what_the_bytes_do_not_show(frazil):
    assert not [name for name, data in HIDING_PLACES.items() if EMAIL.encode() in data]
    directories = frazil.warehouse, frazil.state_dir
    paths = {store(directory / name, data) for directory in directories for name, data in HIDING_PLACES.items()}
    assert holders(frazil, EMAIL, KEY) == paths
    assert not holders(frazil, "bob@other.net", KEY + 1)


@pytest.mark.parametrize("name", UNDECODABLE)
def test_a_file_that_does_not_decode_fails_the_search(frazil, name):
    store(frazil.warehouse / name, UNDECODABLE[name])
    with pytest.raises(UndecodableError, match=name):
        holders(frazil)


def test_it_looks_in_the_logs(sink, source):
    sink.feed(source.insert(id=1))
    assert sink.frazil.directory / "commands.log" in traces(sink.frazil, ITEMS)
