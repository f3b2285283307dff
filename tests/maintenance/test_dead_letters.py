"""`dead-letters list` and `replay`. Kafka shows that a topic is whole, and a dump never does."""

import itertools
import json
import os

import pytest

from bed.frazil import FORMATS, Frazil
from bed.jobs.sink import DEAD_LETTERS, ITEMS, Sink, assert_mentions, rebuild
from bed.stream.debezium import PLACEHOLDER, Table, snapshot
from bed.stream.dump import flatten, wire
from bed.stream.encoding import Converter
from bed.stream.schemas import STRING
from bed.tables.stored import Stored
from erasure.kills import kill_after_commits, start
from maintenance.letters import JUNK, letters, replay, trim
from transactions.shop import LINES, Shop, whole


@pytest.mark.parametrize("mode", ["upsert", pytest.param("append", marks=pytest.mark.full)])
def test_after_a_registry_lacked_a_schema_the_table_equals_the_source(sink, source, kafka, lacking, mode):
    source.topic, table = kafka.create_topic(f"letters.public.{mode}"), f"letters_public.{mode}"
    frazil = sink.configure(kafka={"brokers": kafka.brokers, "topics": [source.topic]}, defaults={"mode": mode})

    def run(*records, denied=()):
        converted = [sink.convert(record) for record in flatten(records)]
        kafka.send(source.topic, [(wire(record.key), wire(record.value)) for record in converted])
        lacking.update(denied)
        frazil.run("--until-idle")
        lacking.clear()

    def values():
        return sorted(row["v"] for row in sink.rows(table))

    run(source.insert(id=1, v="a"), source.insert(id=2, v="b"))
    run(source.update(id=1, v="c"), source.update(id=2, v="d"), source.insert(id=3, v="e"), denied=[2])
    run(source.update(id=2, v="f"))
    assert letters(sink) == [2, 3, 4]
    right = list("cef" if mode == "upsert" else "abcdef")
    for count in (3, 0):
        assert f"replayed {count} " in frazil.call("dead-letters", "replay").stdout
        assert (values(), letters(sink)) == (right, [])

    # The first replay must not have cost the table the proof that its topic is whole.
    run(source.insert(id=4, v="g"), denied=[2])
    frazil.call("dead-letters", "replay", table)
    assert values() == [*right, "g"]
    assert "that Kafka still has" not in frazil.call("verify", table, "--against-kafka").stdout


def test_letters_land_in_a_topic_without_its_start_and_never_over_newer_changes(sink, source, set_aside):
    sink.feed(snapshot(source, dict.fromkeys(range(1, 6), "old")))
    set_aside([source.update(id=id, v="letter") for id in (1, 2, 3)], source.delete(id=4)[0])
    sink.feed(source.update(id=2, v="newer"), source.delete(id=3))
    for count in (4, 0):
        assert f"replayed {count} " in replay(sink, lost=5)
        assert sink.column("v") == {1: "letter", 2: "newer", 5: "old"}
    sink.feed(source.update(id=1, v=PLACEHOLDER), source.insert(id=6, v="later"))
    assert sink.column("v") == {1: "letter", 2: "newer", 5: "old", 6: "later"}


@pytest.mark.parametrize("way", ["in place", "rebuild"])
@pytest.mark.parametrize(
    "remedy", ["roll forward", *(pytest.param(own, marks=pytest.mark.full) for own in ("rebuild", "give up"))]
)
def test_a_rollback_to_before_letters_came_back_stops_the_table(sink, source, set_aside, way, remedy):
    table = Stored(sink.frazil, ITEMS)
    sink.feed(source.read("last", id=1, v="old"))
    before = None
    for id in (2, 3):
        set_aside(source.insert(id=id, v="letter"))
        before = before or table.current()["snapshot-id"]
        replay(sink) if way == "in place" else rebuild(sink)
    assert not letters(sink)
    after = table.current()["snapshot-id"]
    table.roll_back(before)
    assert_mentions(sink.feed(source.insert(id=4, v="new"), status=1), "rolled back to before a replay")
    for command in (("verify", ITEMS), ("check", "--from-file", sink.dump)):
        assert_mentions(sink.frazil.call(*command, status=1).stdout, "rolled back to before a replay")

    if remedy == "roll forward":
        table.roll_back(after)
    elif remedy == "rebuild":
        rebuild(sink)
    else:
        with table.editing() as metadata:
            del metadata["properties"]["frazil.letters-epoch"]
    sink.feed()
    assert list(sink.column("v")) == ([1, 3, 4] if remedy == "give up" else [1, 2, 3, 4])


