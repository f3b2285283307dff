"""The targets, each worked out for every case of a report that bears on it."""

import dataclasses
from collections.abc import Callable, Iterator

from suite.plan import BACKLOGS, GROUPED, SHAPED, TRANSACTIONS, TWO_TABLES, Case
from suite.report import Report, Result

Results = dict[Case, Result]
Values = Iterator[tuple[Case, float]]
INDEXED = ("position", "vector")


@dataclasses.dataclass(frozen=True)
class Outcome:
    target: str
    bound: float
    at_least: bool
    # The worst first.
    values: list[tuple[Case, float]]

    def misses(self) -> int:
        return sum(value < self.bound if self.at_least else value > self.bound for _, value in self.values)


def outcomes(report: Report) -> list[Outcome]:
    results = report.measured()

    def outcome(target: str, values: Values, bound: float, at_least: bool = False) -> Outcome:
        return Outcome(target, bound, at_least, sorted(values, key=lambda pair: pair[1], reverse=not at_least))

    def against(
        other: str,
        figure: Callable[[Result], float],
        workloads: tuple[str, ...] = BACKLOGS,
        contenders: tuple[str, ...] = INDEXED,
    ) -> Values:
        for case, result in results.items():
            rival = results.get(dataclasses.replace(case, contender=other))
            if rival and case.contender in contenders and case.workload in workloads:
                yield case, figure(result) / figure(rival)

    def cpu(result: Result) -> float:
        return result.median("cpu_seconds")

    def memory(workload: str, contenders: tuple[str, ...] = INDEXED) -> Values:
        return against("connect", lambda result: result.median("peak_bytes"), (workload,), contenders)

    def against_sink(encoding: str) -> Values:
        return (pair for pair in against("connect", Result.per_cpu_second) if pair[0].encoding == encoding)

    rate = against("one-core", lambda result: 1 / result.median("wall_seconds"), ("dump",), ("two-cores",))
    delay = against("uncompacted", lambda result: result.median("p99_seconds"), ("trickle",))
    return [
        outcome("Events a CPU-second, against the Connect sink", against_sink("json"), 10, True),
        outcome("The same without schemas", against_sink("schemaless"), 5, True),
        outcome("Events a CPU-second, against Spark", against("spark", Result.per_cpu_second), 10, True),
        outcome("CPU against the floor", against("floor", cpu), 1.5),
        outcome("Peak memory on the snapshot, against the Connect sink", memory("snapshot"), 0.25),
        outcome("Peak memory on updates, against the Connect sink", memory("uniform"), 0.2),
        outcome("The same for `lean`", memory("uniform", ("lean",)), 0.2),
        outcome("CPU against `equality`", against("equality", cpu), 1.15),
        outcome("CPU with whole transactions", against("position", cpu, tuple(TRANSACTIONS), (GROUPED,)), 1.15),
        outcome("CPU with a filter and a mask", against("position", cpu, ("shaping",), (SHAPED,)), 1.2),
        outcome("CPU with a second table on the topic", against("position", cpu, ("shaping",), (TWO_TABLES,)), 1.7),
        outcome("CPU on a table ten times the size, start aside", _growth(results), 1.5),
        outcome("CPU on a dump, against DuckDB", against("duckdb", cpu, ("dump",)), 1.5),
        outcome("Rate on two cores, against one", rate, 1.8, True),
        outcome("p99 from Kafka to readable, against no compaction", delay, 1.3),
    ]


def _growth(results: Results) -> Values:
    for case in results:
        if case.workload == "large" and case.contender in INDEXED:
            large, small = (_cpu_after_start(results, case, workload) for workload in ("large", "small"))
            if large and small:
                yield case, large / small


def _cpu_after_start(results: Results, case: Case, workload: str) -> float | None:
    whole, start = (results.get(dataclasses.replace(case, workload=name)) for name in (workload, f"{workload}-start"))
    if not (whole and start):
        return None
    # At tiny sizes noise can exceed the work.
    difference = whole.median("cpu_seconds") - start.median("cpu_seconds")
    return difference if difference > 0 else None
