"""The erased events do not come back, and later ones are stored."""

import dataclasses

import pytest

from bed.jobs.sink import ITEMS, assert_mentions, rebuild
from bed.stream.debezium import PLACEHOLDER
from erasure.people import (
    ANN,
    EMAIL,
    EMAILS,
    KEY,
    MODES,
    OTHERS,
    erase,
    every_row,
    fill,
    hashed,
    mask,
    other,
    people_table,
    use_secret,
    verify,
)
from erasure.tiers import full_except
from erasure.traces import assert_nowhere, assert_stored

NEW_ANN = {"id": KEY, "email": "new@shown.org", "v": "n"}


@pytest.mark.parametrize("mode", full_except(MODES, "upsert", "append", "keyless", "scd2"))
def test_neither_a_replay_nor_a_rebuild_brings_the_values_back(sink, people, mode):
    sink.set(**MODES[mode])
    records = fill(sink, people)
    expected = [row for row in every_row(sink) if row["id"] != KEY]
    erase(sink)
    # The record of the erasure needs neither the state directory nor the settings.
    sink.drop_caches()
    sink.frazil.settings = {}

    sink.feed(records, [dataclasses.replace(record, partition=1) for record in records])
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert every_row(sink) == expected
    verify(sink)

    rebuild(sink, "--accept-loss")
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert every_row(sink) == expected

    # A rebuild gives the offsets a new epoch, and starts a new changelog.
    sink.feed(records)
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert every_row(sink) == expected


def test_a_replay_of_the_whole_topic_with_the_rows_delete(sink, people):
    fill(sink, people)
    sink.feed(people.delete(**ANN))
    erase(sink)
    again = people_table()
    fill(sink, again)
    sink.feed(again.delete(**ANN))
    assert_nowhere(sink.frazil, *EMAILS)
    assert sink.rows() == OTHERS
    verify(sink)


def test_a_rebuild_in_shards(sink, people):
    fill(sink, people)
    erase(sink)
    for shard in "0/2", "1/2":
        rebuild(sink, "--shard", shard, "--accept-loss")
    sink.frazil.call("rebuild", ITEMS, "--finish")
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert sink.rows() == OTHERS


def test_a_listed_key_counts_though_nothing_is_left_of_it(sink, people, items):
    sink.set(deletes="rewrite")
    records = fill(sink, people)
    sink.feed(people.delete(**ANN))
    assert_stored(sink.frazil, KEY, *EMAILS)
    # The second round expires the snapshots that the first one replaced.
    for _ in range(2):
        items.maintain("--set=changelog.retention=0s", "--set=history.min_age=0s", "--set=history.max_snapshots=1")
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    erase(sink)
    sink.feed(records)
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert sink.rows() == OTHERS


@pytest.mark.parametrize("mode", full_except(MODES, "upsert", "append"))
def test_a_later_insert_of_the_key_lands(sink, people, mode):
    sink.set(**MODES[mode])
    records = fill(sink, people)
    erase(sink)
    sink.feed(people.insert(**NEW_ANN), records)
    rows = every_row(sink)
    assert [row["email"] for row in rows if row["id"] == KEY] == [NEW_ANN["email"]]
    verify(sink)
    rebuild(sink, "--accept-loss")
    assert every_row(sink) == rows
    assert_nowhere(sink.frazil, *EMAILS)


def test_a_key_that_came_back_can_be_erased_again(sink, people):
    fill(sink, people)
    erase(sink)
    sink.feed(people.insert(**NEW_ANN))
    assert sink.rows() == [*OTHERS, NEW_ANN]
    erase(sink)
    rebuild(sink, "--accept-loss")
    assert_nowhere(sink.frazil, KEY, NEW_ANN["email"], *EMAILS)
    assert sink.rows() == OTHERS


@pytest.mark.parametrize("mode", full_except(MODES, "upsert", "keyless", "append"))
def test_a_later_delete_loses_its_old_values(sink, people, mode):
    sink.set(**MODES[mode])
    fill(sink, people)
    erase(sink)
    sink.feed(people.delete(**ANN), people.insert(**other(4)))
    if mode == "keyless":
        # The delete needed its values, to find a row that had come back.
        erase(sink)
    assert_nowhere(sink.frazil, *EMAILS)
    assert other(4)["email"] in sink.arrow()["email"].to_pylist()


def test_a_later_update_does_not_store_its_old_row(sink, people):
    fill(sink, people)
    erase(sink)
    sink.feed(people.update(ANN, **NEW_ANN))
    assert_nowhere(sink.frazil, *EMAILS)
    assert sink.rows() == [*OTHERS, NEW_ANN]


def test_a_later_update_without_its_toast_value_makes_the_table_wait(sink, people):
    fill(sink, people)
    erase(sink)
    sink.wait("unavailable_value", people.update(id=KEY, email=PLACEHOLDER, v="c"))
    assert_nowhere(sink.frazil, *EMAILS)
    assert sink.rows() == OTHERS


@pytest.mark.parametrize("change", ["another secret", "no mask"])
def test_an_erased_hashed_key_binds_the_table_to_its_secret(sink, change):
    mask(sink, email="hash")
    people = people_table(key=("email",))
    sink.feed(people.insert(**row) for row in (*OTHERS, ANN))
    erase(sink, f"email = '{EMAIL}'")
    if change == "no mask":
        mask(sink, email="none")
    else:
        use_secret(sink, "another-long-secret-of-the-tests")
    sink.feed(status=1)
    done = sink.frazil.call("rebuild", ITEMS, "--from-file", sink.dump, status=None)
    assert done.returncode in (1, 2)
    assert_mentions(done.stderr, "erased")
    assert_nowhere(sink.frazil, KEY, EMAIL)
    assert sink.column("email") == {row["id"]: hashed(row["email"]) for row in OTHERS}
