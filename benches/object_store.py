"""Counts Frazil's requests to an S3 server and a REST catalog, behind proxies that delay each of them."""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bed.frazil import Frazil
from bed.jobs.shop import Shop
from bed.jobs.stores import store_in_s3
from bed.process import Process
from bed.servers.kafka import Kafka
from bed.servers.latency import Latency, Timed, round_trips, until_commit
from bed.servers.rest import RestCatalog
from bed.servers.s3 import S3
from bed.servers.web import Server, forward
from scale_stage import Result

DELAY_SECONDS = 0.03
# At the default interval of ten seconds, for a hundred tables that change in each.
COMMITS_A_MONTH = 100 * 30 * 24 * 360
# S3 Standard's dollars for a request in us-east-1. A delete is sent as a POST, and is free.
PRICES = {"PUT": 0.005 / 1000, "GET": 0.0004 / 1000}


def figures_of(requests: list[Timed]) -> dict[str, float]:
    """Up to the main table's first commit."""
    first = until_commit(requests)
    stored = [own for own in first if not own.path.startswith("/v1/")]
    counts = {method: sum(own.method == method for own in stored) for method in PRICES}
    return {"Requests": len(first), **counts, "Catalog": len(first) - len(stored), "Round trips": round_trips(first)}


class Case:
    """One table of orders, whose ids are spread over `partitions`."""

    def __init__(self, shop: Shop, latency: Latency, partitions: int) -> None:
        self.shop, self.latency, self.rows = shop, latency, 20 * max(partitions, 100)
        if partitions > 1:
            shop.frazil.configure(defaults={"partition_by": [f"bucket({partitions}, id)"]})
        shop.send(shop.orders.snapshot(self.rows))
        shop.frazil.run("--until-idle", timeout=1800)

    @contextlib.contextmanager
    def committing(self) -> Iterator[list[Process]]:
        """Waits at its end until the worker in the list has committed to the main table."""
        before, workers = self.shop.load().current_snapshot(), list[Process]()
        self.latency.take()
        yield workers
        workers[0].wait_until(lambda: self.shop.load().current_snapshot() != before, "a commit", 1800)

    def commit(self, worker: Process, changes: int) -> dict[str, float]:
        with self.committing() as workers:
            workers.append(worker)
            self.shop.change(changes)
        self.shop.wait_for(worker)
        time.sleep(1)
        return figures_of(self.latency.take())

    def commits(self, count: int, changes: int) -> dict[str, float]:
        """The medians, without the first commit, which builds the key index."""
        with self.shop.frazil.start() as worker:
            samples = [self.commit(worker, changes) for _ in range(count + 1)][1:]
            assert worker.stop(timeout=600) == 0, worker.output()
        return {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}

    def restart(self) -> dict[str, float]:
        self.shop.change(1)
        with self.committing() as workers:
            workers.append(self.shop.frazil.start())
        assert workers[0].stop(timeout=600) == 0, workers[0].output()
        return figures_of(self.latency.take())


def measure(
    directory: Path, kafka: Kafka, s3: S3, rest: RestCatalog | None, partitions: int, changes: int | None
) -> dict[str, Any]:
    """Without `changes` it measures a restart, and without `rest` the catalog is SQLite."""
    latency = Latency(DELAY_SECONDS)
    with Frazil(directory) as frazil, Server(forward(s3.url), latency) as proxy, contextlib.ExitStack() as stack:
        shop = Shop(frazil)
        shop.publish_to(kafka)
        properties = s3.properties() | s3.address(proxy.url)
        if rest:
            uri = stack.enter_context(Server(forward(rest.url), latency)).url
            shop.use(rest.client(shop.name), type="rest", uri=uri, warehouse=shop.name, properties=properties)
        else:
            store_in_s3(shop, s3, properties)
        frazil.configure(commit={"interval": "1s"})
        case = Case(shop, latency, partitions)
        figures: dict[str, Any] = case.commits(5, changes) if changes else case.restart()
        shop.assert_exact()
    if partitions == 1:
        figures["Dollars a month"] = COMMITS_A_MONTH * sum(figures[method] * PRICES[method] for method in PRICES)
    return {name: round(value) for name, value in figures.items()}


def main() -> None:
    argparse.ArgumentParser(prog="benches/object-store", description=__doc__).parse_args()
    builds = {"this": os.environ["FRAZIL_BIN"], "baseline": os.environ.get("FRAZIL_BASELINE_BIN")}
    cases = {"A small commit": (1, 20), "200 partitions change": (200, 2000), "A restart on 2,000": (2000, None)}
    rows: list[dict[str, Any]] = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        Kafka(Path(scratch) / "kafka") as kafka,
        S3(Path(scratch)) as s3,
        RestCatalog(Path(scratch), s3) as rest,
    ):
        for (name, (partitions, changes)), kind in itertools.product(cases.items(), ("SQL", "REST")):
            for build, path in builds.items():
                if path:
                    os.environ["FRAZIL_BIN"] = path
                    figures = measure(
                        Path(scratch) / str(len(rows)), kafka, s3, rest if kind == "REST" else None, partitions, changes
                    )
                    rows.append({"Case": name, "Catalog type": kind, "Build": build, **figures})
                    print(rows[-1], file=sys.stderr)
    print(Result(f"Each request delayed by {1000 * DELAY_SECONDS:.0f} ms", rows).markdown())


if __name__ == "__main__":
    main()
