"""What a group takes and what it waits for, on dumps that spell out each record."""

import json
from dataclasses import replace

import pytest

from bed import readers
from bed.frazil import FORMATS
from bed.jobs.sink import assert_mentions
from bed.sources import corpus
from bed.stream.debezium import PLACEHOLDER, Table
from bed.stream.dump import Record
from bed.stream.transactions import TOPIC
from bed.tables.stored import Stored
from transactions.shop import LINES, ORDERS, POINTS, Shop, whole


@pytest.fixture
def shop(sink):
    return Shop(sink)


@pytest.mark.parametrize("how", [*FORMATS, "append"])
def test_a_transaction_appears_once_all_its_events_have(sink, shop, how):
    sink.configure(defaults={"mode": "append"} if how == "append" else {"deletes": how})
    first, (*second, last_line, end), third = shop.order(1), shop.order(2), shop.order(3)
    sink.feed(first, second, end)
    assert shop.ids() == whole(1)
    status = shop.status()
    assert (status["point"], status["source_position"], status["tables"]) == (1, "700:99", [LINES, ORDERS])
    assert {name: status["waiting_for"][name] for name in ("transaction", "table", "expected", "missing")} == {
        "transaction": "701:99",
        "table": LINES,
        "expected": 2,
        "missing": 1,
    }
    sink.feed(last_line, third[:-1])
    assert shop.ids() == whole(1, 2)
    assert_mentions(shop.status()["waiting_for"]["message"], "no END")
    sink.feed(third[-1], shop.commit(shop.table(shop.lines).update(id=10, v="paid")))
    assert sorted(row["v"] for row in sink.rows(LINES)) == ["new"] * (6 if how == "append" else 5) + ["paid"]
    assert (shop.ids()[0], shop.status()["waiting_for"]) == ([1, 2, 3], None)
    assert readers.delete_formats(sink.locations()[LINES]) == {how} - {"rewrite", "append"}


def test_without_the_setting_nothing_waits_and_no_point_is_recorded(sink, shop):
    sink.configure(transactions={"topics": []})
    sink.feed(shop.order(1)[:-2])
    assert shop.ids() == ([1], [10])
    assert POINTS not in sink.locations()


@pytest.mark.usefixtures("each_encoding")
def test_a_point_names_each_tables_snapshot_and_cut(sink, shop):
    sink.feed(shop.order(1))
    sink.feed(shop.commit(shop.table(shop.orders).insert(id=2)))
    point, tables = shop.newest_point(), sink.frazil.tables()
    for name in ORDERS, LINES:
        table = sink.table(name)
        assert (point[name]["point"], point[name]["group"], point[name]["complete"]) == (2, TOPIC, True)
        assert point[name]["snapshot_id"] == table.current_snapshot().snapshot_id
        assert point[name]["snapshot_id"] == table.refs()["frazil-point-2"].snapshot_id
        assert json.loads(point[name]["cut"]) == tables[name]["offsets"]


def test_flattened_records_and_records_without_schemas(sink):
    shop = Shop(sink, schemas=False)

    def flattened(record):
        if record.topic == TOPIC:
            return record
        block = {f"__transaction_{name}": value for name, value in record.value["transaction"].items()}
        return replace(record, value=record.value["after"] | {"__op": "c", "__deleted": "false"} | block)

    sink.convert = flattened
    sink.feed(shop.order(1), shop.order(2)[:-1])
    assert shop.ids() == whole(1)
    assert list(sink.types(ORDERS)) == ["id", "v"]


def test_a_replay_is_not_counted_twice_and_holds_nothing_up(sink, shop):
    first, (begin, order, line, other_line, end) = shop.order(1), shop.order(2)
    sink.feed(first, begin, order, line, first, begin, order, line, end)
    assert shop.ids() == whole(1)
    sink.feed(other_line)
    sink.feed(first, shop.order(3))
    assert shop.ids() == whole(1, 2, 3)


def test_key_changes_snapshots_and_truncates_without_a_block(sink, shop):
    sink.feed(shop.orders.read_all({"id": 1}, {"id": 2}), shop.table(shop.lines).read_all({"id": 10}))
    assert shop.ids() == ([1, 2], [10])
    moved = shop.commit(shop.table(shop.orders).change_key({"id": 1}, (0, 1), id=3))
    truncate, later = shop.table(shop.lines).truncate(), shop.order(4)
    sink.feed(moved[:-2], moved[-1], truncate)
    assert shop.ids() == ([1, 2], [10])
    sink.feed(moved[-2], later[:-1])
    assert shop.ids() == ([2, 3], [])
    sink.feed(later[-1])
    assert shop.ids() == ([2, 3, 4], [40, 41])


