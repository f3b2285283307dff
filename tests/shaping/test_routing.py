"""Records go to tables by a field's value: to listed tables, or to tables made on demand."""

import pytest

from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions
from bed.stream import transactions
from bed.stream.debezium import PLACEHOLDER, Table, tombstone
from bed.stream.dump import Record
from bed.stream.schemas import INT, STRING
from shaping.checks import MASKING_SECRET, TOPIC, assert_refused, assert_verifies, ids, stored_rows

EU, US = "shop.items_eu", "shop.items_us"
LISTED, ON_DEMAND = {"tables": {EU: "EU", US: "US"}}, {"table": "shop.items_{value}"}


def route(sink, field="region", **routing):
    sink.configure(kafka={"topics": [TOPIC]}, routing={"field": field, **routing})


def ids_by_table(sink):
    return {name: ids(sink, name) for name in sink.names()}


def plain(**row):
    return Record(TOPIC, None, row)


@pytest.fixture(params=[LISTED, ON_DEMAND], ids=["listed", "on demand"])
def each_way(sink, request):
    """Both ways send EU and US to the same two tables."""
    route(sink, **request.param)


def test_a_row_moves_when_its_value_changes(sink, regional, each_way, steps):
    steps(
        [regional.insert(id=id, region="EU", v="new") for id in (1, 2, 3)],
        [regional.update(id=id, region="US", v="moved") for id in (1, 2)],
        regional.update(id=2, region="EU", v="back"),
    )
    assert sink.names() == {EU, US}
    assert (sink.column("v", EU), sink.column("v", US)) == ({2: "back", 3: "new"}, {1: "moved"})
    assert_verifies(sink, EU, US)


def test_a_row_without_a_key_moves_and_leaves_its_twin(sink, each_way):
    table, row = Table({"region": STRING, "v": STRING}, key=()), {"region": "EU", "v": "twin"}
    sink.feed(table.insert(**row), table.insert(**row))
    moved = row | {"region": "US"}
    sink.feed(table.update(row, **moved))
    assert (stored_rows(sink, EU), stored_rows(sink, US)) == ([row], [moved])
    sink.feed(table.delete(**moved))
    assert (stored_rows(sink, EU), stored_rows(sink, US)) == ([row], [])


def test_events_that_have_no_value_reach_the_rows_that_they_mean(sink, regional, each_way):
    inserts = [regional.insert(id=id, region=["EU", "US"][id % 2]) for id in range(6)]
    sink.feed(inserts)
    sink.feed(regional.delete(id=0), tombstone(inserts[1]), regional.change_key({"id": 2}, id=7, region="US"))
    assert ids_by_table(sink) == {EU: [4], US: [3, 5, 7]}
    sink.feed(regional.truncate(), regional.insert(id=8, region="EU"))
    assert ids_by_table(sink) == {EU: [8], US: []}


def test_a_replay_or_a_late_event_does_not_move_a_row_back(sink, regional, each_way):
    insert, late = regional.insert(id=1, region="EU"), regional.update(id=1, region="EU", v="late")
    sink.feed(insert, regional.update(partition=1, id=1, region="US"))
    sink.drop_caches()
    sink.feed(late, insert)
    assert (ids(sink, EU), ids(sink, US)) == ([], [1])


def test_a_placeholder_in_the_field_moves_no_row(sink, regional, each_way):
    sink.feed(regional.insert(id=1, region="EU", v="a"), regional.insert(id=2, region="US"))
    log = sink.feed(regional.update(id=1, region=PLACEHOLDER, v="b"), status=1)
    assert_mentions(log, "region", "unavailable_value")
    assert ids_by_table(sink) == {EU: [1], US: [2]}


def test_a_row_that_moves_without_its_toast_value_is_right_or_stops_its_new_table(sink, regional, each_way):
    sink.feed(regional.insert(id=1, region="EU", v="large"), regional.insert(id=2, region="US", v="b"))
    dump = sink.write(regional.update(id=1, region="US", v=PLACEHOLDER))
    done = sink.frazil.run("--from-file", dump, status=None)
    assert (done.returncode, sink.column("v", US)) in [(0, {1: "large", 2: "b"}), (1, {2: "b"})]
    assert done.returncode == 0 or "unavailable_value" in done.stderr


