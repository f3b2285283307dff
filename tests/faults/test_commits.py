"""Commits of running workers go wrong. tests/catalogs/test_rest_status.py has each status by itself."""

import collections
import threading

import pytest

from bed.jobs.site import APPEND, commits_rows, table_of
from bed.servers.rest import adds_snapshot, rest_error
from bed.servers.web import HANG_UP

TIMED_OUT = rest_error(504, "CommitStateUnknownException")


class FlakyCatalog:
    """Gives each table's commits every fault in turn, with a sound commit after each."""

    def __init__(self):
        self.turns = collections.Counter()
        self._late = {}
        self._lock = threading.Lock()
        self.faults = [
            lambda request, onward: onward(request) and TIMED_OUT,
            lambda request, onward: rest_error(429, "TooManyRequestsException", retry_after="0"),
            self._land_during_the_retry,
            lambda request, onward: rest_error(503, "SlowDownException"),
            lambda request, onward: onward(request) and HANG_UP,
        ]

    def __call__(self, request, onward):
        if not adds_snapshot(request):
            return onward(request)
        table = table_of(request)
        with self._lock:
            late = self._late.pop(table, None)
            if late and onward(late).status != 200:
                # The other worker had got in first, so that fault is still to come.
                self.turns[table] -= 1
            number, is_sound = divmod(self.turns[table], 2)
            self.turns[table] += 1
            if is_sound or number >= len(self.faults):
                return onward(request)
            return self.faults[number](request, onward)

    def _land_during_the_retry(self, request, _):
        self._late[table_of(request)] = request
        return TIMED_OUT


def test_two_workers_meet_every_fault_on_every_table(site):
    site.add_a_source_of_each_kind()
    catalog = FlakyCatalog()
    site.add_worker(catalog)
    site.add_worker(catalog)

    def all_met():
        # Five main tables and four changelogs.
        return len(catalog.turns) == 9 and min(catalog.turns.values()) >= 2 * len(catalog.faults)

    site.wait_until(all_met, "every fault")
    site.finish()


@pytest.mark.parametrize("settings", [APPEND, {}], ids=["append", "upsert"])
def test_a_quiet_table_is_not_left_stuck_by_a_commit_that_landed_unconfirmed(site, settings):
    source, worker = site.add_source(partitions=1, **settings), site.add_worker()
    site.advance()
    unconfirmed = []

    def time_out(sent, onward):
        if not adds_snapshot(sent):
            return onward(sent)
        unconfirmed.append(sent)
        return onward(sent) and TIMED_OUT

    worker.gate.layers.append(time_out)
    site.advance()
    assert unconfirmed
    worker.gate.layers.clear()
    site.wait_until(lambda: worker.health(source) == ("running", ""), "the table to be running", load=False)
    site.finish()


@pytest.mark.full
def test_commits_that_land_and_are_never_answered(site):
    """The client's own timeout ends the wait, which takes a minute."""
    site.add_a_source_of_each_kind()
    unanswered, ended = set(), threading.Event()

    def silence(request, onward):
        response = onward(request)
        if commits_rows(request) and table_of(request) not in unanswered and len(unanswered) < len(site.sources):
            unanswered.add(table_of(request))
            ended.wait(600)
        return response

    site.frazil.configure(materialize={"concurrency": 8})
    worker = site.add_worker(silence)
    site.wait_until(lambda: len(unanswered) == len(site.sources), "a commit of each table")
    site.advance()
    ended.set()
    assert "timed out" in worker.process.output()
    site.finish()