def test_a_snapshot_appears_only_once_it_has_ended(sink, shop):
    *rows, last = shop.orders.read_all({"id": 1}, {"id": 2}, {"id": 3})
    assert_mentions(sink.feed(rows), "snapshot", "has not ended")
    assert shop.ids() == ([], [])
    sink.feed(last)
    assert shop.ids() == ([1, 2, 3], [])


def test_a_transaction_does_not_overtake_a_snapshot(sink, shop):
    *rows, last = shop.orders.read_all({"id": 1}, {"id": 2}, {"id": 3})
    assert_mentions(sink.feed(rows, shop.commit(shop.table(shop.lines).insert(id=10))), "snapshot", "has not ended")
    assert shop.ids() == ([], [])
    sink.feed(last)
    assert shop.ids() == ([1, 2, 3], [10])


def test_the_only_row_of_a_snapshots_first_table_is_marked_as_the_first(sink, shop):
    sink.feed(shop.orders.read("first", id=1))
    assert shop.ids() == ([], [])
    sink.feed(shop.table(shop.lines).read("last", id=10))
    assert shop.ids() == ([1], [10])


def test_a_table_that_is_not_read_holds_nothing_up_and_can_join_later(sink, shop):
    sink.configure(kafka={"topics": [shop.orders.topic]})
    sink.feed(shop.order(1), shop.order(2))
    assert (shop.ids(), shop.status()["tables"]) == (([1, 2], []), [ORDERS])
    sink.configure(kafka={"topics": [shop.orders.topic, shop.lines.topic]})
    sink.feed(shop.order(3))
    assert (shop.ids(), shop.status()["tables"]) == (whole(1, 2, 3), [LINES, ORDERS])
    sink.feed(shop.order(4)[:-1])
    assert shop.ids() == whole(1, 2, 3)


@pytest.mark.parametrize("cause", ["the setting is new", "a rollback", "a rebuild", "the points are dropped"])
def test_a_table_that_is_at_no_point_joins_again(sink, shop, cause):
    sink.configure(transactions={"topics": [] if cause == "the setting is new" else [TOPIC]})
    for id in 1, 2, 3:
        sink.feed(shop.order(id))
    if cause == "a rollback":
        Stored(sink.frazil, LINES).roll_back(Stored(sink.frazil, LINES).ids()[0])
    elif cause == "a rebuild":
        sink.frazil.call("rebuild", LINES, "--from-file", sink.dump, "--accept-loss")
    elif cause == "the points are dropped":
        Stored(sink.frazil, POINTS).drop()
    sink.configure(transactions={"topics": [TOPIC]})
    sink.feed(shop.order(4))
    assert shop.newest_point()[LINES]["snapshot_id"] == sink.table(LINES).current_snapshot().snapshot_id
    sink.feed(shop.order(5)[:-1])
    assert shop.ids() == whole(1, 2, 3, 4)


def test_events_that_never_come_are_reported_and_only_proceed_goes_on(sink, shop):
    sink.configure(transactions={"timeout": "200ms"})
    first, (*second, _, end) = shop.order(1), shop.order(2)
    assert_mentions(sink.feed(first, second, end, shop.order(3), status=1), "701:99", LINES, "lacks 1 of its 2")
    assert (shop.ids(), shop.status()["waiting_for"]["overdue"]) == (whole(1), True)
    sink.configure(transactions={"on_timeout": "proceed"})
    assert_mentions(sink.feed(), "is incomplete: transaction 701:99 lacks 1")
    assert shop.ids() == ([1, 2, 3], [10, 11, 20, 30, 31])
    assert (shop.status()["complete"], shop.newest_point()[LINES]["complete"]) == (False, False)
    assert f"frazil-point-{shop.status()['point']}" not in sink.table(LINES).refs()
    sink.feed(shop.order(4))
    assert shop.status()["complete"]


def test_a_lost_end_holds_back_the_transactions_after_it(sink, shop):
    sink.configure(transactions={"timeout": "200ms"})
    first, lost = shop.order(1), shop.commit([shop.table(shop.lines).insert(n, id=20 + n) for n in range(2)])
    assert_mentions(sink.feed(first, lost[:-1], shop.commit(shop.table(shop.orders).insert(id=5)), status=1), "no END")
    assert shop.ids() == whole(1)
    sink.configure(transactions={"on_timeout": "proceed"})
    assert_mentions(sink.feed(), "is incomplete", "no END")
    assert (shop.ids(), shop.status()["complete"]) == (([1, 5], [10, 11, 20, 21]), False)


