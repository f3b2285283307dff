"""One topic feeds several tables, each of which has its own offsets and fails alone."""

import pytest

from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions
from bed.stream import transactions
from bed.stream.debezium import PLACEHOLDER, Table
from bed.stream.dump import Record
from bed.tables.stored import Stored
from shaping.checks import MASKING_SECRET, TOPIC, assert_verifies, hashed, ids, rebuild_past_rows, versions

CURRENT, EUROPE, HISTORY, EVENTS = "shop.current", "shop.europe", "shop.history", "shop.events"
SETTINGS = {CURRENT: {}, EUROPE: {"where": "region = 'EU'"}, HISTORY: {"mode": "scd2"}, EVENTS: {"mode": "append"}}


def fan_out(sink, *names, topic=TOPIC):
    for name in names:
        sink.set(name, topics=[topic], **SETTINGS[name])


def events(sink):
    return [(row["_op"], row["id"], row["v"]) for row in sink.rows(EVENTS, by="_source_ts")]


def test_a_topic_feeds_each_table_that_asks_for_it_and_no_other(sink, regional):
    sink.configure(kafka={"topics_regex": r"shop\.public\..*"})
    fan_out(sink, *SETTINGS)
    sink.feed(regional.insert(id=1, region="EU", v="a"), regional.insert(id=2, region="US", v="b"))
    sink.feed(regional.update(id=1, region="EU", v="c"), Table(name="other").insert(id=9))
    assert sink.names() == {*SETTINGS, "shop_public.other"}
    assert sink.column("v", CURRENT) == {1: "c", 2: "b"}
    assert sink.column("v", EUROPE) == {1: "c"}
    assert versions(sink, HISTORY) == [(1, "a", 1, 3), (1, "c", 3, None), (2, "b", 2, None)]
    assert events(sink) == [("c", 1, "a"), ("c", 2, "b"), ("u", 1, "c")]

    tables = sink.frazil.tables()
    assert [tables[name]["offsets"] for name in SETTINGS] == [{TOPIC: {"0": 3}}] * len(SETTINGS)
    assert len({tables[name]["changelog"] for name in (CURRENT, EUROPE, HISTORY)} - {None}) == 3
    assert_verifies(sink, *SETTINGS)


def test_the_table_that_is_named_after_the_topic_may_be_one_of_them(sink, regional):
    sink.set(topics=[TOPIC])
    fan_out(sink, EUROPE)
    sink.feed(regional.insert(id=1, region="EU"), regional.insert(id=2, region="US"))
    assert (ids(sink, ITEMS), ids(sink, EUROPE)) == ([1, 2], [1])


@pytest.mark.parametrize("schemas", [True, False], ids=["schemas", "schemaless"])
@pytest.mark.parametrize("count", [4, 300], ids=["too few to share", "enough to share"])
def test_no_setting_of_a_table_reaches_its_siblings(sink, regional, count, schemas):
    regional.schemas = schemas
    rows = [{"id": id, "region": ["EU", "US"][id % 2], "n": id, "v": f"v{id}"} for id in range(count)]
    narrow = [{name: row[name] for name in ("id", "n", "v")} for row in rows]
    tables = {
        "shop.masked": ({"mask": {"v": "hash"}}, [row | {"v": hashed(row["v"])} for row in rows]),
        "shop.computed": ({"compute": {"n": "n + 1"}}, [row | {"n": row["n"] + 1} for row in rows]),
        "shop.filtered": ({"where": "region = 'US'"}, rows[1::2]),
        "shop.plain": ({}, rows),
        "shop.narrow": ({"exclude": ["region"]}, narrow),
        "shop.narrow_and_filtered": ({"exclude": ["region"], "where": "region = 'EU'"}, narrow[::2]),
        "shop.typed": ({"column_types": {"n": "string"}}, [row | {"n": str(row["n"])} for row in rows]),
    }
    sink.configure(masking={"secret": MASKING_SECRET})
    for name, (settings, _) in tables.items():
        sink.set(name, topics=[TOPIC], **settings)
    sink.feed(regional.insert(**row) for row in rows)
    for name, (_, want) in tables.items():
        assert sink.rows(name) == want, name


def test_a_table_that_is_added_later_starts_at_the_beginning(sink, source):
    fan_out(sink, EVENTS)
    sink.feed(source.insert(id=1, v="a"), source.update(id=1, v="b"))
    fan_out(sink, HISTORY)
    sink.feed(source.insert(id=2, v="c"))
    assert versions(sink, HISTORY) == [(1, "a", 1, 2), (1, "b", 2, None), (2, "c", 3, None)]
    assert events(sink) == [("c", 1, "a"), ("u", 1, "b"), ("c", 2, "c")]