@pytest.mark.full
def test_a_branch_that_lacks_the_replay_of_another_stops(sink, source, set_aside):
    sink.feed(source.insert(id=1, v="old"))
    set_aside(source.insert(id=2, v="letter"))
    sink.set(branch="audit")
    sink.feed(source.insert(id=3, v="new"))
    replay(sink)
    sink.set(branch="main")
    assert_mentions(sink.feed(status=1), "on another branch")


@pytest.mark.full
def test_a_rebuild_does_not_undo_a_replay_that_ran_meanwhile(sink, source, set_aside, lacking):
    sink.feed(source.read("last", id=1, v="old"))
    before = sink.dump.read_bytes()
    set_aside(source.insert(id=2, v="letter"))
    pipe = sink.dump.with_name("pipe")
    os.mkfifo(pipe)
    with start(sink.frazil, "rebuild", ITEMS, "--from-file", pipe) as process:
        # The rebuild opens its input after it has loaded the table.
        with pipe.open("wb") as records:
            replay(sink)
            records.write(before)
        assert process.popen.wait(60) == 1, process.output()
        assert_mentions(process.output(), "a replay has finished meanwhile")
    assert sink.column("v") == {1: "old", 2: "letter"}


def test_a_late_event_still_loses_after_a_replay(sink, source, set_aside):
    late = source.update(id=1, v="late", partition=1)
    sink.feed(source.update(id=1, v="newer"))
    set_aside(source.insert(id=2, v="letter"))
    replay(sink)
    sink.feed(late)
    assert sink.column("v") == {1: "newer", 2: "letter"}


@pytest.mark.full
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_delete_is_still_noticed_after_a_replay(sink, source, set_aside, lost):
    sink.feed(source.insert(id=1, v="old"))
    set_aside(source.insert(id=2, v="letter"))
    replay(sink, lost=lost)
    source.delete(id=1)
    sink.wait("missing_changes", source.insert(id=1, v="again"))


@pytest.mark.parametrize("partition", [0, pytest.param(1, marks=pytest.mark.full)])
def test_an_older_change_that_comes_later_loses_to_a_replayed_one(sink, source, set_aside, partition):
    sink.feed(source.insert(id=1, v="old"))
    older = [source.update(id=1, v="older", partition=partition), source.insert(id=2, v="older", partition=partition)]
    set_aside(source.update(id=1, v="letter"), source.delete(id=2)[0])
    replay(sink)
    sink.feed(older)
    assert sink.column("v") == {1: "letter"}


@pytest.mark.full
def test_a_change_that_has_lost_does_not_take_a_replayed_ones_place_in_the_keys_table(sink, source, set_aside):
    sink.feed(source.insert(id=1, v="old"))
    first, second = source.update(id=1, v="first"), source.update(id=1, v="second")
    set_aside(source.update(id=1, v="letter"))
    replay(sink)
    sink.feed(first)
    trim(sink)
    sink.feed(second)
    assert sink.column("v") == {1: "letter"}