def test_going_on_without_the_end_of_a_snapshot_is_incomplete(sink, shop):
    sink.configure(transactions={"timeout": "200ms", "on_timeout": "proceed"})
    assert_mentions(sink.feed(shop.orders.read_all({"id": 1}, {"id": 2}, {"id": 3})[:-1]), "is incomplete", "snapshot")
    assert (shop.ids(), shop.status()["complete"]) == (([1, 2], []), False)


def test_what_a_table_applied_by_itself_is_not_called_complete(sink, shop):
    sink.configure(transactions={"topics": []})
    sink.feed(shop.order(1))
    sink.configure(transactions={"topics": [TOPIC]})
    *second, line, end = shop.order(2)
    assert_mentions(sink.feed(second, end), "is incomplete", "caught up by itself")
    assert not shop.status()["complete"]
    sink.feed(line, shop.order(3))
    assert (shop.ids(), shop.status()["complete"]) == (whole(1, 2, 3), True)


def test_a_rebuild_within_a_transaction_is_named_as_the_cause_of_a_wait(sink, shop):
    sink.configure(transactions={"timeout": "200ms"})
    sink.feed(shop.order(1))
    second, (*third, end) = shop.order(2), shop.commit(shop.table(shop.lines).insert(id=77))
    sink.frazil.call("rebuild", LINES, "--from-file", sink.write(second, third), "--accept-loss")
    assert_mentions(sink.feed(status=1), "no END", "joining table")
    sink.feed(end)
    assert shop.ids() == ([1, 2], [10, 11, 20, 21, 77])


def test_a_wait_ends_with_a_change_that_is_many_points_later(sink):
    shop = Shop(sink, schemas=False)
    sink.configure(memory={"limit": "128MiB"})
    first, undecided = shop.order(1), shop.commit(shop.table(shop.lines).update(id=99, v=PLACEHOLDER))
    orders = shop.table(shop.orders)
    between = [shop.commit([orders.insert(id=1000 * n + id, v="x" * 4000) for id in range(500)]) for n in range(1, 17)]
    sink.feed(first, undecided, between, shop.commit(shop.table(shop.lines).delete(id=99)))
    assert [len(ids) for ids in shop.ids()] == [8001, 2]


def test_a_transaction_may_alternate_between_the_source_tables_of_a_topic(sink):
    shop = Shop(sink, schemas=False)
    sink.configure(memory={"limit": "128MiB"})
    parts = [Table(name=name, schemas=False, topic=shop.lines.topic) for name in ("lines_1", "lines_2")]
    changes = []
    for id in range(40_000):
        changes.append(parts[id % 2].insert(id=id))
        parts[1 - id % 2].position = parts[id % 2].position
    *most, last, end = shop.commit(changes)
    assert_mentions(sink.feed(most, end), "lacks 1 of its 20000", "lines_2")
    sink.feed(last)
    assert len(sink.arrow(LINES)) == 40_000


def test_a_table_of_two_connectors_is_refused(sink, shop):
    other = Table(name="orders", topic="erp.public.orders")
    sink.set(ORDERS, mode="append", topics=[shop.orders.topic, other.topic])
    assert_mentions(sink.feed(shop.order(1), other.insert(id=5), status=2), other.topic, "one group only")


def test_a_dead_letter_is_a_missing_event(sink, shop):
    sink.configure(transactions={"timeout": "200ms"}, errors={"tolerance": "all"})
    first, (*second, line, end) = shop.order(1), shop.order(2)
    assert_mentions(sink.feed(first, second, replace(line, value=b"junk"), end, status=1), "lacks 1 of its 2")
    assert shop.ids() == whole(1)


def test_a_source_without_metadata_is_named(sink, shop):
    sink.configure(transactions={"timeout": "200ms"})
    assert_mentions(sink.feed(shop.orders.insert(id=1), status=1), "provide.transaction.metadata")
    assert shop.ids() == ([], [])
    assert_mentions(sink.frazil.call("check", "--from-file", sink.dump, status=1).stdout, "no transaction metadata")


def test_check_tells_of_the_catalog_and_of_several_partitions(sink, shop):
    sink.write(shop.order(1))
    assert_mentions(sink.frazil.call("check", "--from-file", sink.dump).stdout, "2 tables", "catalog is atomic")
    sink.write(replace(shop.order(2)[0], partition=1))
    assert_mentions(sink.frazil.call("check", "--from-file", sink.dump, status=1).stdout, "several partitions")
    assert_mentions(sink.feed(status=2), "several partitions")
    assert shop.ids() == ([], [])


def test_a_bad_record_in_the_transaction_topic_stops_the_group(sink, shop):
    sink.configure(errors={"tolerance": "all"})
    assert_mentions(sink.feed(shop.order(1), Record(TOPIC, None, {"id": 1}), status=1), TOPIC, "offset 2", "neither")