def test_a_table_that_stops_holds_up_no_other_and_catches_up(sink, source):
    fan_out(sink, CURRENT, EVENTS)
    more = range(2, 102)
    records = [source.insert(id=1, v="a"), source.update(id=1, v=PLACEHOLDER)]
    log = sink.feed(records, [source.insert(id=id, v="b") for id in more], status=1)
    assert_mentions(log, EVENTS, "offset 1")
    assert sink.column("v", CURRENT) == {1: "a"} | dict.fromkeys(more, "b")
    assert (sink.offsets(CURRENT), sink.offsets(EVENTS)) == ({0: 102}, {0: 1})
    assert [name for name, table in sink.frazil.tables().items() if table["state"] == "stopped"] == [EVENTS]

    sink.set(EVENTS, accept=["unavailable_value"])
    sink.feed()
    assert events(sink) == [("c", 1, "a"), ("u", 1, None), *(("c", id, "b") for id in more)]


def test_a_table_that_waits_holds_up_no_other(sink, source):
    fan_out(sink, CURRENT)
    sink.set(CURRENT, resnapshot="replace")
    sink.set(topics=[TOPIC])
    sink.feed(source.read_all({"id": 1}, {"id": 2}))
    sink.wait("missing_rows", source.read_all({"id": 2}, {"id": 3}), source.insert(id=4))
    assert (ids(sink, CURRENT), ids(sink, ITEMS)) == ([2, 3, 4], [1, 2])


def test_every_table_goes_on_past_a_dead_letter(sink, source):
    sink.configure(errors={"tolerance": "all"})
    fan_out(sink, CURRENT, HISTORY)
    sink.feed(source.insert(id=1), Record(TOPIC, None, b"{broken"), source.insert(id=2))
    assert ids(sink, CURRENT) == ids(sink, HISTORY) == [1, 2]
    assert set(sink.arrow(DEAD_LETTERS)["offset"].to_pylist()) == {1}


@pytest.mark.parametrize("action", ["rollback", "rebuild"])
def test_one_table_reads_records_again_without_its_sibling(sink, source, action):
    fan_out(sink, CURRENT, EVENTS)
    sink.feed(source.insert(id=1, v="a"))
    sink.feed(source.update(id=1, v="b"))
    sibling, table = Stored(sink.frazil, CURRENT), Stored(sink.frazil, EVENTS)
    before = sibling.ids()
    if action == "rollback":
        table.roll_back(table.ids()[0])
    else:
        rebuild_past_rows(sink, EVENTS)
    sink.feed()
    assert events(sink) == [("c", 1, "a"), ("u", 1, "b")]
    assert sibling.ids() == before


def test_a_tables_pattern_matches_whole_names_and_adds_to_what_is_read(sink):
    sink.configure(kafka={"topics": ["app.users"], "exclude_topics_regex": ".*_9"})
    sink.set(EVENTS, topics_regex=r"app\.events_\d+", topics=["app.clicks"], mode="append", metadata_columns=["topic"])
    taken = ["app.events_1", "app.events_22", "app.clicks"]
    others = ["app.users", "app.events_9", "app.events_1_old", "my_app.events_1"]
    sink.feed(Record(topic, None, {"id": id}) for id, topic in enumerate(taken + others))
    assert sink.column("_topic", EVENTS) == dict(enumerate(taken))
    assert sink.names() == {EVENTS, "app.users"}


def test_the_patterns_of_two_tables_may_overlap(sink):
    sink.configure(kafka={"topics_regex": ".*"}, defaults={"mode": "append"})
    sink.set("lake.all", topics_regex=r"app\..*")
    sink.set("lake.clicks", topics_regex=r".*\.clicks")
    sink.feed(Record(topic, None, {"id": id}) for id, topic in enumerate(["app.views", "app.clicks", "web.clicks"]))
    assert {name: ids(sink, name) for name in sink.names()} == {"lake.all": [0, 1], "lake.clicks": [1, 2]}


def test_a_malformed_pattern_is_refused(sink, source):
    sink.set(EVENTS, topics_regex="shop(")
    assert_mentions(sink.feed(source.insert(id=1), status=2), "topics_regex")


