"""A letter goes only once the table has all that follows from it: in its own row, and in the others."""

import os

import pyarrow as pa
import pytest

from bed.jobs.sink import ITEMS, assert_mentions, rebuild
from bed.stream.debezium import PLACEHOLDER, Table
from bed.stream.schemas import STRING
from bed.tables.stored import Stored
from erasure.kills import start
from maintenance.letters import letters, replay

KEY, VALUE = 1, 2


@pytest.mark.parametrize("mode", ["upsert", pytest.param("scd2", marks=pytest.mark.full)])
@pytest.mark.parametrize("commits", ["one", pytest.param("two", marks=pytest.mark.full)])
def test_a_key_change_takes_no_value_from_before_a_letter(sink, source, set_aside, commits, mode):
    sink.set(mode=mode)
    sink.feed(source.insert(id=1, v="old"))
    set_aside(source.update(id=1, v="letter"))
    *delete, insert = source.change_key({"id": 1}, id=2, v=PLACEHOLDER)
    if commits == "two":
        sink.feed(delete)
        delete = []
    sink.wait("unavailable_value", delete, insert)
    assert 2 not in sink.column("v")
    if (mode, commits) == ("upsert", "one"):
        replay(sink)
        sink.feed()
        assert (sink.column("v"), letters(sink)) == ({2: "letter"}, [])


@pytest.mark.full
def test_a_letter_stays_if_its_row_moves_during_the_replay(sink, source, lacking):
    sink.feed(source.insert(id=1, v="old"))
    lacking.update({KEY, VALUE})
    sink.feed(source.update(id=1, v="letter"))
    lacking.clear()
    pipe = sink.dump.with_name("pipe")
    os.mkfifo(pipe)
    with start(sink.frazil, "dead-letters", "replay", "--from-file", pipe) as process:
        with pipe.open("wb") as records:
            sink.feed(source.change_key({"id": 1}, id=2, v=PLACEHOLDER))
            records.write(sink.dump.read_bytes())
        assert process.popen.wait(60) == 1, process.output()
    assert letters(sink) == [1]


@pytest.mark.full
@pytest.mark.parametrize("lost", [5, 6], ids=["in Kafka", "expired"])
def test_an_expired_letter_whose_row_has_moved_stays_beside_a_newer_one(sink, source, lacking, lost):
    sink.feed(source.insert(id=1, v="old"))
    lacking.update({KEY, VALUE})
    sink.feed(source.update(id=1, v="letter"))
    lacking.clear()
    sink.feed(source.change_key({"id": 1}, id=2, v=PLACEHOLDER))
    lacking.add(VALUE)
    sink.feed(source.insert(id=1, v="again"))
    lacking.clear()
    sink.feed(source.insert(id=3, v="later"))
    assert_mentions(replay(sink, lost=lost, status=1), "Kafka no longer has its record")
    assert 1 in letters(sink)


@pytest.mark.full
def test_a_letter_stays_if_an_update_has_moved_its_row_to_another_key(sink, set_aside):
    source, before = Table({"code": STRING, "v": STRING}), {"id": 1, "code": "a"}
    sink.set(key=["code"])
    sink.feed(source.insert(id=1, code="a", v="old"))
    set_aside(source.update(before, id=1, code="a", v="letter"))
    sink.feed(source.update(before, id=1, code="b", v=PLACEHOLDER))
    assert_mentions(replay(sink, status=1), "moved to another key")
    assert letters(sink) == [1]


@pytest.mark.full
@pytest.mark.parametrize("is_added_again", [False, True])
def test_a_letter_that_drops_a_column_does_not_land_alone(sink, source, set_aside, is_added_again):
    sink.feed(source.read("last", id=1, v="a"))
    source.columns["w"] = STRING
    sink.feed(source.insert(id=2, v="b", w="dropped"))
    del source.columns["w"]
    set_aside(source.insert(id=3, v="letter"))
    if is_added_again:
        source.columns["w"] = STRING
        sink.feed(source.insert(id=4, v="d", w="new"))
    assert_mentions(replay(sink, status=1), "source schema")
    rebuild(sink)
    assert (sink.column("w")[2], sink.column("v")[3], letters(sink)) == (None, "letter", [])


@pytest.mark.full
def test_a_replay_and_a_rebuild_apply_write_defaults(sink, shop, source, set_aside):
    schema = pa.schema([("owner", pa.string()), ("v", pa.string()), ("id", pa.int64())])
    shop.catalog.create_namespace_if_not_exists("shop_public")
    shop.catalog.create_table(ITEMS, schema)
    with Stored(sink.frazil, ITEMS).editing() as metadata:
        metadata["schemas"][0]["fields"][0]["write-default"] = "stream"
    sink.feed(source.read("last", id=1, v="old"))
    set_aside(source.insert(id=2, v="letter"))
    for command in (replay, rebuild):
        command(sink)
        assert {row["id"]: row["owner"] for row in sink.frazil.scan(ITEMS)} == {1: "stream", 2: "stream"}
        sink.frazil.call("verify", ITEMS, "--from-file", sink.dump)
