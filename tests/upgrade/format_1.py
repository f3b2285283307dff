"""A warehouse in stored format 1, and the events behind it. Its files lie on S3, so it names no local path.

To write the archive again, build commit 7e516cc and run this in `tests`, with the tests' Python:

    FRAZIL_BIN=PATH python -m upgrade.format_1
"""

import contextlib
import io
import json
import sqlite3
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyiceberg.table import Table as IcebergTable

from bed.frazil import FORMATS, Frazil
from bed.jobs.remote import RemoteSink
from bed.servers.faults import always
from bed.servers.s3 import BUCKET, S3, s3_error
from bed.servers.web import Request, Server
from bed.stream.debezium import Table
from bed.stream.dump import Record, flatten

ARCHIVE = Path(__file__).with_name("format_1.tar.xz")
PREFIX, CATALOG = "format-1", "catalog.sql"
KINDS = (*FORMATS, "appended", "keyless")
# The archive has applied two rounds. The third is only in its changelogs.
APPLIED, LOGGED, ROUNDS = 2, 3, 5
EARLY_DELETES = 200
# The archive ages, and the tests must not change with it.
FOREVER = "36500 days"


def name_of(kind: str) -> str:
    return f"shop_public.{kind}"


def keyed_rounds(table: Table) -> Iterator[tuple[list[Any], dict[int, str]]]:
    """Each round's records, and the values that the table then has."""
    rows = dict.fromkeys(range(8), "first")
    yield [table.insert(id=id, v=v, partition=id % 2) for id, v in rows.items()], rows
    late = table.update(id=0, v="late", partition=2)
    for n in range(1, ROUNDS):
        written = dict.fromkeys((0, 7, 10 + n) if n == 1 else (7, 10 + n), f"round {n}")
        records: list[Any] = [table.update(id=id, v=v, partition=id % 2) for id, v in written.items()]
        records += [table.delete(id=n, partition=n % 2), [late] * (n == LOGGED)]
        rows = {id: v for id, v in rows.items() if id != n} | written
        yield records, rows


def keyless_rounds(table: Table) -> Iterator[tuple[list[Any], str]]:
    """The deletes come before the upgrade, and their rows after it."""
    first = [table.insert(v=v) for v in "aabc"]
    late = [table.insert(v=f"gone {n}", partition=1) for n in range(EARLY_DELETES)]
    twin = table.delete(v="a")
    deletes = [table.delete(v=f"gone {n}") for n in range(EARLY_DELETES)]
    yield first, "aabc"
    yield [twin, deletes[:-10]], "abc"
    yield [deletes[-10:], table.insert(v="d")], "abcd"
    yield [late[:50], table.delete(v="b")], "acd"
    yield [late[50:], table.update({"v": "c"}, v="e")], "ade"


def rounds(kind: str) -> list[tuple[list[Record], list[Any]]]:
    """Each round's records, and what `contents` then gives."""
    if kind == "keyless":
        return [(flatten(records), list(rows)) for records, rows in keyless_rounds(Table(name=kind, key=()))]
    if kind == "appended":
        table = Table(name=kind)
        return [([table.insert(id=n, v="a")], [(id, "a") for id in range(n + 1)]) for n in range(ROUNDS)]
    return [(flatten(records), sorted(rows.items())) for records, rows in keyed_rounds(Table(name=kind))]


def records_of(number: int) -> list[Record]:
    return [record for kind in KINDS for record in rounds(kind)[number][0]]


def contents(sink: RemoteSink, kind: str, snapshot: int | None = None) -> list[Any]:
    rows = sink.arrow(name_of(kind), snapshot).to_pylist()
    return sorted(row["v"] if kind == "keyless" else (row["id"], row["v"]) for row in rows)


def state(table: IcebergTable) -> dict[str, Any]:
    snapshot = table.current_snapshot()
    assert snapshot
    assert snapshot.summary
    return json.loads(snapshot.summary["frazil.state"] or "")


def new_sink(frazil: Frazil, s3: S3) -> RemoteSink:
    sink = RemoteSink(frazil, s3)
    sink.configure(catalog={"warehouse": f"s3://{BUCKET}/{PREFIX}", "properties": s3.properties()})
    sink.configure(history={"min_age": FOREVER, "max_age": FOREVER}, changelog={"retention": FOREVER})
    for deletes in FORMATS:
        sink.set(name_of(deletes), deletes=deletes)
    sink.set(name_of("appended"), mode="append")
    return sink


def restore(frazil: Frazil, s3: S3) -> RemoteSink:
    """Puts the archive in place of the last one. The topics have dropped the records that it holds."""
    sink = new_sink(frazil, s3)
    for location in sink.stored(f"s3://{BUCKET}/{PREFIX}"):
        s3.client.delete_object(Bucket=BUCKET, Key=location.removeprefix(f"s3://{BUCKET}/"))
    with tarfile.open(ARCHIVE) as archive:
        files = {member.name: file.read() for member in archive if (file := archive.extractfile(member))}
    frazil.local_warehouse().mkdir()
    with contextlib.closing(sqlite3.connect(frazil.local_warehouse() / "catalog.db")) as catalog:
        catalog.executescript(files.pop(CATALOG).decode())
    for name, body in files.items():
        s3.client.put_object(Bucket=BUCKET, Key=name, Body=body)
    sink.log.ends = Counter((record.topic, record.partition) for n in range(LOGGED) for record in records_of(n))
    return sink


def write_archive(frazil: Frazil, s3: S3) -> None:
    def is_upload_to_a_main_table(request: Request) -> bool:
        return request.method == "PUT" and "frazil_internal" not in request.path and "appended" not in request.path

    sink = new_sink(frazil, s3)
    for number in range(APPLIED):
        sink.feed(records_of(number))
    with Server(s3.as_owner, always(is_upload_to_a_main_table, s3_error(403, "AccessDenied"))) as gate:
        sink.configure(catalog={"properties": s3.address(gate.url)})
        sink.feed(records_of(APPLIED), status=1)
    assert {state(sink.table(name))["version"] for name in sink.locations()} == {1}

    with contextlib.closing(sqlite3.connect(frazil.local_warehouse() / "catalog.db")) as catalog:
        files = s3.objects(PREFIX) | {CATALOG: "\n".join(catalog.iterdump()).encode()}
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, body in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(body)
            archive.addfile(member, io.BytesIO(body))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, S3(Path(scratch, "s3")) as s3, Frazil(Path(scratch, "old")) as old:
        write_archive(old, s3)
