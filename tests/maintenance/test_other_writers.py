"""Whatever another engine has done to the table, Frazil's next commit is right."""

import pytest

from bed.jobs.sink import assert_mentions

START = dict.fromkeys(range(20), "first") | {1: "second"}


@pytest.fixture(autouse=True)
def two_commits(sink, source):
    sink.feed([source.insert(id=id, v="first") for id in START])
    sink.feed(source.update(id=1, v="second"))


def change(sink, source):
    """Updates a row that is in each of the two commits, deletes one and adds one. Returns what that does to START."""
    sink.feed([source.update(id=id, v="third") for id in (1, 2, 20)], source.delete(id=3))
    return {id: v for id, v in START.items() if id != 3} | dict.fromkeys((1, 2, 20), "third")


def expire_all_but_the_current(items):
    items.pyiceberg().maintenance.expire_snapshots().by_ids(items.ids()[:-1]).commit()


def test_after_a_compaction_that_moves_every_row(sink, source, items):
    items.write(sink.rows()[::-1], replacing="id >= 0")
    expected = change(sink, source)
    assert sink.column("v") == expected


def test_changed_rows_stay_as_the_user_left_them_until_their_next_event(sink, source, items):
    items.write([{"id": id, "v": "theirs"} for id in (2, 4, 20, 30)], replacing="id in (1, 2, 3, 4, 5)")
    expected = change(sink, source) | {4: "theirs", 30: "theirs"}
    del expected[5]
    assert sink.column("v") == expected


@pytest.mark.parametrize("caches", ["kept", "dropped"])
def test_after_all_of_frazils_snapshots_have_expired(sink, source, items, caches):
    # Reading the topic again from its start would bring this row back.
    items.pyiceberg().delete("id = 7")
    expire_all_but_the_current(items)
    assert not any("frazil.state" in snapshot["summary"] for snapshot in items.snapshots())
    if caches == "dropped":
        sink.drop_caches()
    expected = change(sink, source)
    del expected[7]
    assert sink.column("v") == expected


@pytest.mark.parametrize("changelog", ["whole", "trimmed"])
def test_a_rollback_is_made_up_for(sink, source, items, changelog):
    if changelog == "trimmed":
        items.maintain("--set=changelog.retention=0s")
    items.pyiceberg().manage_snapshots().rollback_to_snapshot(items.ids()[0]).commit()
    sink.feed()
    assert sink.column("v") == START
    expected = change(sink, source)
    assert sink.column("v") == expected


def test_frazils_own_expiry_does_not_lose_the_offsets_of_a_rolled_back_table(sink, source, items):
    items.roll_back(items.ids()[0])
    items.write([{"id": 30, "v": "theirs"}])
    items.maintain("--set=history.min_age=0s", "--set=history.max_snapshots=1")
    expected = change(sink, source) | {30: "theirs"}
    assert sink.column("v") == expected


def test_a_rollback_to_unknown_offsets_stops_the_table(sink, source, items):
    items.write([{"id": 30, "v": "theirs"}])
    theirs = items.ids()[-1]
    change(sink, source)
    items.roll_back(theirs)
    items.pyiceberg().maintenance.expire_snapshots().by_ids([id for id in items.ids() if id != theirs]).commit()
    assert_mentions(sink.feed(source.insert(id=40), status=1), "rolled back")
    assert items.ids() == [theirs]