def test_in_a_group_a_row_moves_in_one_step(sink, regional, each_way):
    sink.configure(transactions={"topics": [transactions.TOPIC]})
    sink.feed(transactions.transaction(700, regional.insert(id=1, region="EU"), regional.insert(1, id=2, region="US")))
    *begun, last, end = transactions.transaction(
        701, regional.update(id=1, region="US"), regional.update(partition=1, id=2, region="EU")
    )
    sink.feed(begun, end)
    assert ids_by_table(sink) == {EU: [1], US: [2]}
    sink.feed(last)
    assert ids_by_table(sink) == {EU: [2], US: [1]}


def test_a_topic_that_a_table_asks_for_is_not_routed(sink, regional, each_way):
    other = Table({"region": STRING}, name="other")
    sink.set("shop.own", topics=[other.topic])
    sink.configure(kafka={"topics": [TOPIC, other.topic]})
    sink.feed(regional.insert(id=1, region="EU"), regional.insert(id=2, region="US"), other.insert(id=3, region="EU"))
    assert ids_by_table(sink) == {EU: [1], US: [2], "shop.own": [3]}


def test_the_field_may_be_in_a_struct(sink, each_way):
    route(sink, "address.region")
    sink.feed(plain(id=1, address={"region": "EU"}, region="US"), plain(id=2, address={"region": "US"}, region="EU"))
    assert ids_by_table(sink) == {EU: [1], US: [2]}


def test_a_record_goes_to_every_table_whose_pattern_matches_its_whole_value(sink, regional):
    route(sink, tables={EU: "EU|UK", "shop.with_u": "U.", "shop.any": ".*"})
    regions = ["EU", "UK", "US", "EUR", "xUK", None]
    sink.feed(regional.insert(id=id, region=region) for id, region in enumerate(regions))
    assert ids_by_table(sink) == {EU: [0, 1], "shop.with_u": [1, 2], "shop.any": [0, 1, 2, 3, 4]}


def test_a_row_whose_new_value_matches_nothing_is_deleted(sink, regional):
    route(sink, **LISTED)
    sink.feed(regional.insert(id=id, region="EU") for id in (1, 2, 3))
    sink.feed(regional.update(id=1, region="Mars"), regional.update(id=2, region=None))
    assert (ids(sink, EU), ids(sink, US)) == ([3], [])
    assert ITEMS not in sink.names()


def test_a_value_is_compared_as_text(sink, regional):
    route(sink, "n", tables={"shop.small": r"\d", "shop.negative": "-.*"})
    sink.feed(regional.insert(id=id, n=n) for id, n in enumerate([7, 10, -7]))
    assert ids_by_table(sink) == {"shop.small": [0], "shop.negative": [2]}


def test_a_listed_table_may_have_a_filter_too(sink, regional):
    route(sink, **LISTED)
    sink.set(EU, where="n > 1")
    sink.feed(
        regional.insert(id=id, region=region, n=n) for id, region, n in [(1, "EU", 1), (2, "EU", 2), (3, "US", 2)]
    )
    assert ids_by_table(sink) == {EU: [2], US: [3]}


def test_a_changed_pattern_stops_its_table_until_a_rebuild(sink, regional):
    route(sink, **LISTED)
    sink.feed(regional.insert(id=id, region=region) for id, region in enumerate(["EU", "UK", "US"]))
    route(sink, tables={EU: "EU|UK"})
    log = sink.feed(regional.insert(id=3, region="UK"), regional.insert(id=4, region="US"), status=1)
    assert_mentions(log, f"frazil rebuild {EU}")
    assert ids_by_table(sink) == {EU: [0], US: [2, 4]}
    sink.frazil.call("rebuild", EU, "--from-file", sink.dump, "--accept-loss")
    sink.feed(regional.insert(id=5, region="UK"))
    assert ids_by_table(sink) == {EU: [0, 1, 3, 5], US: [2, 4]}


def test_a_changed_pattern_applies_to_later_records_under_a_connect_sinks_layout(sink):
    route(sink, **LISTED)
    sink.configure(defaults={"mode": "append", "layout": {"rows": "record"}})
    sink.feed(plain(id=1, region="EU"), plain(id=2, region="UK"))
    route(sink, tables={EU: "EU|UK"})
    sink.feed(plain(id=3, region="UK"))
    assert ids(sink, EU) == [1, 3]


def test_a_value_gets_its_table_when_it_first_comes(sink):
    route(sink, **ON_DEMAND)
    sink.feed(plain(id=1, region="EU"))
    assert sink.names() == {EU}
    assert [name for name in sink.locations() if name.startswith("frazil_internal.routes_")]
    sink.drop_caches()
    sink.feed(plain(id=2, region="eu"), plain(id=3, region="US"), plain(id=4, region="Eu"))
    sink.feed(plain(id=5, region="us"))
    assert ids_by_table(sink) == {EU: [1, 2, 4], US: [3, 5]}


