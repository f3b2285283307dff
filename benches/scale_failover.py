"""How long a killed worker's tables wait until another worker has committed changes that came after the kill."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from bed.frazil import Frazil
from bed.process import Process, wait_until
from bed.tables.watch import Watch
from bed.usage import MIB, peak_bytes
from scale_stage import PATIENCE_SECONDS, Result, Shops, Stage, stop

WORKERS, TABLES = 3, 6
PROTOCOLS = {"classic": "classic", "consumer": "KIP-848"}
HEARTBEAT_MS = 1000  # Frazil's default under the classic protocol.


def broker_settings(session_seconds: int) -> dict[str, object]:
    """Under KIP-848 the broker sets these. They are made equal to the classic group's; Kafka's own are 45 s and 5 s."""
    return {
        "group.consumer.min.session.timeout.ms": 1000,
        "group.consumer.session.timeout.ms": session_seconds * 1000,
        "group.consumer.max.session.timeout.ms": session_seconds * 1000,
        "group.consumer.heartbeat.interval.ms": HEARTBEAT_MS,
        "group.consumer.max.heartbeat.interval.ms": HEARTBEAT_MS,
    }


class Group:
    """Each topic has one partition, so the worker that holds it does all of that table's work."""

    def __init__(self, stage: Stage, frazil: Frazil, protocol: str) -> None:
        self._stage, self._frazil, self._protocol = stage, frazil, protocol
        self._shops, self._watch = Shops(stage, protocol, TABLES), Watch(frazil)
        self._shops.send(lambda orders: orders.snapshot(stage.options.rows))
        self._workers = {f"w{number}": self._start(f"w{number}") for number in range(WORKERS)}

    def fail_over(self, victim: str) -> dict[str, Any]:
        self._under_load(self._is_even, "an even spread")
        before = dict(self._shops.sent)
        self._under_load(lambda: self._watch.reached(before), "a commit of every table")
        peak, topics = max(map(peak_bytes, self._workers.values())), self._holdings()[victim]

        killed = time.monotonic()
        self._workers.pop(victim).kill()
        wanted = {table: self._shops.sent[table] + 1 for table, topic in self._shops.topics.items() if topic in topics}
        self._under_load(lambda: self._watch.reached(wanted), "the next commit of the dead worker's tables")
        seconds = time.monotonic() - killed

        peak = max(peak, *map(peak_bytes, self._workers.values()))
        self._workers[victim] = self._start(victim)
        return {"protocol": self._protocol, "tables": len(wanted), "seconds": seconds, "peak_bytes": peak}

    def finish(self) -> None:
        self._under_load(self._is_even, "an even spread")
        wait_until(lambda: self._watch.reached(self._shops.sent), "the last changes", PATIENCE_SECONDS)
        for worker in self._workers.values():
            stop(worker)
        self._shops.check(self._watch)

    def _start(self, name: str) -> Process:
        return self._stage.start(self._frazil, "--state-dir", name, f'--set=kafka.properties."client.id"={name}')

    def _holdings(self) -> dict[str, set[str]]:
        members = self._stage.kafka.members(self._protocol)
        return {member.client_id: {p.topic for p in member.assignment.topic_partitions} for member in members}

    def _is_even(self) -> bool:
        return [len(topics) for topics in self._holdings().values()] == [TABLES // WORKERS] * WORKERS

    def _under_load(self, condition: Callable[[], bool], what: str) -> None:
        def changed_and_met() -> bool:
            for worker in self._workers.values():
                assert worker.running(), worker.output()[-3000:]
            self._shops.send(lambda orders: orders.changes(5))
            return condition()

        wait_until(changed_and_met, what, PATIENCE_SECONDS, pause=0.05)


def measure(stage: Stage) -> Result:
    rows, samples, session = [], [], stage.options.session
    for protocol, title in PROTOCOLS.items():
        with stage.install(protocol) as frazil:
            frazil.configure(kafka={"group_protocol": protocol}, commit={"interval": "1s"})
            if protocol == "classic":
                frazil.configure(kafka={"properties": {"session.timeout.ms": f"{session}000"}})
            group = Group(stage, frazil, protocol)
            kills = [group.fail_over(f"w{number % WORKERS}") for number in range(stage.options.kills)]
            group.finish()
        seconds = [kill["seconds"] for kill in kills]
        spread = {"Least s": min(seconds), "Median s": statistics.median(seconds), "Most s": max(seconds)}
        peak = max(kill["peak_bytes"] for kill in kills) // MIB
        rows.append({"Protocol": title, "Kills": len(kills), **spread, "Peak RSS MiB": peak})
        samples += kills
    shape = f"{WORKERS} workers, {TABLES} tables, sessions of {session} s, `commit.interval` 1 s"
    return Result(f"From SIGKILL to the next commit of all of that worker's tables: {shape}", rows, samples)
