"""New rows are encoded once: the main table copies the changelog's column chunks."""

import pyarrow.parquet as pq
import pytest
from pyiceberg.conversions import from_bytes
from pyiceberg.types import StringType

from bed import readers
from bed.jobs.sink import ITEMS
from bed.stream.debezium import Table
from bed.stream.schemas import INT, STRING
from bed.tables.stored import Stored, local

ROWS = [{"id": id, "v": None if id % 7 == 0 else f"value {id:05}", "n": id % 5} for id in range(3000)]


def chunk(table, name):
    """The codec and the bytes of a column in a table's only file."""
    [path] = [local(entry.data_file.file_path) for entry in readers.live_entries(table.pyiceberg())]
    file = pq.ParquetFile(path)
    column = file.metadata.row_group(0).column(file.schema.names.index(name))
    start = column.dictionary_page_offset or column.data_page_offset
    return column.compression, path.read_bytes()[start : start + column.total_compressed_size]


@pytest.mark.parametrize(
    ("change", "codec", "is_shared"), [("insert", "zstd", True), ("insert", "gzip", False), ("update", "zstd", False)]
)
def test_only_inserts_in_the_same_codec_share_their_chunks(sink, duckdb, change, codec, is_shared):
    source, main = Table({"v": STRING, "n": INT}), Stored(sink.frazil, ITEMS)
    sink.set(properties={"write.parquet.compression-codec": codec})
    sink.feed([getattr(source, change)(**row) for row in ROWS])

    assert chunk(main, "v")[0] == codec.upper()
    assert (chunk(main, "v") == chunk(main.changelog(), "v")) == is_shared
    assert sink.rows() == ROWS
    query = "SELECT id FROM iceberg_scan(?) WHERE v = 'value 02999'"
    assert duckdb.execute(query, [main.location()]).fetchall() == [(2999,)]
    [entry], field = readers.live_entries(sink.table()), sink.table().schema().find_field("v").field_id
    bounds = [
        from_bytes(StringType(), own[field]) for own in (entry.data_file.lower_bounds, entry.data_file.upper_bounds)
    ]
    assert bounds == ["value 00001", "value 02999"]
    assert entry.data_file.null_value_counts[field] == sum(row["v"] is None for row in ROWS)

    sink.feed(source.update(id=1, v="changed", n=0), source.delete(id=2))
    assert sink.rows() == [ROWS[0], {"id": 1, "v": "changed", "n": 0}, *ROWS[3:]]
