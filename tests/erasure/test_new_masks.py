"""A mask that is added to a filled table stops it, until `rebuild` has removed the clear values."""

import pytest

from bed.frazil import FORMATS
from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions, rebuild
from bed.tables.lake import Lake
from bed.tables.stored import DATA, DAY
from erasure.kills import kill_after_commits, sink_for_each
from erasure.people import (
    ALL_EMAILS,
    ANN,
    EMAIL,
    EMAILS,
    KEY,
    MODES,
    OTHERS,
    bad_records,
    every_row,
    fill,
    hashed,
    mask,
    other,
    people_table,
    use_secret,
    verify,
)
from erasure.tiers import full, full_except
from erasure.traces import assert_nowhere, assert_stored, traces

HASHES = {row["id"]: hashed(row["email"]) for row in (*OTHERS, ANN)}


def assert_masked(sink, people):
    """Also lets the table go on."""
    assert_nowhere(sink.frazil, *ALL_EMAILS)
    assert sink.column("email") == HASHES
    sink.feed(people.update(ANN, **ANN | {"v": "c"}))
    assert sink.rows()[-1] == {"id": KEY, "email": hashed(EMAIL), "v": "c"}
    verify(sink)
    assert_nowhere(sink.frazil, *ALL_EMAILS)


def test_a_new_mask_stops_the_table_before_it_stores_another_clear_value(sink, people):
    fill(sink, people)
    mask(sink, email="hash")
    assert_mentions(sink.feed(status=1), f"frazil rebuild {ITEMS}")
    assert_mentions(sink.feed(people.insert(**other(4)), status=1), f"frazil rebuild {ITEMS}")
    assert_nowhere(sink.frazil, other(4)["email"])
    assert sink.rows() == [*OTHERS, ANN]


@pytest.mark.parametrize("deletes", full_except(FORMATS, "position"))
def test_a_rebuild_leaves_the_value_nowhere(sink, people, deletes):
    sink.configure(defaults={"deletes": deletes}, history={"max_age": "365 days"})
    fill(sink, people)
    assert_stored(sink.frazil, *ALL_EMAILS)
    mask(sink, email="hash")
    sink.feed(status=1)
    rebuild(sink, "--accept-loss")
    assert_masked(sink, people)


@pytest.mark.parametrize("mode", ["append", full("keyless"), "scd2"])
def test_a_rebuild_of_each_kind_of_table(sink, people, mode):
    sink.set(**MODES[mode])
    fill(sink, people)
    expected = sorted((row | {"email": hashed(row["email"])} for row in every_row(sink)), key=repr)
    mask(sink, email="hash")
    rebuild(sink, "--accept-loss")
    assert_nowhere(sink.frazil, *ALL_EMAILS)
    assert every_row(sink) == expected


def test_a_mask_that_changes_the_type_of_the_key(sink, people):
    fill(sink, people)
    assert_stored(sink.frazil, KEY)
    mask(sink, id="hash")
    rebuild(sink, "--accept-loss")
    sink.feed(people.update(**ANN | {"v": "c"}))
    assert_nowhere(sink.frazil, KEY)
    assert sink.column("v") == {hashed("1"): "b", hashed("2"): "a", hashed(str(KEY)): "c"}


def test_a_rebuild_reaches_the_partitions_values(sink, people):
    sink.set(partition_by=["email"])
    fill(sink, people)
    mask(sink, email="hash")
    rebuild(sink, "--accept-loss")
    assert_masked(sink, people)


def test_a_rebuild_reaches_tags_orphans_dead_letters_and_published_tables(sink, people, items):
    sink.configure(errors={"tolerance": "all"})
    sink.set(publish=["delta", "hudi"], history={"daily_tags": 30})
    fill(sink, people)
    sink.feed(bad_records(people))
    items.set_ages(*(days * DAY for days in range(len(items.ids()), 0, -1)))
    items.maintain()
    assert len(items.metadata()["refs"]) > 1
    orphan = items.new_data_file()
    orphan.parent.mkdir(exist_ok=True)
    orphan.write_bytes(min(items.paths(DATA) & traces(sink.frazil, *EMAILS)).read_bytes())

    mask(sink, email="hash")
    rebuild(sink, "--accept-loss")
    lake = Lake(sink.frazil, ITEMS)
    lake.assert_delta()
    lake.assert_hudi()
    assert [row["value"] for row in every_row(sink, DEAD_LETTERS)] == [None, None]
    assert_masked(sink, people)


def test_a_changed_mask_leaves_no_hash(sink, people):
    mask(sink, email="hash")
    fill(sink, people)
    # The start of a hash is what the bounds hold.
    starts = [hashed(email)[:15] for email in ALL_EMAILS]
    assert_stored(sink.frazil, *starts)
    mask(sink, email="redact")
    assert_mentions(sink.feed(status=1), f"frazil rebuild {ITEMS}")
    rebuild(sink, "--accept-loss")
    assert_nowhere(sink.frazil, *ALL_EMAILS, *starts)
    assert sink.column("email") == dict.fromkeys(HASHES, "***")


def test_another_secret_needs_a_rebuild(sink, people):
    mask(sink, email="hash")
    fill(sink, people)
    use_secret(sink, "another-long-secret-of-the-tests")
    assert_mentions(sink.feed(people.insert(**other(4)), status=1), f"frazil rebuild {ITEMS}")
    assert sink.column("email") == HASHES
    rebuild(sink, "--accept-loss")
    rows = *OTHERS, other(4), ANN
    assert sink.column("email") == {row["id"]: hashed(row["email"], "another-long-secret-of-the-tests") for row in rows}
    assert_nowhere(sink.frazil, *ALL_EMAILS)


@pytest.mark.parametrize(("first", "step"), [(2, 3), full(0, 1)])
def test_a_killed_rebuild_leaves_the_table_stopped_until_the_value_is_gone(tmp_path, first, step):
    for commits, sink in sink_for_each(tmp_path, first, step):
        people = people_table()
        fill(sink, people)
        mask(sink, email="hash")
        if not kill_after_commits(sink.frazil, commits, "rebuild", ITEMS, "--from-file", sink.dump, "--accept-loss"):
            assert commits > first, "no rebuild was killed"
            break
        assert sink.column("v") == {1: "b", 2: "a", KEY: "b"}
        done = sink.frazil.run("--from-file", sink.dump, status=None)
        if f"frazil purge {ITEMS}" in done.stderr:
            sink.frazil.call("purge", ITEMS)
        elif done.returncode != 0:
            assert_mentions(done.stderr, f"frazil rebuild {ITEMS}")
            rebuild(sink, "--accept-loss")
        assert_masked(sink, people)