def test_the_tables_of_one_topic_take_a_transaction_together(sink, regional):
    sink.configure(transactions={"topics": [transactions.TOPIC]})
    fan_out(sink, *SETTINGS)
    first = transactions.transaction(700, regional.insert(id=1, region="EU"), regional.insert(1, id=2, region="US"))
    *second, outside, end = transactions.transaction(
        701, regional.insert(id=3, region="EU"), regional.insert(1, id=4, region="US")
    )
    # The filtered table has all of its own rows, and must wait with the others all the same.
    sink.feed(first, second, end)
    assert [ids(sink, name) for name in (CURRENT, HISTORY, EVENTS)] == [[1, 2]] * 3
    assert ids(sink, EUROPE) == [1]
    sink.feed(outside)
    assert [ids(sink, name) for name in (CURRENT, HISTORY, EVENTS)] == [[1, 2, 3, 4]] * 3
    assert ids(sink, EUROPE) == [1, 3]

    points = sink.rows("frazil_internal.points", by="point")
    newest = {row["table"]: row["snapshot_id"] for row in points if row["point"] == points[-1]["point"]}
    assert newest == {name: sink.table(name).current_snapshot().snapshot_id for name in SETTINGS}


def test_on_a_broker_a_topic_gives_a_current_table_and_later_its_history(sink, source, live):
    fan_out(sink, CURRENT, EVENTS, topic=live.topic)
    live.send(source.insert(id=1, v="a"), source.insert(id=2, v="b"), source.update(id=1, v="c"))
    sink.frazil.run("--until-idle")

    fan_out(sink, HISTORY, topic=live.topic)
    worker = sink.frazil.start()
    live.send(source.delete(id=2))
    live.wait_for(worker, CURRENT, EVENTS, HISTORY)
    live.send(source.update(id=1, v="d"))
    live.wait_for(worker, CURRENT, EVENTS, HISTORY)
    assert worker.stop() == 0, worker.output()
    assert sink.column("v", CURRENT) == {1: "d"}
    history = [(1, "a", 1, 3), (1, "c", 3, 5), (1, "d", 5, None), (2, "b", 2, 4)]
    assert versions(sink, HISTORY) == history
    assert [op for op, _, _ in events(sink)] == list("ccudu")
    sink.frazil.call("verify", HISTORY, "--against-kafka")
    sink.frazil.call("rebuild", HISTORY)
    assert versions(sink, HISTORY) == history


def test_on_a_broker_a_stopped_table_holds_back_only_the_groups_offsets(sink, source, live):
    fan_out(sink, CURRENT, EVENTS, topic=live.topic)
    live.send(source.insert(id=1, v="a"))
    worker = sink.frazil.start()
    worker.wait_until(lambda: live.group_offsets() == {0: 1}, "the group's offsets")

    live.send(source.update(id=1, v=PLACEHOLDER))
    worker.wait_until(lambda: sink.frazil.tables().get(EVENTS, {}).get("state") == "stopped", "the table to stop")
    for id in 2, 3:
        live.send(source.insert(id=id, v="b"))
        live.wait_for(worker, CURRENT)
    worker.stop()
    assert sink.column("v", CURRENT) == {1: "a", 2: "b", 3: "b"}
    assert live.group_offsets() == sink.offsets(EVENTS) == {0: 1}

    sink.set(EVENTS, accept=["unavailable_value"])
    worker = sink.frazil.start()
    live.wait_for(worker, EVENTS)
    worker.wait_until(lambda: live.group_offsets() == {0: 4}, "the group's offsets")
    assert events(sink) == [("c", 1, "a"), ("u", 1, None), ("c", 2, "b"), ("c", 3, "b")]


def test_on_a_broker_a_tables_pattern_finds_a_new_topic(sink, kafka, live):
    sink.set(EVENTS, topics_regex=rf"{live.group}\.public\.items(_\d)?", mode="append")
    live.send(Record(TOPIC, None, {"id": 1}))
    worker = sink.frazil.start()
    live.wait_for(worker, EVENTS)
    later = kafka.create_topic(f"{live.topic}_2")
    live.send(Record(TOPIC, None, {"id": 2}), topic=later)
    worker.wait_until(lambda: sink.frazil.offsets(EVENTS, later) == {0: 1}, "the new topic's record")
    assert {name: ids(sink, name) for name in sink.names()} == {EVENTS: [1, 2]}


@pytest.mark.full
def test_on_a_broker_a_table_far_behind_catches_up_and_misses_nothing(sink, live):
    def send(numbers, size):
        live.send(Record(TOPIC, None, {"id": id, "v": "x" * size}) for id in numbers)

    first, second = "shop.first", "shop.second"
    sink.set(first, topics=[live.topic], include=["id"])
    # About three times as much as two tables may be apart and still share their fetches.
    send(range(400), size=500_000)
    sink.frazil.run("--until-idle")

    sink.set(second, topics=[live.topic], include=["id"])
    worker = sink.frazil.start()
    for start in 400, 600:
        send(range(start, start + 200), size=1)
        live.wait_for(worker, first, second)
    assert worker.stop() == 0, worker.output()
    assert ids(sink, first) == ids(sink, second) == list(range(800))
