"""Measures Frazil with many topics, with many keys, in shards, and when a worker dies. Linux only."""

import argparse
import dataclasses
import json
import os
import platform
import subprocess
import tempfile
from pathlib import Path

import scale_failover
import scale_keys
import scale_rebuild
import scale_shards
import scale_topics
from bed.cache import CACHE
from bed.frazil import FORMATS, binary
from bed.servers.kafka import Kafka
from bed.servers.registry import Registry
from scale_stage import Stage

PARTS = {
    "topics": scale_topics.measure,
    "keys": scale_keys.measure,
    "shards": scale_shards.measure,
    "rebuild": scale_rebuild.measure,
    "failover": scale_failover.measure,
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/scale", description=__doc__)

    def size(flag: str, default: int, meaning: str) -> None:
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=f"{meaning} (%(default)s)")

    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (all)")
    parser.add_argument("--json", type=Path, default=CACHE / "scale.json", help="where the figures go (%(default)s)")
    parser.add_argument("--deletes", choices=FORMATS, default="position")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for Frazil")
    size("--memory", 512, "memory.limit, in MiB")
    size("--topics", 500, "topics: how many")
    size("--events", 1000, "topics: each one's backlog")
    size("--rounds", 3, "topics: how often all of them then change at once")
    size("--keys", 50_000_000, "keys: the table's size")
    size("--rate", 10_000, "keys: updates a second")
    size("--seconds", 90, "keys: for how long")
    size("--burst", 1_000_000, "keys: updates that then come all at once")
    size("--kills", 4, "failover: for each group protocol")
    size("--session", 10, "failover: the session timeout, in seconds")
    size("--rows", 10_000, "failover: each table's size")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    return options


def main() -> None:
    options = parse_options()
    version = subprocess.check_output([binary(), "--version"], text=True).strip()
    machine = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, shared with the broker and the producer"
    print(f"{version}; `{options.deletes}` deletes; `memory.limit` {options.memory} MiB; {machine}", flush=True)
    report = {"version": version, "machine": machine, "options": vars(options)}
    for part in options.parts or PARTS:
        # Not the system's temporary directory, which may live in memory. Each part has a broker of its own.
        with (
            tempfile.TemporaryDirectory(dir=CACHE) as name,
            Kafka(Path(name) / "kafka", scale_failover.broker_settings(options.session)) as kafka,
            Registry() as registry,
        ):
            result = PARTS[part](Stage(Path(name), kafka, registry, options))
        print(result.markdown(), flush=True)
        report[part] = dataclasses.asdict(result)
        options.json.write_text(json.dumps(report, indent=2, default=str) + "\n")
    print(f"\nThe figures are also in {options.json}")


if __name__ == "__main__":
    main()