def test_a_new_table_gets_the_changes_that_overtook_its_first_row(sink, regional):
    route(sink, **ON_DEMAND)
    truncated, truncate = regional.insert(1, id=1, region="US"), regional.truncate()
    moved, move = regional.insert(1, id=2, region="US"), regional.update(id=2, region="EU")
    sink.feed(truncate, move)
    sink.feed(truncated, moved, regional.insert(1, id=3, region="US"))
    assert ids_by_table(sink) == {EU: [2], US: [3]}


def test_by_default_a_value_is_a_whole_name(sink):
    route(sink, "target")
    sink.feed(plain(id=1, target="Sales.Orders"), plain(id=2, target="hr.people"), plain(id=3, target="sales.orders"))
    assert ids_by_table(sink) == {"sales.orders": [1, 3], "hr.people": [2]}


def test_a_value_may_have_128_letters_digits_underscores_and_hyphens(sink):
    route(sink, **ON_DEMAND)
    values = ["a" * 128, "a_1", "a-1", "7"]
    sink.feed(plain(id=id, region=value) for id, value in enumerate(values))
    assert ids_by_table(sink) == {f"shop.items_{value}": [id] for id, value in enumerate(values)}


def test_tables_made_on_demand_take_the_defaults_or_their_own_settings(sink, regional):
    route(sink, table="tenants.{value}")
    sink.configure(defaults={"metadata_columns": ["op"]})
    sink.set("tenants.globex", soft_deletes=True)
    sink.feed(regional.insert(id=id, region=["acme", "globex"][id % 2]) for id in range(4))
    sink.feed(regional.delete(id=0), regional.delete(id=1))
    assert sink.column("_op", "tenants.acme") == {2: "c"}
    assert sink.column("_deleted", "tenants.globex") == {1: True, 3: False}


# For each template: a value that leads to the table EU, and bad values.
BAD_VALUES = {
    "shop.items_{value}": (
        "EU",
        [None, "../up", "/root", "a/b", "a\\b", "..", "a.b", "a b", "a%2fb", "a\n", "a\0", "é", "a" * 129],
    ),
    "{value}": (
        EU,
        ["", "bare", ".a", "a.", "a..b", "../a.b", "a./b", "frazil_internal.new", "FRAZIL_Internal.dead_letters"],
    ),
    "{value}.items_eu": ("shop", ["frazil_internal", "", "a.b", ".."]),
}


@pytest.mark.parametrize("template", BAD_VALUES)
def test_any_other_value_is_a_bad_record_and_becomes_no_name_or_path(sink, template):
    good, bad = BAD_VALUES[template]
    route(sink, table=template)
    sink.configure(errors={"tolerance": "all"})
    sink.feed(plain(id=id, region=value) for id, value in enumerate([good, *bad, good]))
    assert ids_by_table(sink) == {EU: [0, len(bad) + 1]}
    assert [row["offset"] for row in sink.rows(DEAD_LETTERS, by="offset")] == list(range(1, len(bad) + 1))
    assert not {"frazil_internal.new", "frazil_internal.items_eu"} & sink.locations().keys()
    warehouse = sink.frazil.warehouse
    assert {path.name for path in warehouse.iterdir() if path.is_dir()} == {"shop", "frazil_internal"}
    assert [path.name for path in (warehouse / "shop").iterdir()] == ["items_eu"]


@pytest.mark.parametrize("value", ["../up", None])
def test_by_default_a_bad_value_stops_the_routing(sink, regional, value):
    route(sink, **ON_DEMAND)
    log = sink.feed((regional.insert(id=id, region=own) for id, own in enumerate(["EU", value, "US"])), status=1)
    assert_mentions(log, "frazil_internal.routes_", "region", "offset 1")
    assert ids_by_table(sink) == {EU: [0]}

    sink.configure(errors={"tolerance": "all"})
    sink.feed()
    assert ids_by_table(sink) == {EU: [0], US: [2]}