@pytest.mark.full
@pytest.mark.parametrize("deletes", FORMATS)
def test_what_the_sink_commits_during_a_replay_stays(sink, source, set_aside, deletes):
    sink.set(deletes=deletes)
    sink.feed(snapshot(source, dict.fromkeys(range(1, 4), "old")), source.update(id=3, v="old"))
    set_aside(source.update(id=1, v="letter"), source.update(id=2, v="letter"))
    pipe = sink.dump.with_name("pipe")
    os.mkfifo(pipe)
    with start(sink.frazil, "dead-letters", "replay", "--from-file", pipe) as process:
        # The replay opens its input after it has read the table's offsets.
        with pipe.open("wb") as records:
            sink.feed(source.update(id=2, v="newer"), source.delete(id=3), source.insert(id=4, v="newer"))
            offsets = sink.offsets()
            records.write(sink.dump.read_bytes())
        assert process.popen.wait(60) == 0, process.output()
    assert (sink.column("v"), sink.offsets(), letters(sink)) == ({1: "letter", 2: "newer", 4: "newer"}, offsets, [])


@pytest.mark.full
def test_a_replay_of_all_rows_does_not_take_the_table_back(sink, source, kafka, registry, lacking):
    source.topic, table = kafka.create_topic("letters.public.busy"), "letters_public.busy"
    frazil = sink.configure(kafka={"brokers": kafka.brokers, "topics": [source.topic]}, defaults={"mode": "append"})

    def run(record):
        kafka.send(source.topic, [(record.key, record.value)])
        frazil.run("--until-idle")

    old, letter, newer = (sink.convert(source.insert(id=id, v="new")) for id in range(3))
    run(old)
    lacking.add(2)
    run(letter)
    lacking.clear()
    answer = registry.answer

    def run_the_sink_first(*request):
        registry.answer = answer
        run(newer)
        return answer(*request)

    registry.answer = run_the_sink_first
    output = frazil.call("dead-letters", "replay", status=None).stdout
    assert list(sink.column("v", table)) == [0, 2]
    assert_mentions(output, "pause the table")
    frazil.call("dead-letters", "replay")
    assert list(sink.column("v", table)) == [0, 1, 2]


@pytest.mark.full
@pytest.mark.parametrize("is_trimmed", [False, True])
def test_an_expired_letter_lands_unless_its_row_has_changed_since(sink, source, set_aside, is_trimmed):
    sink.feed(snapshot(source, dict.fromkeys(range(1, 5), "old")))
    set_aside([source.update(id=id, v='a "letter"\n\\ é') for id in (1, 2, 3)], source.delete(id=4)[0])
    sink.feed(source.update(id=2, v="newer"), source.delete(id=3), source.insert(id=5, v="newer"))
    if is_trimmed:
        trim(sink)
    replay(sink, lost=11, status=int(is_trimmed))
    assert sink.column("v") == {1: 'a "letter"\n\\ é', 2: "newer", 5: "newer"}
    # The keys table does not say what became of the TOAST values of a row that has changed.
    assert letters(sink) == ([5, 6] if is_trimmed else [])


@pytest.mark.full
def test_an_expired_letter_stays_if_a_key_change_has_taken_the_value_from_before_it(sink, source, lacking):
    sink.feed(source.insert(id=1, v="old"))
    lacking.update({1, 2})
    sink.feed(source.update(id=1, v="letter"))
    lacking.clear()
    sink.feed(source.change_key({"id": 1}, id=2, v=PLACEHOLDER))
    assert_mentions(replay(sink, lost=2, status=1), "TOAST")
    assert letters(sink) == [1]


@pytest.mark.full
@pytest.mark.parametrize("gone", ["its bytes", "its keys table"])
def test_an_expired_letter_stays_without(sink, source, set_aside, gone):
    if gone == "its bytes":
        source = Table({"v": STRING, "phone": STRING})
        sink.set(mask={"phone": "null"})
    sink.feed(source.insert(id=1, v="old"))
    set_aside(source.update(id=1, v="letter"))
    sink.feed(source.update(id=1, v="newer"), source.insert(id=2, v="newer"))
    if gone == "its keys table":
        Stored(sink.frazil, trim(sink)).drop()
    assert_mentions(replay(sink, lost=3, status=1), gone)
    assert (sink.column("v"), letters(sink)) == ({1: "newer", 2: "newer"}, [1])


