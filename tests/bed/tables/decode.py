"""Decodes each kind of file that an installation stores, so that no compression or escape hides a value."""

import base64
import contextlib
import gzip
import io
import json
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap64

# A number should have a dozen digits, or a time or an id may contain it by chance.
Value = str | bytes | int
VECTOR_MAGIC = bytes.fromhex("d1d33964")


class UndecodableError(AssertionError):
    """Nobody can say that such a file lacks a value."""


def spellings(value: Value) -> list[bytes]:
    """A number as digits, and as bounds and keys store it. Anything else as it is, in hexadecimal and in base64."""
    if isinstance(value, int):
        return [str(value).encode(), value.to_bytes(8, "little", signed=True), value.to_bytes(8, signed=True)]
    data = value.encode() if isinstance(value, str) else value
    # Inside a longer text the value may begin at any place of a group of three bytes. Only whole groups are certain.
    groups = [rest[: len(rest) - len(rest) % 3] for rest in (data, data[1:], data[2:])]
    return [data, data.hex().encode(), *(base64.b64encode(whole) for whole in groups if len(whole) >= 6)]


def decoded(path: Path, data: bytes) -> bytes:
    """The file's own bytes, followed by each value that it holds."""
    try:
        return b"\n".join([data, *_leaves(_parse(path.name, data))])
    except Exception as error:
        raise UndecodableError(f"{path} cannot be decoded: {error!r}") from error


def _parse(name: str, data: bytes) -> object:
    if data.startswith(b"PAR1"):
        return _parquet(data)
    if data.startswith(b"Obj\x01"):
        reader = fastavro.reader(io.BytesIO(data))
        return [reader.metadata, list(reader)]
    if data.startswith(b"PFA1"):
        return _puffin(data)
    if data.startswith(b"ARROW1"):
        file = pa.ipc.open_file(data)
        return [file.metadata, file.read_all().to_pylist()]
    if data.startswith(b"\x1f\x8b"):
        inner = gzip.decompress(data)
        return [inner, _parse(name.removesuffix(".gz"), inner)]
    if data.startswith(b"SQLite format 3\0"):
        return _sqlite(data)
    if name.endswith((".db-journal", ".db-wal", ".db-shm")):
        # SQLite's pages are not compressed, so the file's own bytes show all.
        return None
    if name.startswith("deletion_vector_"):
        # Delta Lake's file begins with its version.
        return _vectors(data[1:])
    if b"\0" in data:
        raise ValueError("it is of no known format")
    text = data.decode()
    return _json_values(text) if name.endswith(".json") else text


def _leaves(parsed: object) -> Iterator[bytes]:
    match parsed:
        case None:
            pass
        case bytes():
            yield parsed
        case str():
            yield parsed.encode()
            # Delta Lake's statistics, Hudi's commits and Frazil's state are JSON in a text.
            if parsed.startswith(("{", "[")):
                with contextlib.suppress(json.JSONDecodeError):
                    yield from _leaves(_json_values(parsed))
        case dict():
            yield from _leaves(list(parsed.items()))
        case list() | tuple():
            for item in parsed:
                yield from _leaves(item)
        case _:
            yield str(parsed).encode()


def _json_values(text: str) -> list[object]:
    """One document, or one on each line."""
    try:
        return [json.loads(text)]
    except json.JSONDecodeError:
        return [json.loads(line) for line in text.split("\n") if line]


def _parquet(data: bytes) -> object:
    file = pq.ParquetFile(io.BytesIO(data))
    footer = file.metadata
    chunks = [footer.row_group(g).column(c) for g in range(footer.num_row_groups) for c in range(footer.num_columns)]
    dictionaries = [_dictionary(data, chunk) for chunk in chunks if chunk.has_dictionary_page]
    return [file.read().to_pylist(), footer.to_dict(), footer.metadata, dictionaries]


def _dictionary(data: bytes, chunk: pq.ColumnChunkMetaData) -> bytes:
    """A dictionary page may hold values that no row uses, and that a reader therefore never shows."""
    header = io.BytesIO(data[chunk.dictionary_page_offset : chunk.dictionary_page_offset + 32])
    # A page's header begins with its kind and its two sizes. In Thrift each has a byte before it, and Avro's encoding.
    _, size, stored_size = (header.read(1) and fastavro.schemaless_reader(header, "int") for _ in range(3))
    assert isinstance(stored_size, int)
    # A chunk without rows has no data page.
    end = chunk.data_page_offset or chunk.dictionary_page_offset + chunk.total_compressed_size
    page = data[end - stored_size : end]
    if chunk.compression == "UNCOMPRESSED":
        return page
    codec = "lz4_raw" if chunk.compression == "LZ4" else chunk.compression
    return bytes(pa.decompress(page, size, codec, asbytes=True))


def _puffin(data: bytes) -> object:
    size, flags, magic = int.from_bytes(data[-12:-8], "little"), data[-8:-4], data[-4:]
    if (flags, magic) != (bytes(4), b"PFA1"):
        raise ValueError("its footer is missing or compressed")
    footer = json.loads(data[-12 - size : -12])
    return [footer, [_vectors(data[blob["offset"] :][: blob["length"]]) for blob in footer["blobs"]]]


def _vectors(data: bytes) -> list[list[int]]:
    """Deletion vectors, framed as in both Puffin and Delta Lake."""
    vectors, frames = [], io.BytesIO(data)
    while size := frames.read(4):
        body, checksum = frames.read(int.from_bytes(size)), frames.read(4)
        if not body.startswith(VECTOR_MAGIC) or zlib.crc32(body) != int.from_bytes(checksum):
            raise ValueError("it holds something other than deletion vectors")
        vectors.append(list(BitMap64.deserialize(body.removeprefix(VECTOR_MAGIC))))
    return vectors


def _sqlite(data: bytes) -> object:
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        # These two bytes say whether there is a write-ahead log, which a database in memory cannot have.
        database.deserialize(data[:18] + b"\1\1" + data[20:])
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return [database.execute(f'SELECT * FROM "{name}"').fetchall() for [name] in names]
