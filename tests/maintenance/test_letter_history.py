"""A change that a table lacks keeps its letter through shards, branches, recreated topics and commands that overlap."""

import pyarrow as pa
import pytest

from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions, rebuild
from bed.jobs.troubles import delete_topic
from bed.process import wait_until
from bed.stream.debezium import Table, snapshot
from bed.stream.schemas import STRING
from bed.tables.stored import Stored
from maintenance.letters import JUNK, letters, replay

pytestmark = pytest.mark.full


def schema_id(record):
    return int.from_bytes(record.value[1:5])


@pytest.fixture
def run(sink, kafka, lacking):
    """Sends records to Kafka, and runs the sink. Returns the last one's schema."""

    def run(*records, bad=False, status=0):
        records = [sink.convert(record) for record in records]
        kafka.send(records[0].topic, [(record.key, record.value) for record in records])
        lacking.update(schema_id(record) for record in records if bad)
        sink.frazil.run("--until-idle", status=status)
        lacking.clear()
        return schema_id(records[-1])

    return run


def test_a_record_that_is_bad_for_one_shard_alone_becomes_a_letter(sink, source, lacking):
    sink.feed(snapshot(source, dict.fromkeys(range(10), "old")))
    source.columns["w"] = STRING
    sink.feed([source.insert(id=id, v="new") for id in range(10, 30)])
    rebuild(sink, "--shard", "0/2")
    lacking.add(3)
    rebuild(sink, "--shard", "1/2")
    lacking.clear()
    sink.frazil.call("rebuild", ITEMS, "--finish")
    assert letters(sink) == list(range(10, 30))
    rebuild(sink)
    assert (len(sink.rows()), letters(sink)) == (30, [])


@pytest.mark.parametrize("mode", ["upsert", "append"])
def test_only_a_snapshot_settles_the_letters_of_a_recreated_topic(sink, source, kafka, run, mode):
    source.topic, table = kafka.create_topic(f"again.public.{mode}"), f"again_public.{mode}"
    frazil = sink.configure(kafka={"brokers": kafka.brokers, "topics": [source.topic]}, defaults={"mode": mode})
    run(source.insert(id=1, v="letter"), bad=True, status=None)
    delete_topic(kafka, source.topic)
    wait_until(lambda: source.topic not in kafka.admin.list_topics(timeout=10).topics, "the topic to be gone")
    kafka.create_topic(source.topic)
    run(source.insert(id=2, v="new"), source.insert(id=3, v="new"))
    assert_mentions(frazil.call("dead-letters", "replay", status=1).stdout, "recreated")
    for arguments in ((), ("--accept-loss",)):
        frazil.call("rebuild", table, *arguments)
        assert letters(sink) == [0]
    if mode == "upsert":
        run(*snapshot(source, dict.fromkeys((1, 2, 3), "new")))
        frazil.call("rebuild", table)
        assert (list(sink.column("v", table)), letters(sink)) == ([1, 2, 3], [])


def test_a_rebuilt_branch_that_lacks_the_replay_of_another_stops(sink, source, set_aside):
    sink.feed(source.read("last", id=1, v="old"))
    sink.set(branch="audit")
    sink.feed(source.insert(id=3, v="new"))
    sink.set(branch="main")
    rebuild(sink)
    set_aside(source.insert(id=2, v="letter"))
    sink.set(branch="audit")
    set_aside()
    replay(sink)
    sink.set(branch="main")
    assert_mentions(sink.feed(status=1), "on another branch")


def test_a_table_stops_if_it_is_rolled_forward_to_a_rebuild_that_lacks_a_replay(sink, source, lacking):
    table = Stored(sink.frazil, ITEMS)
    sink.feed(source.read("last", id=1, v="old"))
    source.columns["w"] = STRING
    lacking.add(3)
    sink.feed(source.insert(id=2, v="letter"))
    before = table.current()["snapshot-id"]
    rebuild(sink)
    rebuilt = table.current()["snapshot-id"]
    lacking.clear()
    table.roll_back(before)
    sink.feed(source.insert(id=3, v="new"))
    replay(sink)
    table.roll_back(rebuilt)
    assert_mentions(sink.feed(status=1), "before a replay")


@pytest.mark.parametrize("second", ["rebuild", "replay"])
def test_letters_stay_if_a_second_command_has_undone_their_replay(sink, kafka, registry, lacking, run, second):
    one, other = (Table(name=name, topic=kafka.create_topic(f"{second}.public.{name}")) for name in "ab")
    frazil = sink.configure(kafka={"brokers": kafka.brokers, "topics": [one.topic, other.topic]})
    table, answer = f"{second}_public.a", registry.answer
    run(one.insert(id=1, v="old"))
    run(other.insert(id=1, v="old"))
    others_schema = run(other.insert(id=2, v="letter"), bad=True)
    run(one.update(id=1, v="first"), bad=True)
    one.columns["w"] = STRING
    last_schema = run(one.update(id=1, v="last"), bad=True)

    def undo_the_first_table(method, path, *rest):
        if path == f"/schemas/ids/{others_schema}":
            registry.answer = answer
            lacking.add(last_schema)
            frazil.call(*(["rebuild"] if second == "rebuild" else ["dead-letters", "replay"]), table, status=None)
            lacking.clear()
        return answer(method, path, *rest)

    registry.answer = undo_the_first_table
    assert_mentions(frazil.call("dead-letters", "replay", status=1).stdout, "meanwhile")
    frazil.call("dead-letters", "replay")
    assert (sink.column("v", table), letters(sink)) == ({1: "last"}, [])


def test_a_rebuild_stores_a_deleted_letter_again(sink, source, set_aside):
    sink.feed(source.read("last", id=1, v="old"))
    sink.log.append(JUNK)
    sink.feed()
    Stored(sink.frazil, DEAD_LETTERS).pyiceberg().delete("offset = 1")
    set_aside(source.insert(id=2, v="letter"))
    assert_mentions(replay(sink, status=1), "If its letter was deleted")
    rebuild(sink)
    assert (sink.column("v"), letters(sink)) == ({1: "old", 2: "letter"}, [1])


def test_a_bad_record_from_before_the_tables_start_keeps_no_letter_back(sink, shop, source, kafka, run):
    source.topic, table = kafka.create_topic("late.public.items"), "late_public.items"
    shop.catalog.create_namespace_if_not_exists("late_public")
    shop.catalog.create_table(table, pa.schema([("id", pa.int64()), ("v", pa.string())]))
    frazil = sink.configure(kafka={"brokers": kafka.brokers, "topics": [source.topic]})
    sink.set(table, start="latest")
    kafka.send(source.topic, [(None, b"junk")])
    frazil.run("--until-idle")
    run(source.insert(id=1, v="old"))
    run(source.update(id=1, v="letter"), bad=True)
    frazil.call("dead-letters", "replay")
    assert (sink.column("v", table), letters(sink)) == ({1: "letter"}, [])
