"""The workloads, and which contender meets which."""

import dataclasses
from collections.abc import Sequence

from bed.frazil import FORMATS
from bed.stream.encoding import ENCODINGS
from suite.events import Base, Events

PEERS = ("connect", "spark", "flink")
# Frazil with `position` deletes, held to so many cores.
PINNED = {"one-core": 1, "two-cores": 2}
# Frazil with `position` deletes, and one more setting.
VARIANTS = {"lean": "memory.limit=320MiB", "uncompacted": "maintenance.compact=false"}
# Frazil with `position` deletes, which reads the transaction topic and commits whole transactions.
GROUPED = "grouped"
# Frazil with `position` deletes: with a filter and a mask, and with a second table on the topic.
SHAPED, TWO_TABLES = "shaped", "two-tables"
FLOORS = ("floor", "parse")
# `baseline` is another build of Frazil, with `position` deletes.
CONTENDERS = (*FORMATS, *PINNED, *VARIANTS, GROUPED, SHAPED, TWO_TABLES, "baseline", *FLOORS, "duckdb", *PEERS)
BACKLOGS = ("snapshot", "uniform", "skewed")
# By the changes in each transaction.
TRANSACTIONS = {"short-transactions": 4, "long-transactions": 40}
WORKLOADS = (*BACKLOGS, *TRANSACTIONS, "shaping", "small", "large", "small-start", "large-start", "dump", "trickle")
START_EVENTS = 100

# What the targets need, and a figure for each encoding.
DEFAULT = {
    ("snapshot", "json"): ("position", "vector", "floor", "connect"),
    ("snapshot", "schemaless"): ("position", "floor"),
    ("snapshot", "avro"): ("position", "floor"),
    ("uniform", "json"): ("position", "vector", "equality", "lean", *FLOORS, *PEERS),
    ("uniform", "schemaless"): ("position", *FLOORS, "connect", "spark"),
    ("uniform", "avro"): ("position", "floor"),
    ("skewed", "json"): ("position", "vector", "equality", "floor"),
    **{(name, encoding): ("position", GROUPED) for name in TRANSACTIONS for encoding in ("json", "avro")},
    **{("shaping", encoding): ("position", SHAPED, TWO_TABLES) for encoding in ("json", "avro")},
    **{(name, "json"): ("position",) for name in ("small", "large", "small-start", "large-start")},
    ("dump", "schemaless"): ("position", *PINNED, "duckdb"),
    ("trickle", "avro"): ("position", "uncompacted"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    workload: str
    encoding: str
    contender: str

    def possible(self) -> bool:
        if self.contender == GROUPED:
            return self.workload in TRANSACTIONS
        if self.contender in (SHAPED, TWO_TABLES):
            return self.workload == "shaping"
        if self.workload == "dump":
            return self.encoding != "avro" and self.contender not in (*FLOORS, *PEERS)
        if self.workload not in BACKLOGS:
            return self.contender in (*FORMATS, *VARIANTS)
        return self.contender != "duckdb" and not (self.contender in ("parse", *PEERS) and self.encoding == "avro")


@dataclasses.dataclass(frozen=True)
class Workload:
    events: Events
    base: Base | None = None
    compact: bool = True


def workload(name: str, events: int, rows: int) -> Workload:
    tenth = Base(rows // 10, stride=10)
    if size := TRANSACTIONS.get(name):
        return Workload(Events(changes=events - events % size, keys=rows, transaction=size), Base(rows))
    match name:
        case "snapshot":
            return Workload(Events(snapshot=events))
        case "uniform" | "trickle":
            return Workload(Events(changes=events, keys=rows), Base(rows))
        case "skewed":
            return Workload(Events(changes=events, keys=rows, choice="skewed", deletes=True), Base(rows))
        case "small" | "large" | "small-start" | "large-start":
            # One topic for both tables. Compaction would rewrite only the small one, and so flatter the large one.
            changes = Events(changes=START_EVENTS if name.endswith("start") else events, keys=tenth.rows, stride=10)
            return Workload(changes, tenth if name.startswith("small") else Base(rows), compact=False)
        case "dump" | "shaping":
            # No table at the start, since a new filter or mask stops a filled one.
            return Workload(Events(snapshot=events // 2, changes=events - events // 2, keys=events // 2, deletes=True))
    raise ValueError(f"no workload {name}")


def cases(
    workloads: Sequence[str] | None, encodings: Sequence[str] | None, contenders: Sequence[str] | None, whole: bool
) -> list[Case]:
    """The default matrix, narrowed by the choices. With `whole`, or all three chosen, every possible combination."""
    chosen = [
        Case(name, encoding, contender)
        for name in WORKLOADS
        for encoding in encodings or ENCODINGS
        for contender in contenders or CONTENDERS
        if name in (workloads or WORKLOADS)
    ]
    if whole or (workloads and encodings and contenders):
        return [case for case in chosen if case.possible() and (contenders or case.contender != "baseline")]
    return [case for case in chosen if case.contender in DEFAULT.get((case.workload, case.encoding), ())]