@pytest.mark.full
def test_a_groups_table_takes_its_letters_and_joins_again(sink, lacking):
    shop = Shop(sink)
    sink.configure(transactions={"timeout": "200ms", "on_timeout": "proceed"})
    sink.feed(shop.order(1))
    letter = shop.commit(shop.table(shop.lines).update(id=10, v="letter"))
    lacking.add(4)
    sink.feed(letter)
    lacking.clear()
    sink.feed(shop.order(2))
    assert len(letters(sink)) == 1
    replay(sink)
    assert (sink.column("v", LINES)[10], letters(sink)) == ("letter", [])
    sink.feed(shop.order(3))
    assert shop.newest_point()[LINES]["snapshot_id"] == sink.table(LINES).current_snapshot().snapshot_id
    assert shop.ids() == whole(1, 2, 3)


@pytest.mark.parametrize("lost", [1, pytest.param(3, marks=pytest.mark.full)], ids=["in Kafka", "expired"])
def test_a_newer_truncate_wins(sink, source, set_aside, lost):
    sink.feed(source.insert(id=1, v="old"))
    set_aside(source.insert(id=2, v="letter"))
    sink.feed(source.truncate(), source.insert(id=3, v="newer"))
    replay(sink, lost=lost)
    assert (sink.column("v"), letters(sink)) == ({3: "newer"}, [])


def test_letters_are_listed_by_cause_and_those_that_still_fail_stay(sink, source, set_aside):
    sink.feed(source.insert(id=1, v="old"))
    set_aside(source.update(id=1, v="letter"), source.insert(id=2, v="letter"))
    sink.log.append(JUNK)
    sink.feed()
    groups = json.loads(sink.frazil.call("dead-letters", "list", ITEMS, "--json").stdout)["dead_letters"]
    assert [(group["count"], group["offsets"]) for group in groups] == [(2, {"0": [1, 2]}), (1, {"0": [3, 3]})]
    assert_mentions(sink.frazil.call("dead-letters", "list").stdout, JUNK.topic, "schema")

    sink.configure(errors={"tolerance": "none"})
    assert_mentions(replay(sink, status=1), "replayed 2", "JSON")
    assert (sink.column("v"), letters(sink)) == ({1: "letter", 2: "letter"}, [3])
    before = sink.locations()
    replay(sink, status=1)
    assert sink.locations() == before


def test_a_replay_changes_nothing_if_an_applied_record_is_bad_now(sink, source, set_aside, lacking):
    sink.feed(source.insert(id=1, v="old"))
    set_aside(source.insert(id=2, v="letter"))
    lacking.add(2)
    assert_mentions(replay(sink, status=1), "offset 0 is no dead letter")
    assert (sink.column("v"), letters(sink)) == ({1: "old"}, [1])


def test_a_letter_stays_where_kafka_no_longer_decides_its_row(sink, source, set_aside):
    sink.feed(snapshot(source, dict.fromkeys(range(1, 4), "old")))
    set_aside([source.update(id=id, v=PLACEHOLDER) for id in (1, 2)], source.update(id=3, v="letter"))
    assert_mentions(replay(sink, lost=4, status=1), "replayed 1", "TOAST")
    assert (sink.column("v"), letters(sink)) == ({1: "old", 2: "old", 3: "letter"}, [3, 4])


def test_no_placeholder_takes_a_value_from_before_a_letter_that_was_a_runs_first_record(sink, source, set_aside):
    sink.feed(source.insert(id=1, v="old"))
    set_aside(source.update(id=1, v="letter"))
    sink.wait("unavailable_value", source.update(id=1, v=PLACEHOLDER))
    replay(sink)
    sink.feed()
    assert (sink.column("v"), letters(sink)) == ({1: "letter"}, [])


