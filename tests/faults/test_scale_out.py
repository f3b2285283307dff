"""How workers share tables, and what they do when they meet."""

import json
import threading

import pytest

from bed.jobs.site import PROTOCOLS, commits_rows, table_of
from bed.servers.rest import adds_snapshot, is_commit, is_creation


def shares(site):
    """How many main tables each worker commits to, once the group has settled. No table may have two."""
    site.wait_until(site.is_shared_evenly, "a rebalance", load=False)

    def one_writer_each():
        for worker in site.workers:
            worker.gate.log.clear()
        site.advance()
        # The gate logs a commit after the catalog has made it, and an earlier owner may still finish one.
        owned = [{table_of(sent) for sent in worker.gate.requests() if commits_rows(sent)} for worker in site.workers]
        is_settled = sorted(table for tables in owned for table in tables) == sorted(s.name for s in site.sources)
        return is_settled and [len(tables) for tables in owned]

    return site.wait_until(one_writer_each, "each table to have one writer", load=False)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tables_spread_evenly_and_follow_rebalances(site, protocol):
    site.use_protocol(protocol)
    for number in range(6):
        site.add_source(f"t{number}", partitions=1)
    first = site.add_worker()
    assert shares(site) == [6]
    site.add_worker()
    site.add_worker()
    assert shares(site) == [2, 2, 2]
    site.remove(first)
    assert shares(site) == [3, 3]

    for number in range(6, 8):
        site.add_source(f"t{number}", partitions=1)
    assert shares(site) == [4, 4], "topics that came later"
    site.finish()


@pytest.mark.full
def test_tables_of_several_partitions_spread_over_all_workers(site):
    for number in range(45):
        site.add_source(f"t{number}", partitions=3)
    for _ in range(3):
        site.add_worker()
    # A table's name picks its worker, so the spread is that of dice: this fails about once in 20,000 runs.
    assert min(shares(site)) >= 3
    site.finish()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_slow_commit_gets_no_worker_evicted(site, protocol):
    site.use_protocol(protocol)
    # With little memory, the worker's queues fill while it waits.
    site.frazil.configure(kafka={"properties": {"max.poll.interval.ms": "4000"}}, memory={"limit": "16MiB"})
    source, worker = site.add_source(), site.add_worker()
    site.advance()
    [before] = site.members()
    holding, released = threading.Event(), threading.Event()

    def hold(request, onward):
        if adds_snapshot(request):
            holding.set()
            released.wait(600)
        return onward(request)

    worker.gate.layers.append(hold)
    site.wait_until(holding.is_set, "a commit")
    source.change(2000)
    for _ in range(8):
        site.keep_changing(1)
        assert [(m.member_id, len(m.assignment.topic_partitions)) for m in site.members()] == [(before.member_id, 3)]
    released.set()
    site.finish()


class Race:
    """Holds a worker's first matching request until the other worker has sent one too."""

    def __init__(self, site, matches):
        self.statuses = []
        self._both = threading.Barrier(2)
        for worker in site.workers:
            worker.gate.layers.append(self._layer(matches, threading.Lock()))

    def _layer(self, matches, turn):
        def layer(request, onward):
            if not (matches(request) and turn.acquire(blocking=False)):
                return onward(request)
            self._both.wait(120)
            response = onward(request)
            self.statuses.append(response.status)
            return response

        return layer


def adds_schema(request):
    return is_commit(request) and any(update["action"] == "add-schema" for update in request.json()["updates"])


@pytest.mark.parametrize("settings", [{"mode": "append"}, {"key": ["id"]}], ids=["append", "upsert"])
def test_two_workers_race_to_create_a_table_and_to_add_different_columns(site, settings):
    source, sent = site.add_source(partitions=2, **settings), []
    site.add_worker()
    site.add_worker()
    site.wait_until(site.is_shared_evenly, "a partition each", load=False)

    def race(matches, *rows):
        held = Race(site, matches)
        for partition, row in enumerate(rows):
            site.producer.produce(source.topic, json.dumps(row).encode(), partition=partition)
        sent.extend(rows)
        ends = dict.fromkeys((0, 1), len(sent) // 2)
        site.wait_until(lambda: source.has_reached(ends), "both rows", load=False)
        winner, loser = sorted(held.statuses)
        assert winner == 200
        assert loser >= 409

    race(is_creation, {"id": 1, "a": "one"}, {"id": 2, "b": 2})
    # Both workers would give their column the same field id: in the table, or in its changelog.
    race(adds_schema, {"id": 3, "c": "three"}, {"id": 4, "d": "four"})

    rows = source.load().scan().to_arrow().sort_by("id").to_pylist()
    assert rows == [dict.fromkeys("abcd") | row for row in sent]
