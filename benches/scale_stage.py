"""What the parts of benches/scale share: servers, tables of orders, and the form of a result."""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from confluent_kafka.admin import NewTopic

from bed import readers
from bed.frazil import Frazil
from bed.process import Process
from bed.servers.kafka import Kafka
from bed.servers.registry import Registry
from bed.sources.orders import Encoder, Event, Orders, assert_same_rows
from bed.tables.watch import Watch

PATIENCE_SECONDS = 1800


@dataclasses.dataclass
class Result:
    title: str
    rows: list[dict[str, Any]]
    samples: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # What the rows sum up; for the JSON.

    def markdown(self) -> str:
        def cell(value: object) -> str:
            return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)

        headings = list(dict.fromkeys(heading for row in self.rows for heading in row))
        lines = [headings, ["---"] + ["---:"] * (len(headings) - 1)]
        lines += [[cell(row.get(heading, "")) for heading in headings] for row in self.rows]
        return "\n".join([f"\n### {self.title}\n", *(f"| {' | '.join(line)} |" for line in lines)])


@dataclasses.dataclass
class Stage:
    directory: Path
    kafka: Kafka
    registry: Registry
    options: argparse.Namespace

    def install(self, name: str) -> Frazil:
        """A Frazil for the topics that start with `name`, with its default settings otherwise."""
        return Frazil(self.directory / name).configure(
            name=name,
            kafka={"brokers": self.kafka.brokers, "topics_regex": rf"{name}\..*"},
            schema_registry={"url": self.registry.url},
            memory={"limit": f"{self.options.memory}MiB"},
            defaults={"deletes": self.options.deletes},
        )

    def start(self, frazil: Frazil, *arguments: object) -> Process:
        return frazil.start(*arguments, *(f"--set={setting}" for setting in self.options.set))


def stop(worker: Process) -> None:
    if worker.stop(timeout=PATIENCE_SECONDS) != 0:
        sys.exit(f"Frazil failed:\n{worker.output()[-3000:]}")


class Shops:
    """Topics of one partition, each with orders of its own in Avro. `sent` counts the records, by table."""

    def __init__(self, stage: Stage, name: str, count: int) -> None:
        self.topics = {f"{name}_public.t{number}": f"{name}.public.t{number}" for number in range(count)}
        self.sent = dict.fromkeys(self.topics, 0)
        self._orders = {table: Orders(seed) for seed, table in enumerate(self.topics)}
        self._encoder, self._producer = Encoder("avro", stage.registry), stage.kafka.producer()
        for created in stage.kafka.admin.create_topics([NewTopic(t, 1, 1) for t in self.topics.values()]).values():
            created.result()

    def send(self, events: Callable[[Orders], Iterable[Event]]) -> None:
        for table, topic in self.topics.items():
            for key, value in self._encoder.records(events(self._orders[table])):
                while len(self._producer) > 50_000:
                    self._producer.poll(0.05)
                self._producer.produce(topic, value, key)
                self.sent[table] += 1
        if self._producer.flush(300):
            sys.exit("not all records reached Kafka")

    def check(self, watch: Watch) -> None:
        watch.refresh()
        with readers.connect_duckdb() as duckdb:
            for table, orders in self._orders.items():
                rows = duckdb.execute("SELECT * FROM iceberg_scan(?)", [watch.locations[table]]).to_arrow_table()
                assert_same_rows(rows, orders.table())
