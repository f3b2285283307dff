"""A new snapshot that lacks rows of the table: they were deleted unseen, or the snapshot was filtered."""

import pytest

from bed.jobs.sink import ITEMS, assert_mentions, rebuild
from bed.stream.debezium import Table, in_run


@pytest.fixture(params=[("id",), ()], ids=["keyed", "keyless"])
def table(request):
    return Table({"v": {"type": "string", "optional": True}, "id": {"type": "int32"}}, key=request.param)


def rows(ids):
    return [{"id": int(id), "v": "a"} for id in ids]


def ids(sink):
    return "".join(str(row["id"]) for row in sink.rows())


def wait(sink, table):
    sink.feed(table.read_all(*rows("123")))
    message = sink.wait(
        "missing_rows", table.read_all(*rows("34")), table.insert(id=5, v="a"), table.delete(id=4, v="a")
    )
    assert_mentions(message, "lacks 2 of", f"frazil resnapshot {ITEMS} --delete-missing", "--keep-missing")
    assert ids(sink) == "123"


@pytest.mark.parametrize(("flag", "left"), [("--delete-missing", "35"), ("--keep-missing", "1235")])
def test_the_command_answers_once_and_the_answer_outlasts_a_rebuild(sink, table, flag, left, each_format):
    wait(sink, table)
    assert_mentions(sink.frazil.call("resnapshot", ITEMS, flag).stdout, "2 of its rows")
    assert ids(sink) == left
    assert sink.losses() == ({"missing_rows": 2} if flag == "--keep-missing" else {})
    assert_mentions(sink.frazil.call("resnapshot", ITEMS, flag, status=1).stderr, "no such answer")
    sink.frazil.call("verify", ITEMS, "--from-file", sink.dump)
    rebuild(sink)
    assert ids(sink) == left
    sink.wait("missing_rows", table.read_all(*rows("5")))


def test_a_snapshot_is_one_although_the_one_before_ended_in_another_partition(sink, table, feed):
    sink.set(resnapshot="replace")
    first = table.read_all(*rows("12"), partitions=2)
    table.advance()
    marks = [("first", 2), ("true", 1), ("last", 0)]
    feed(first, [table.read(mark, partition, **row) for (mark, partition), row in zip(marks, rows("234"), strict=True)])
    assert ids(sink) == "234"


def test_a_lagging_partitions_end_of_an_old_snapshot_does_not_end_the_new_one(sink):
    table = Table()
    sink.set(resnapshot="replace")
    *early, late = table.read_all(*rows("12"), partitions=2)
    sink.feed(early, table.insert(id=3, v="a"))
    first, *rest = table.read_all(*rows("123"))
    sink.feed(first)
    sink.feed(late)
    assert ids(sink) == "123"
    sink.feed(rest)
    assert ids(sink) == "123"


@pytest.mark.parametrize("table", [()], indirect=True)
def test_without_a_key_a_row_that_is_inserted_after_a_snapshot_is_not_its_twin_there(sink, table):
    sink.feed(table.read_all(*rows("1")))
    sink.feed(table.read_all(*rows("12")), table.insert(id=2, v="a"))
    assert ids(sink) == "122"


def test_a_rebuild_that_accepts_missing_rows_ends_the_wait(sink, table):
    wait(sink, table)
    rebuild(sink, "--accept-loss")
    sink.feed(table.insert(id=6, v="a"))
    assert ids(sink) == "12356"


def test_a_snapshot_whose_start_the_changelog_has_lost_needs_another(sink, table, items):
    sink.set(resnapshot="replace")
    sink.feed(table.read_all(*rows("123")))
    first, *rest = table.read_all(*rows("234"))
    sink.feed(first)
    items.changelog().drop()
    assert_mentions(sink.wait("missing_changes", rest), "the changelog no longer has the snapshot", "new snapshot")
    sink.feed(table.read_all(*rows("234")))
    assert ids(sink) == "234"


@pytest.mark.parametrize(("answer", "left"), [("replace", "35"), ("merge", "1235")])
def test_the_setting_is_a_standing_answer(sink, table, answer, left):
    wait(sink, table)
    sink.set(resnapshot=answer)
    sink.feed()
    assert ids(sink) == left