def test_a_table_without_a_key_needs_its_whole_history(sink):
    sink.configure(errors={"tolerance": "all"})
    sink.feed(Table(key=()).insert(v="old"), JUNK)
    assert_mentions(replay(sink, lost=1, status=1), "whole history", "no key")
    assert letters(sink) == [1]


def test_masks_and_erasures_hold_for_what_is_replayed(sink, set_aside):
    source = Table({"v": STRING, "phone": STRING})
    sink.set(mask={"phone": "null"})
    sink.feed(source.insert(id=1, v="old", phone="1"), source.insert(id=2, v="old", phone="2"))
    set_aside(source.update(id=1, v="letter", phone="1"), source.update(id=2, v="letter", phone="2"))
    sink.frazil.call("erase", ITEMS, "--where", "id = 2")
    assert sink.arrow(DEAD_LETTERS)["value"].null_count == 2
    replay(sink)
    assert sink.rows() == [{"id": 1, "v": "letter", "phone": None}]


def test_rebuild_counts_what_is_still_a_dead_letter_and_removes_the_rest(sink, source, set_aside):
    sink.feed(source.insert(id=0, v="old"), snapshot(source, {0: "old", 1: "old"}))
    set_aside(source.update(id=1, v="letter"))
    sink.log.append(JUNK)
    sink.feed()
    assert_mentions(rebuild(sink, lost=1, status=1), "still dead letters", "--accept-loss")
    assert_mentions(sink.frazil.call("rebuild", ITEMS, "--from-file", sink.dump).stdout, "1 records that are still")
    assert (sink.column("v"), letters(sink)) == ({0: "old", 1: "letter"}, [4])


def test_letters_in_a_topic_are_refused(sink):
    sink.configure(errors={"tolerance": "all", "topic": "letters"})
    assert_mentions(sink.frazil.call("dead-letters", "replay", status=2).stderr, "topic letters", "rebuild")


@pytest.mark.full
def test_a_replay_may_be_killed_before_any_commit(sink, registry, set_aside, tmp_path):
    for commits in itertools.count():
        with Frazil(tmp_path / f"after-{commits}") as frazil:
            own, source = Sink(frazil.configure(**sink.frazil.settings)), Table()
            own.convert = Converter(registry)
            own.feed(source.insert(id=1, v="old"))
            set_aside(source.update(id=1, v="letter"), source.insert(id=2, v="letter"), to=own)
            was_killed = kill_after_commits(frazil, commits, "dead-letters", "replay", "--from-file", own.dump)
            own.feed(source.update(id=2, v="newer"))
            replay(own)
            assert (own.column("v"), letters(own)) == ({1: "letter", 2: "newer"}, [])
        if not was_killed:
            break
    assert commits >= 2


@pytest.mark.full
def test_a_replay_beside_a_running_sink(sink, source, kafka, lacking):
    source.topic, table = kafka.create_topic("letters.public.live"), "letters_public.live"
    frazil = sink.configure(kafka={"brokers": kafka.brokers, "topics": [source.topic]}, commit={"interval": "200ms"})

    def send(*records):
        kafka.send(source.topic, [(record.key, record.value) for record in map(sink.convert, records)])

    send(source.insert(id=1, v="old"))
    frazil.run("--until-idle")
    send(source.update(id=1, v="letter"), source.insert(id=2, v="letter"))
    lacking.add(2)
    frazil.run("--until-idle")
    lacking.clear()
    worker = frazil.start()
    send(source.update(id=2, v="newer"))
    worker.wait_until(lambda: frazil.offsets(table, source.topic) == {0: 4}, "the newer change")
    frazil.call("dead-letters", "replay")
    send(source.insert(id=3, v="later"))
    worker.wait_until(lambda: frazil.offsets(table, source.topic) == {0: 5}, "the change after the replay")
    assert worker.stop() == 0, worker.output()
    assert (sink.column("v", table), letters(sink)) == ({1: "letter", 2: "newer", 3: "later"}, [])