def test_one_table_too_many_stops_the_routing_and_loses_nothing(sink, regional):
    route(sink, max_tables=2, **ON_DEMAND)
    # The limit is no fault of the record, so it must not go to the dead letters.
    sink.configure(errors={"tolerance": "all"})
    sink.feed(regional.insert(id=1, region="EU"), regional.insert(id=2, region="US"))
    sink.drop_caches()
    records = [regional.insert(id=3, region="UK"), regional.insert(id=4, region="EU")]
    log = sink.feed(records, regional.update(id=2, region="JP"), status=1)
    assert_mentions(log, "max_tables", "frazil_internal.routes_")
    assert ids_by_table(sink) == {EU: [1, 4], US: []}

    route(sink, max_tables=4)
    sink.feed(regional.insert(id=5, region="UK"))
    assert ids_by_table(sink) == {EU: [1, 4], US: [], "shop.items_uk": [3, 5], "shop.items_jp": [2]}


@pytest.mark.full
def test_the_default_limit_is_a_hundred_tables(sink):
    route(sink, **ON_DEMAND)
    assert_mentions(sink.feed((plain(id=id, region=f"r{id}") for id in range(101)), status=1), "max_tables")
    assert sink.names() == {f"shop.items_r{id}" for id in range(100)}


@pytest.mark.parametrize("fed", ["now", "earlier"])
def test_a_value_does_not_lead_into_a_table_of_other_topics(sink, fed):
    other = "shop_public.other"
    sink.feed(Record("shop.public.other", None, {"id": 1}))
    route(sink, "target")
    if fed == "now":
        sink.set(other, topics=["shop.public.other"])
    done = sink.frazil.run("--from-file", sink.write(plain(id=2, target=other)), status=None)
    assert sink.rows(other) == [{"id": 1}]
    assert done.returncode in (1, 2)
    assert_mentions(done.stderr, other)


@pytest.mark.parametrize("rule", [{"mask": {"region": "hash"}}, {"exclude": ["region"]}], ids=["mask", "exclude"])
def test_a_hidden_column_cannot_name_tables(sink, regional, rule):
    route(sink, **ON_DEMAND)
    sink.configure(defaults=rule, masking={"secret": MASKING_SECRET})
    assert_refused(sink, regional.insert(id=1, region="EU"), "region", *rule)
    assert not list(sink.frazil.warehouse.rglob("items_eu"))


def test_on_a_broker_a_running_sink_makes_a_table_for_a_row_that_moves(sink, regional, live):
    sink.configure(routing={"field": "region", **ON_DEMAND})
    live.send(regional.insert(id=id, region="EU") for id in (1, 2))
    worker = sink.frazil.start()
    live.wait_for(worker, EU)
    live.send(regional.update(id=1, region="US"), regional.insert(id=3, region="US"))
    live.wait_for(worker, EU, US)
    assert worker.stop() == 0, worker.output()
    assert ids_by_table(sink) == {EU: [2], US: [1, 3]}


def test_the_field_need_not_be_stored(sink, regional, each_way):
    sink.configure(defaults={"include": ["id", "v"]})
    sink.feed(regional.insert(id=1, region="EU", v="a"), regional.insert(id=2, region="US", v="b"))
    assert (stored_rows(sink, EU), stored_rows(sink, US)) == ([{"id": 1, "v": "a"}], [{"id": 2, "v": "b"}])


def test_a_key_must_keep_the_field_where_the_sources_key_has_it(sink):
    route(sink, **LISTED)
    sink.configure(defaults={"key": ["id"]})
    table = Table({"id": INT, "region": STRING}, key=("region", "id"))
    assert_refused(sink, [table.insert(id=1, region=own) for own in ("EU", "US")], "region", "key", statuses=(1, 2))


def test_check_tries_the_tables_that_are_made_on_demand(sink, regional):
    route(sink, **ON_DEMAND)
    sink.set(US, where="regoin = 'US'")
    dump = sink.write(regional.insert(id=1, region="EU"), regional.insert(id=2, region="US"))
    lines = sink.frazil.call("check", "--from-file", dump, status=1).stdout.splitlines()
    [failure] = [line for line in lines if line.startswith("FAILED")]
    assert_mentions(failure, US, "regoin")


def test_a_rebuild_takes_a_changed_pattern_that_no_run_has_seen(sink, regional):
    route(sink, **LISTED)
    sink.feed(regional.insert(id=id, region=region) for id, region in enumerate(["EU", "UK"]))
    route(sink, tables={EU: "EU|UK"})
    sink.frazil.call("rebuild", EU, "--from-file", sink.dump, "--accept-loss")
    sink.feed()
    assert ids(sink, EU) == [0, 1]