def test_the_command_needs_exactly_one_answer(sink):
    sink.frazil.call("resnapshot", ITEMS, status=2)
    sink.frazil.call("resnapshot", ITEMS, "--delete-missing", "--keep-missing", status=2)


def test_a_snapshot_that_lacks_no_row_needs_no_answer(sink, table):
    sink.feed(table.read_all(*rows("12")), table.insert(id=3, v="a"), table.delete(id=1, v="a"))
    for record in table.read_all(*rows("234")):
        sink.feed(record)
    assert ids(sink) == "234"


def test_the_wait_lifts_when_a_partition_brings_the_rest_of_the_snapshot(sink, table):
    sink.feed(table.read_all(*rows("123"), partitions=2))
    first, second, last = table.read_all(*rows("123"), partitions=2)
    sink.wait("missing_rows", first, last)
    sink.feed(second)
    assert ids(sink) == "123"


def test_the_wait_lifts_when_the_missing_rows_are_deleted(sink):
    table = Table()
    wait(sink, table)
    sink.feed(table.delete(id=1), table.update(id=2, v="b"))
    assert ids(sink) == "235"


def test_a_first_snapshot_that_broke_off_is_replaced_unasked(sink, table):
    sink.feed(table.read_all(*rows("123"))[:2])
    sink.feed(table.read_all(*rows("23")))
    assert ids(sink) == "23"


def test_the_changelog_keeps_a_snapshot_until_it_has_ended(sink, table):
    sink.configure(changelog={"retention": "0s"})
    sink.set(resnapshot="replace")
    sink.feed(table.read_all(*rows("1234")))
    for record in table.read_all(*rows("234")):
        sink.feed(record)
        sink.frazil.call("maintain")
    assert ids(sink) == "234"


def test_a_missing_row_is_deleted_softly(sink):
    table = Table()
    sink.set(soft_deletes=True, resnapshot="replace")
    sink.feed(table.read_all(*rows("123")), table.delete(id=3))
    sink.feed(table.read_all(*rows("2")))
    assert sink.column("_deleted") == {1: True, 2: False, 3: True}


@pytest.mark.parametrize("standing", [{}, {"resnapshot": "replace"}], ids=["by default", "with a standing answer"])
def test_a_repeated_snapshot_that_breaks_off_changes_nothing(sink, table, standing):
    sink.set(**standing)
    sink.feed(table.read_all(*rows("1234")))
    sink.feed(table.read_all(*rows("1234"))[:2], table.insert(id=5, v="a"))
    assert ids(sink) == "12345"


def test_flattened_snapshots_are_told_apart_by_their_markers(sink, table):
    def snapshot(ids, ms):
        marks = zip(rows(ids), ["first", *["true"] * (len(ids) - 2), "last"], strict=True)
        return [table.flattened(row, {"__op": "r", "__source_ts_ms": ms, "__source_snapshot": m}) for row, m in marks]

    sink.set(resnapshot="replace", mode="upsert")
    sink.feed(snapshot("123", 1000))
    sink.feed(snapshot("23", 5000), table.flattened({"id": 4}, {"__op": "c", "__source_ts_ms": 6000}))
    assert ids(sink) == "234"


def test_without_a_key_or_markers_a_second_snapshot_waits_for_one_that_has_them(sink):
    def read(**added):
        return table.flattened({"id": 1}, {"__op": "r"} | added)

    table = Table({"id": {"type": "int32"}}, key=())
    sink.set(resnapshot="replace", mode="upsert")
    first, second = in_run("one", read(__source_ts_ms=1000)), in_run("two", read(__source_ts_ms=2000))
    assert_mentions(sink.wait("missing_changes", first, second), "source.snapshot in the transform's add.fields")
    sink.feed(in_run("three", read(__source_ts_ms=3000, __source_snapshot="last")))
    assert ids(sink) == "1"


def test_without_a_key_a_change_may_be_in_a_blocking_snapshot_until_its_first_row_is_sent(sink):
    table = Table({"id": {"type": "int32"}}, key=())
    sink.feed(in_run("one", table.read_all(*rows("12"))))
    sink.wait("missing_changes", in_run("one", table.read_all(*rows("123")), table.insert(id=3)))
