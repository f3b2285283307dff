"""Runs the cases in turn, and saves the report after each run."""

import argparse
import dataclasses
import itertools
import sys
import time
from collections.abc import Iterator

import pyarrow as pa

from suite import native, peers, plan, targets, trickle
from suite.native import Figures
from suite.report import Report, Result
from suite.stage import Stage

# A JVM first takes a topic of this share of the events, which is not counted.
WARM_UP = 0.3


class Runner:
    def __init__(self, stage: Stage, report: Report, options: argparse.Namespace) -> None:
        self._stage, self._report, self._options = stage, report, options
        self._start = time.monotonic()

    def run(self) -> None:
        for _, group in itertools.groupby(self._options.cases, lambda case: (case.workload, case.encoding)):
            results = [Result(case) for case in group]
            self._report.results += results
            # Taking turns spreads a drift in the machine's speed over all. A JVM would compile during another's run.
            quick = [(result, self._runs(result)) for result in results if result.case.contender not in plan.PEERS]
            while quick:
                quick = [(result, runs) for result, runs in quick if self._record(result, runs)]
            for result in results:
                if result.case.contender in plan.PEERS:
                    runs = self._runs(result)
                    while self._record(result, runs):
                        pass

    def _record(self, result: Result, runs: Iterator[Figures]) -> bool:
        """Makes the case's next run, if it has one. A failure ends that case alone."""
        try:
            figures = next(runs, None)
            if figures is None:
                return False
            result.runs.append(figures)
            news = ", ".join(f"{name} {round(value, 2):,}" for name, value in figures.items())
        except Exception as error:
            news = result.error = f"{type(error).__name__}: {error}"
        names = " ".join(dataclasses.astuple(result.case))
        print(f"[{time.monotonic() - self._start:4.0f} s] {names}: {news}", file=sys.stderr, flush=True)
        outcomes = [dataclasses.asdict(o) | {"misses": o.misses()} for o in targets.outcomes(self._report)]
        self._report.save(self._options.output, targets=outcomes)
        return not result.error

    def _runs(self, result: Result) -> Iterator[Figures]:
        stage, options, case = self._stage, self._options, result.case
        rate = self._rate(case) if case.workload == "trickle" else 0
        events = trickle.LEAD_EVENTS + rate * options.seconds if rate else options.events
        workload = plan.workload(case.workload, events, options.rows)
        result.events, result.rows = len(workload.events), workload.base.rows if workload.base else 0
        if rate:
            records = pa.Table.from_batches(stage.records(workload.events, case.encoding))
            for _ in range(options.repetitions):
                yield trickle.run(stage, case, workload, options.set, records, rate)
        elif case.contender in plan.PEERS:
            warm_up = plan.workload(case.workload, int(events * WARM_UP), options.rows)
            topic, warm_up_topic = (stage.topic(each.events, case.encoding) for each in (workload, warm_up))
            with peers.PEERS[case.contender](stage, case.encoding) as peer:
                peer.run(warm_up_topic, warm_up)
                for _ in range(options.repetitions):
                    yield peer.run(topic, workload)
        else:
            for _ in range(options.repetitions):
                yield native.run(stage, case, workload, options.set)

    def _rate(self, case: plan.Case) -> int:
        """Half of what one core takes from a backlog of the same updates."""
        if self._options.rate:
            return int(self._options.rate)
        contender = "position" if case.contender in plan.VARIANTS else case.contender
        if backlog := self._report.measured().get(plan.Case("uniform", case.encoding, contender)):
            return round(backlog.per_cpu_second() / 2)
        raise RuntimeError("the trickle needs --rate, or the uniform workload with the same encoding and contender")
