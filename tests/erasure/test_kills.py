"""An erasure can be repeated, wherever it or the sink was killed."""

import time

import pytest

from bed.jobs.shop import REFUSAL, commits_fail
from bed.jobs.sink import ITEMS, Sink, rebuild
from bed.tables.files import holders
from bed.tables.lake import Lake
from erasure.kills import kill_after_commits, sink_for_each, start
from erasure.people import (
    ANN,
    BY_EMAIL,
    BY_KEY,
    EMAIL,
    EMAILS,
    KEY,
    OTHERS,
    bad_records,
    erase,
    fill,
    other,
    people_table,
    verify,
)
from erasure.traces import Logged, assert_nowhere

MOMENTS = 20


def fill_every_place(sink, **settings):
    """Returns the source, and Ann's records."""
    sink.configure(errors={"tolerance": "all"})
    sink.set(**settings)
    people = people_table()
    records = fill(sink, people)
    sink.feed(bad_records(people))
    return people, records


def assert_can_be_finished(sink, people, records, where):
    """Readers and the sink can use the table before the erasure is repeated."""
    assert sink.rows() in ([*OTHERS, ANN], OTHERS)
    sink.feed(people.update(**other(2, "c")))
    erase(sink, where)
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    sink.feed(records)
    assert sink.rows() == [other(1, "b"), other(2, "c")]
    verify(sink)
    assert_nowhere(sink.frazil, KEY, *EMAILS)


@pytest.mark.parametrize(
    ("first", "step", "where", "settings"),
    [
        pytest.param(1, 3, BY_EMAIL, {}, id="some commits"),
        pytest.param(0, 1, BY_EMAIL, {"publish": ["delta"]}, id="each commit", marks=pytest.mark.full),
        pytest.param(0, 1, BY_KEY, {"publish": ["delta", "hudi"]}, id="each, with hudi", marks=pytest.mark.full),
    ],
)
def test_a_kill_between_commits(tmp_path, first, step, where, settings):
    for commits, sink in sink_for_each(tmp_path, first, step):
        people, records = fill_every_place(sink, **settings)
        if not kill_after_commits(sink.frazil, commits, "erase", ITEMS, "--where", where):
            assert commits > first, "no erasure was killed"
            break
        assert_can_be_finished(sink, people, records, where)
        if "delta" in settings.get("publish", []):
            Lake(sink.frazil, ITEMS).assert_delta()
        if "hudi" in settings.get("publish", []):
            Lake(sink.frazil, ITEMS).assert_hudi()


def test_any_later_erasure_finishes_what_is_left(tmp_path):
    for commits, sink in sink_for_each(tmp_path, 1, 1):
        fill(sink, people_table())
        assert kill_after_commits(sink.frazil, commits, "erase", ITEMS, "--where", BY_EMAIL)
        # The first kill that comes after the rows were deleted, and before the older snapshots expired.
        if sink.rows() == OTHERS:
            break
    assert holders(sink.frazil, EMAIL)
    erase(sink, "id = 99")
    assert_nowhere(sink.frazil, KEY, *EMAILS)


@pytest.mark.full
@pytest.mark.parametrize("settings", [{"deletes": "vector"}, {"publish": ["delta", "hudi"]}], ids=["vector", "hudi"])
def test_a_kill_at_any_moment(tmp_path, settings):
    """Unlike the kills between commits, these also fall among the writes and the deletions of files."""
    with Logged(tmp_path / "timed") as frazil:
        fill_every_place(sink := Sink(frazil), **settings)
        began = time.monotonic()
        erase(sink, BY_EMAIL)
        seconds = time.monotonic() - began
    kills = 0
    for moment in range(1, MOMENTS):
        with Logged(tmp_path / f"moment-{moment}") as frazil:
            people, records = fill_every_place(sink := Sink(frazil), **settings)
            with start(frazil, "erase", ITEMS, "--where", BY_EMAIL) as process:
                time.sleep(seconds * moment / MOMENTS)
                kills += process.running()
            assert_can_be_finished(sink, people, records, BY_EMAIL)
    assert kills


def test_events_that_a_killed_sink_stored_and_did_not_apply(sink, people, items):
    sink.feed(people.insert(**row) for row in OTHERS)
    sink.write(people.insert(**ANN), people.insert(**other(4)))
    with commits_fail(sink), sink.frazil.start("--from-file", sink.dump) as worker:
        worker.wait_until(lambda: REFUSAL in worker.output() and len(items.changelog().paths()) > 1, "a refused commit")
    assert holders(sink.frazil, EMAIL) & items.changelog().paths()
    assert sink.rows() == OTHERS
    erase(sink)
    assert_nowhere(sink.frazil, KEY, EMAIL)
    sink.feed()
    assert sink.rows() == [*OTHERS, other(4)]
    rebuild(sink, "--accept-loss")
    assert sink.rows() == [*OTHERS, other(4)]
    assert_nowhere(sink.frazil, KEY, EMAIL)
