"""`verify` passes a right table, and names what was planted in a wrong one."""

import pytest

from bed.frazil import FORMATS
from bed.jobs.sink import ITEMS, assert_mentions
from bed.stream.debezium import PLACEHOLDER, Table
from bed.tables.stored import DATA, POSITION_DELETES

# Long enough not to occur in a message by chance.
KEYS = range(70_000_001, 70_000_021)
GONE, VICTIM, STRANGER = KEYS[0], KEYS[5], 70_000_099
DAMAGE = {
    "duplicate": (VICTIM, lambda items: items.write([{"id": VICTIM, "v": "right"}])),
    "missing row": (VICTIM, lambda items: items.pyiceberg().delete(f"id = {VICTIM}")),
    "wrong value": (VICTIM, lambda items: items.write([{"id": VICTIM, "v": "wrong"}], replacing=f"id = {VICTIM}")),
    "deleted row": (GONE, lambda items: items.write([{"id": GONE, "v": "right"}])),
}


@pytest.fixture
def filled(sink, source):
    sink.feed([source.insert(id=id, v="right", partition=id % 2) for id in KEYS])
    sink.feed(source.delete(id=GONE, partition=GONE % 2))


def verify(sink, status, against_topic=False):
    done = sink.frazil.call(
        "verify", ITEMS, *["--against-kafka", "--from-file", sink.dump] * against_topic, status=status
    )
    return done.stdout + done.stderr


def named_keys(report):
    return {key for key in (*KEYS, STRANGER) if str(key) in report}


@pytest.mark.parametrize("deletes", FORMATS)
def test_a_right_table_passes_and_is_left_alone(sink, source, items, deletes):
    sink.set(deletes=deletes)
    sink.feed(source.insert(id=9, v="truncated"), source.truncate(), [source.insert(id=id, v="a") for id in range(4)])
    sink.feed(
        source.update(id=1, v=PLACEHOLDER), source.change_key({"id": 2}, id=5, v=PLACEHOLDER), source.delete(id=3)
    )
    before = sink.locations()
    verify(sink, 0)
    verify(sink, 0, against_topic=True)
    assert sink.locations() == before


def test_a_placeholder_whose_value_was_trimmed_is_no_difference(sink, source, items):
    sink.feed(source.insert(id=1, v="large"))
    items.maintain("--set=changelog.retention=0s")
    sink.feed(source.update(id=1, v=PLACEHOLDER))
    verify(sink, 0)


def test_events_that_are_not_applied_yet_are_no_difference(sink, source, items, filled):
    items.roll_back(items.ids()[0])
    sink.write(source.update(id=VICTIM, v="later"))
    verify(sink, 0)
    verify(sink, 0, against_topic=True)


def test_equal_rows_are_no_duplicates_without_a_key(sink, items):
    source = Table(key=())
    sink.feed(source.insert(v="twin"), source.insert(v="twin"))
    verify(sink, 0)
    items.write([{"v": "twin"}])
    assert "twin" in verify(sink, 1, against_topic=True)


@pytest.mark.parametrize("damage", DAMAGE)
def test_planted_damage_is_caught_and_only_its_key_is_named(sink, items, filled, damage):
    key, plant = DAMAGE[damage]
    plant(items)
    assert named_keys(verify(sink, 1)) == {key}
    assert named_keys(verify(sink, 1, against_topic=True)) == {key}


def test_beyond_the_changelog_only_the_topic_can_tell(sink, items, filled):
    items.maintain("--set=changelog.retention=0s")
    items.write([{"id": id, "v": "wrong"} for id in (VICTIM, STRANGER)], replacing=f"id = {VICTIM}")
    verify(sink, 0)
    assert named_keys(verify(sink, 1, against_topic=True)) == {VICTIM, STRANGER}
    items.write([{"id": STRANGER, "v": "again"}])
    assert named_keys(verify(sink, 1)) == {STRANGER}


@pytest.mark.parametrize("content", [DATA, POSITION_DELETES], ids=["data", "deletes"])
def test_a_missing_file_is_named(sink, items, filled, content):
    path = items.paths(content).pop()
    path.unlink()
    assert path.name in verify(sink, 1)


def test_a_hole_in_the_offsets_is_reported(sink, items, filled):
    # The table then lacks the delete, and the changelog no longer has it.
    items.maintain("--set=changelog.retention=0s")
    items.roll_back(items.ids()[0])
    assert_mentions(verify(sink, 1), "offset")
