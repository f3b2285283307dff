"""Masks and erasure on a real broker, beside a sink that runs."""

import random
import time
import uuid

import pytest

from bed.frazil import FORMATS
from bed.jobs.feed import follow
from bed.stream.dump import flatten, wire
from bed.tables.files import holders
from erasure.kills import start
from erasure.people import (
    ANN,
    EMAIL,
    EMAILS,
    KEY,
    OLD_ANN,
    bad_records,
    erase,
    hashed,
    mask,
    other,
    people_table,
)
from erasure.tiers import full, full_except
from erasure.traces import assert_nowhere, assert_stored

CROWD = 200


class Town:
    """A source table on three partitions. `rows` is what its Iceberg table must hold, by key."""

    def __init__(self, sink, kafka):
        self.sink, self.frazil, self._kafka = sink, sink.frazil, kafka
        group = f"t{uuid.uuid4().hex[:8]}"
        self.topic, self.table = kafka.create_topic(f"{group}.public.items", 3), f"{group}_public.items"
        self.people, self.rows = people_table(), {}
        self._producer, self._dice = kafka.producer(), random.Random(0)
        follow(sink.frazil, kafka, group, topics=[self.topic])
        self.send(self._put(other(id)) for id in range(CROWD))

    def send(self, *records):
        pairs = [(wire(record.key), wire(record.value)) for record in flatten(records)]
        self._kafka.send(self.topic, pairs, self._producer)

    def put(self, row):
        self.send(self._put(row))

    def delete(self, id):
        self.send(self._delete(id))

    def change(self):
        """Inserts, updates and deletes among the crowd."""
        self.send(
            self._delete(id)
            if id in self.rows and self._dice.random() < 0.2
            else self._put(other(id, str(self._dice.randrange(1000))))
            for id in self._dice.sample(range(CROWD), 10)
        )
        time.sleep(0.02)

    def change_for(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.change()

    def start_erasure(self, id):
        return start(self.frazil, "erase", self.table, "--where", f"id = {id}")

    def erase_under_load(self, id):
        with self.start_erasure(id) as erasure:
            deadline = time.monotonic() + 120
            while erasure.running() and time.monotonic() < deadline:
                self.change()
            assert erasure.wait(1) == 0, erasure.output()
        self.rows.pop(id, None)

    def wait_for(self, worker):
        ends = {partition: end for partition, end in self._kafka.end_offsets(self.topic).items() if end}
        worker.wait_until(lambda: self.frazil.offsets(self.table, self.topic) == ends, "the table to catch up")

    def assert_exact(self):
        assert self.sink.rows(self.table) == [row for _, row in sorted(self.rows.items())]

    def _put(self, row):
        before, self.rows[row["id"]] = self.rows.get(row["id"]), row
        return self.people.update(before, **row) if before else self.people.insert(**row)

    def _delete(self, id):
        return self.people.delete(**self.rows.pop(id))


@pytest.fixture
def town(sink, kafka):
    return Town(sink, kafka)


def subjects(count):
    return [{"id": KEY + n, "email": f"a{n}@hidden.org", "v": "a"} for n in range(count)]


def values_of(rows):
    return [row[column] for row in rows for column in ("id", "email")]


@pytest.mark.parametrize("deletes", full_except(FORMATS, "position"))
def test_beside_a_sink_under_load(town, deletes):
    town.frazil.configure(defaults={"deletes": deletes}, maintenance={"compact": True})
    rows = quiet, just_changed, just_deleted = subjects(3)
    for row in rows:
        town.put(row)
    town.frazil.run("--until-idle")
    assert_stored(town.frazil, *values_of(rows))
    worker = town.frazil.start()
    town.change()
    town.wait_for(worker)

    town.change_for(0.5)
    town.erase_under_load(quiet["id"])
    # The last events of these two are still in Kafka or in the sink's memory when their erasures begin.
    town.put(just_changed | {"v": "b"})
    town.erase_under_load(just_changed["id"])
    town.delete(just_deleted["id"])
    town.erase_under_load(just_deleted["id"])
    town.change_for(1)

    town.wait_for(worker)
    assert worker.stop() == 0, worker.output()
    town.assert_exact()
    town.frazil.call("verify", town.table)
    town.frazil.call("verify", town.table, "--against-kafka")
    assert_nowhere(town.frazil, *values_of(rows))


def test_a_running_sink_drops_a_replay_and_stores_a_later_insert(town):
    old = town.people.insert(**OLD_ANN)
    town.send(old)
    worker = town.frazil.start()
    town.wait_for(worker)
    assert OLD_ANN in town.sink.rows(town.table)
    erase(town.sink, table=town.table)
    town.send(old)
    town.wait_for(worker)
    town.assert_exact()
    town.put(ANN)
    town.wait_for(worker)
    assert worker.stop() == 0, worker.output()
    town.assert_exact()
    assert_nowhere(town.frazil, OLD_ANN["email"])


def test_events_that_kafka_held_unread_are_left_out(town):
    town.put(OLD_ANN)
    town.frazil.run("--until-idle")
    town.put(ANN)
    erase(town.sink, table=town.table)
    del town.rows[KEY]
    town.change()
    for command in ("run", "--until-idle"), ("rebuild", town.table):
        town.frazil.call(*command)
        town.assert_exact()
        assert_nowhere(town.frazil, KEY, *EMAILS)


@pytest.mark.full
def test_both_the_sink_and_the_erasure_are_killed_under_load(town):
    town.frazil.configure(maintenance={"compact": True})
    rows, dice = subjects(8), random.Random(0)
    worker = town.frazil.start()
    for row in rows:
        town.put(row)
        town.wait_for(worker)
        assert row in town.sink.rows(town.table)
        town.put(row | {"v": "b"})
        with town.start_erasure(row["id"]):
            town.change_for(dice.uniform(0, 0.5))
            worker.kill()
        worker = town.frazil.start()
        town.erase_under_load(row["id"])
    town.wait_for(worker)
    assert worker.stop() == 0, worker.output()
    town.assert_exact()
    town.frazil.call("verify", town.table, "--against-kafka")
    assert_nowhere(town.frazil, *values_of(rows))


def test_a_masked_tables_topic_of_dead_letters_has_no_value(town, kafka):
    letters = kafka.create_topic(f"letters-{uuid.uuid4().hex[:8]}")
    town.frazil.configure(errors={"tolerance": "all", "topic": letters})
    mask(town.sink, town.table, email="hash")
    town.put(ANN)
    bad = [(wire(record.key), wire(record.value)) for record in bad_records(town.people)]
    kafka.send(town.topic, bad, headers=[("user", EMAIL)])
    town.frazil.run("--until-idle")
    found = kafka.read(letters)
    assert [(letter.key(), letter.value()) for letter in found] == [(None, None)] * 2
    assert EMAIL not in repr([letter.headers() for letter in found])
    assert town.sink.column("email", town.table)[KEY] == hashed(EMAIL)
    assert_nowhere(town.frazil, EMAIL)


RETENTION_SECONDS, MIN_AGE_SECONDS = 3, 1
VANISHING = {
    "defaults": {"deletes": "rewrite"},
    "changelog": {"retention": f"{RETENTION_SECONDS}s"},
    "history": {"max_age": f"{RETENTION_SECONDS}s", "min_age": f"{MIN_AGE_SECONDS}s", "daily_tags": 0},
}
# The manual's bound, and time for the commits and the maintenance themselves, which do not scale down with it.
VANISHES_SECONDS = 1.1 * (RETENTION_SECONDS + 2 * MIN_AGE_SECONDS) + 3


def delete_and_wait(town, is_busy):
    """The sink stops on a signal, which starts no last round of maintenance."""
    town.frazil.configure(maintenance={"compact": True})
    town.put(OLD_ANN)
    town.put(ANN)
    worker = town.frazil.start()
    town.wait_for(worker)
    assert ANN in town.sink.rows(town.table)
    town.delete(KEY)
    town.wait_for(worker)
    (town.change_for if is_busy else time.sleep)(VANISHES_SECONDS)
    town.wait_for(worker)
    assert worker.stop() == 0, worker.output()
    town.assert_exact()


@pytest.mark.parametrize("is_busy", [False, full(True)], ids=["quiet", "busy"])
def test_a_delete_vanishes_by_itself_under_the_documented_settings(town, is_busy):
    town.frazil.configure(**VANISHING)
    delete_and_wait(town, is_busy)
    assert_nowhere(town.frazil, KEY, *EMAILS)


@pytest.mark.full
def test_under_the_default_settings_it_stays(town):
    delete_and_wait(town, is_busy=False)
    assert holders(town.frazil, EMAIL)
