"""One dump is rebuilt by one process, and by four shards. The shards take turns, so that each one's disk shows."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import Any

from bed import readers
from bed.frazil import Frazil
from bed.process import Process
from bed.stream.debezium import terse_template
from bed.usage import MIB
from scale_stage import Result, Stage

KEYS, EVENTS, SHARDS = 1_000_000, 1_500_000, 4
TOPIC, TABLE = "shop.public.accounts", "shop_public.accounts"
UPDATE = terse_template("u", id="%d", version="%d", owner="%b")
LINE = b'{"topic":"%b","partition":0,"offset":%d,"key":{"id":%d},"payload":%b}\n'


def write_dump(path: Path) -> None:
    with path.open("wb") as dump:
        for offset in range(EVENTS):
            owner = b"%032x" % (pow(offset + 2, 9, 2**127 - 1))
            value = UPDATE % (offset % KEYS, offset, owner, offset, offset)
            dump.write(LINE % (TOPIC.encode(), offset, offset % KEYS, value))


def size_of(directory: Path) -> int:
    total = 0
    for folder, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += Path(folder, name).stat().st_size
    return total


def rebuild(frazil: Frazil, dump: Path, shard: str) -> dict[str, Any]:
    start, peak = time.monotonic(), 0
    command = frazil.command("rebuild", TABLE, "--from-file", dump, f"--shard={shard}")
    with Process(command, frazil.directory / "rebuild.log") as process:
        while process.running():
            peak = max(peak, size_of(frazil.state_dir))
            time.sleep(0.02)
        if process.wait():
            sys.exit(process.output())
    return {"Shard": shard, "Seconds": time.monotonic() - start, "Peak disk MiB": peak / MIB}


def measure(stage: Stage) -> Result:
    dump, rows, digests = stage.directory / "dump.jsonl", [], []
    write_dump(dump)
    for count in 1, SHARDS:
        with Frazil(stage.directory / f"rebuild-{count}") as frazil, readers.connect_duckdb() as connection:
            rows += [rebuild(frazil, dump, f"{index}/{count}") for index in range(count)]
            frazil.call("rebuild", TABLE, "--finish")
            query = "SELECT count(*), min(version), sum(hash(id, version, owner)) FROM iceberg_scan(?)"
            digests += connection.execute(query, [frazil.location(TABLE)]).fetchall()
    if digests[0] != digests[1] or digests[0][:2] != (KEYS, EVENTS - KEYS):
        sys.exit(f"the tables are wrong: their rows, oldest versions and digests are {digests}")
    return Result(f"Rebuilding {KEYS:,} rows from {EVENTS:,} events", rows)