def test_a_renamed_topic_must_be_listed(sink, shop):
    shop.lines.topic = "lake.public.lines"
    assert_mentions(sink.feed(shop.order(1), status=2), "transactions.tables")
    sink.configure(transactions={"tables": {"lake_public.lines": TOPIC}})
    sink.feed(shop.order(2)[:-1])
    assert [row["id"] for row in sink.rows("lake_public.lines")] == [10, 11]


def test_plain_records_under_the_same_prefix_go_their_own_way(sink, shop):
    sink.feed(shop.order(1), Record("shop.web.clicks", None, {"id": 7}))
    assert (sink.rows("shop_web.clicks"), shop.ids(), shop.status()["tables"]) == (
        [{"id": 7}],
        whole(1),
        [LINES, ORDERS],
    )


def test_a_table_that_waits_holds_its_group_back(sink, shop):
    sink.feed(shop.order(1))
    lacking = shop.table(shop.lines).update(id=99, v="__debezium_unavailable_value")
    sink.feed(shop.commit(shop.table(shop.orders).insert(id=2), lacking), status=1)
    assert (shop.ids(), shop.status()["waiting_for"]["table"]) == (whole(1), LINES)
    sink.feed(shop.commit(shop.table(shop.lines).delete(id=99)))
    assert shop.ids() == ([1, 2], [10, 11])


def test_maintenance_and_publishing_keep_the_points_readable(sink, shop):
    sink.configure(history={"min_age": "0s", "max_snapshots": 1}, defaults={"deletes": "rewrite", "publish": ["delta"]})
    for id in range(1, 8):
        sink.feed(shop.order(id))
    for name, ids in zip((ORDERS, LINES), whole(*range(1, 8)), strict=True):
        table, rows = sink.table(name), [row for row in sink.rows(POINTS, "point") if row["table"] == name]
        assert any(snapshot.summary.operation.value == "replace" for snapshot in table.snapshots())
        sizes = [len(table.scan(snapshot_id=row["snapshot_id"]).to_arrow()) for row in rows]
        assert list(dict.fromkeys(sizes)) == [len(ids) // 7 * count for count in range(1, 8)]

    sink.configure(transactions={"retention": "0s"})
    sink.feed(shop.order(8))
    assert shop.newest_point()[LINES]["snapshot_id"] == Stored(sink.frazil, LINES).ids()[0]
    assert list(sink.table(LINES).refs().keys() - {"main"}) == [f"frazil-point-{shop.status()['point']}"]
    sink.configure(transactions={"topics": []})
    sink.feed(shop.order(9))
    assert list(sink.table(LINES).refs()) == ["main"]


def test_two_connectors_make_two_groups(sink, shop):
    sink.configure(transactions={"topics": [TOPIC, "erp.transaction"]})
    invoices = Table(name="invoices", topic="erp.public.invoices")
    begin, invoice, end = shop.commit(invoices.insert(id=5))
    invoice.value["payload"]["source"]["name"] = "erp"
    sink.feed(
        shop.order(1)[:-1], replace(begin, topic="erp.transaction"), invoice, replace(end, topic="erp.transaction")
    )
    assert (shop.ids(), list(sink.column("v", "erp_public.invoices"))) == (([], []), [5])


def test_the_recorded_stream_agrees_at_every_length(sink):
    lines = (corpus.Case("pg-transactions").directory / "events.jsonl").read_bytes().splitlines(keepends=True)
    sink.configure(transactions={"topics": ["cdc.transaction"]})
    totals = []
    for count in [*range(20, len(lines), 9), len(lines)]:
        sink.dump.write_bytes(b"".join(lines[:count]))
        sink.frazil.run("--from-file", sink.dump)
        totals.append(sum(row["balance"] for row in sink.rows("cdc_public.accounts")))
    assert len(set(totals)) == 1
    assert len({row["source_position"] for row in sink.rows(POINTS, "point")}) > 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"timeout": "1m"}, "transactions.topics"),
        ({"topic": [TOPIC]}, "did you mean `transactions.topics`"),
        ({"topics": ["transaction"]}, "PREFIX.transaction"),
        ({"topics": [TOPIC], "on_timeout": "procede"}, "did you mean `proceed`"),
        ({"topics": [TOPIC], "tables": {"a.b": "other.transaction"}}, "is not in `transactions.topics`"),
    ],
)
def test_a_wrong_setting_is_named(sink, settings, cause):
    sink.configure(transactions=settings)
    assert_mentions(sink.feed(Table().insert(id=1), status=2), cause)
