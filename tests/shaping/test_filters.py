"""`where`, and the expressions that it shares with `compute`."""

import pytest

from bed.jobs.sink import ITEMS, assert_mentions
from bed.stream.debezium import PLACEHOLDER, Table
from bed.stream.dump import Record
from bed.stream.schemas import INT, STRING, struct, temporal
from bed.tables.files import SECRET, holders
from shaping.checks import MASKING_SECRET, TOPIC, assert_refused, assert_verifies, hashed, ids

IN_EU = "region = 'EU'"


def appended(sink):
    return [(row["_op"], row["id"]) for row in sink.rows(by="_source_ts")]


def test_an_update_takes_a_row_out_or_brings_it_in(sink, regional, steps, each_format):
    sink.set(where=IN_EU)
    steps(
        [regional.insert(id=id, region=region, v="old") for id, region in enumerate(["EU", "EU", "US", "US"])],
        [regional.update(id=id, region=region, v="new") for id, region in enumerate(["EU", "US", "EU", "US"])],
    )
    assert sink.column("v") == {0: "new", 2: "new"}
    assert_verifies(sink, ITEMS)


def test_null_counts_as_false(sink, regional):
    sink.set(where="NOT (region = 'US')")
    sink.feed(regional.insert(id=id, region=region) for id, region in enumerate(["EU", "EU", None]))
    sink.feed(regional.update(id=1, region=None))
    assert ids(sink) == [0]


@pytest.mark.usefixtures("each_encoding")
def test_deletes_and_key_changes_need_no_old_row(sink, regional):
    sink.set(where=IN_EU)
    sink.feed(regional.insert(id=id, region="EU" if id < 4 else "US") for id in range(6))
    sink.feed(
        regional.delete(id=0),
        regional.delete(id=4),
        regional.change_key({"id": 1}, id=11, region="US"),
        regional.change_key({"id": 2}, id=12, region="EU"),
        regional.change_key({"id": 5}, id=15, region="EU"),
    )
    assert ids(sink) == [3, 12, 15]


def test_a_row_that_leaves_is_gone_also_under_soft_deletes(sink, regional, steps):
    sink.set(where=IN_EU, soft_deletes=True)
    steps(
        [regional.insert(id=id, region=region) for id, region in enumerate(["EU", "EU", "EU", "US"])],
        [regional.update(id=0, region="US"), regional.delete(id=1), regional.delete(id=3, region="US")],
    )
    assert sink.column("_deleted") == {1: True, 2: False}


def test_without_a_key_the_old_and_the_new_row_are_filtered_apart(sink, steps):
    table = Table({"region": STRING, "v": STRING}, key=())
    sink.set(where=IN_EU)
    inside, outside = {"region": "EU", "v": "twin"}, {"region": "US", "v": "twin"}
    steps(
        [table.insert(**row) for row in [inside] * 4 + [outside] * 3],
        [
            table.update(inside, region="US", v="left"),
            table.update(inside, region="EU", v="stayed"),
            table.update(outside, region="EU", v="came"),
            table.update(outside, region="US", v="stayed out"),
        ],
        [table.delete(**inside), table.delete(**outside)],
    )
    assert [row["v"] for row in sink.rows(by="v")] == ["came", "stayed", "twin"]
    assert_verifies(sink, ITEMS)


def test_an_append_table_stores_the_changes_whose_row_passes(sink, regional):
    sink.set(where=IN_EU, mode="append")
    sink.feed(
        regional.insert(id=1, region="EU"),
        regional.insert(id=2, region="US"),
        regional.update({"id": 1, "region": "EU"}, id=1, region="US"),
        regional.update({"id": 2, "region": "US"}, id=2, region="EU"),
        regional.delete(id=1, region="US"),
        regional.delete(id=2, region="EU"),
        regional.truncate(),
    )
    assert appended(sink) == [("c", 1), ("u", 2), ("d", 2), ("t", None)]
    assert_verifies(sink, ITEMS)


@pytest.mark.parametrize("mode", ["upsert", "append", "scd2"])
def test_offsets_move_past_the_records_that_are_left_out(sink, regional, mode):
    sink.set(where=IN_EU, mode=mode)
    sink.feed(regional.insert(id=1, region="US"))
    sink.feed(regional.insert(id=2, region="EU"))
    sink.feed(regional.insert(id=3, region="US"), regional.insert(id=4, region="US"))
    assert (ids(sink), sink.offsets()) == ([2], {0: 4})


@pytest.mark.parametrize("trimmed", [False, True], ids=["in the changelog", "trimmed"])
def test_a_late_event_loses_to_the_change_that_took_its_row_out(sink, regional, items, trimmed):
    sink.set(where=IN_EU)
    sink.feed(
        regional.insert(id=1, region="EU"), regional.insert(id=2, region="US"), regional.insert(id=3, region="EU")
    )
    late = [regional.update(id=id, region="EU") for id in (1, 2)]
    sink.feed(regional.update(partition=1, id=id, region="US") for id in (1, 2))
    if trimmed:
        items.maintain("--set=changelog.retention=0s")
    sink.drop_caches()
    sink.feed(late)
    assert ids(sink) == [3]


@pytest.mark.parametrize("key", [("id",), ()], ids=["keyed", "keyless"])
def test_a_snapshot_is_compared_although_its_first_and_last_rows_are_left_out(sink, key):
    def rows(*numbers):
        return [{"id": id, "region": "EU" if id < 10 else "US"} for id in numbers]

    table = Table({"id": INT, "region": STRING}, key=key)
    sink.set(where=IN_EU, resnapshot="replace")
    sink.feed(table.read_all(*rows(10, 1, 2, 11)))
    sink.feed(table.read_all(*rows(10, 2, 3, 11)))
    assert ids(sink) == [2, 3]


def test_the_changelog_has_no_values_of_the_other_rows(sink, regional):
    sink.set(where=IN_EU)
    sink.feed(regional.insert(id=1, region="EU"), regional.insert(id=2, region="US", v=SECRET))
    sink.feed(regional.update(id=1, region="US", v=SECRET))
    assert not holders(sink.frazil)
    sink.feed(regional.update(id=2, region="EU", v=SECRET))
    assert holders(sink.frazil)


@pytest.mark.parametrize(
    ("rule", "region"),
    [({"exclude": ["region"]}, None), ({"include": ["v"]}, None), ({"mask": {"region": "hash"}}, hashed("EU"))],
    ids=["exclude", "include", "mask"],
)
def test_a_filter_sees_what_the_table_does_not_store(sink, regional, rule, region):
    sink.configure(masking={"secret": MASKING_SECRET})
    sink.set(where=IN_EU, **rule)
    sink.feed(regional.insert(id=1, region="EU"), regional.insert(id=2, region="US"))
    assert [(row["id"], row.get("region")) for row in sink.rows()] == [(1, region)]


def test_a_filter_reads_a_column_under_its_new_name(sink, regional):
    sink.set(where="area = 'EU'", renamed={"region": "area"})
    old = [regional.insert(id=1, region="EU"), regional.insert(id=2, region="US")]
    regional.columns = {"id": INT, "area": STRING, "n": INT, "v": STRING}
    sink.feed(old, regional.insert(id=3, area="EU"), regional.insert(id=4, area="US"))
    assert sink.column("area") == {1: "EU", 3: "EU"}


@pytest.mark.parametrize("schemas", [True, False], ids=["schemas", "schemaless"])
def test_names_keep_their_case_and_may_be_quoted_or_nested(sink, schemas):
    table = Table({"unitPrice": INT, "order date": STRING, "address": struct({"city": STRING})}, schemas=schemas)
    sink.set(where="unitPrice > 1 AND \"order date\" = 'today' AND address.city = 'Oslo'")
    good = {"unitPrice": 2, "order date": "today", "address": {"city": "Oslo"}}
    flaws = [{}, {"unitPrice": 1}, {"order date": "never"}, {"address": {"city": "Rome"}}, {"address": None}]
    sink.feed(table.insert(id=id, **good | flaw) for id, flaw in enumerate(flaws))
    assert ids(sink) == [0]


def test_time_zones_are_utc(sink):
    sink.frazil.env["TZ"] = "JST-9"
    table = Table({"seen": temporal("ZonedTimestamp")})
    sink.set(where="seen >= '2026-01-31 12:00:00' AND date_part('hour', seen) = 12")
    times = ["2026-01-31T12:30:00Z", "2026-01-31T12:30:00+09:00", "2026-01-31T07:30:00-05:00"]
    sink.feed(table.insert(id=id, seen=time) for id, time in enumerate(times))
    assert ids(sink) == [0, 2]


def test_a_field_that_a_plain_record_leaves_out_is_null(sink):
    sink.set(where="region IS NULL OR region = 'EU'", mode="upsert")
    values = [{"region": "EU"}, {"region": "US"}, {}]
    sink.feed(Record(TOPIC, {"id": id}, {"id": id} | value) for id, value in enumerate(values))
    sink.feed(Record(TOPIC, {"id": 3}, {"id": 3}), Record(TOPIC, {"id": 0}, None))
    assert ids(sink) == [2, 3]


def test_a_placeholder_in_the_filters_column_stops_the_table_until_null_is_accepted(sink, regional):
    sink.set(where=IN_EU)
    first = [regional.insert(id=id, region="EU") for id in (1, 2)]
    log = sink.feed(first, regional.update(id=1, region=PLACEHOLDER), regional.insert(id=3, region="EU"), status=1)
    assert_mentions(log, "region", "offset 2", "unavailable_value")
    assert ids(sink) == [1, 2]
    sink.set(accept=["unavailable_value"])
    sink.feed()
    assert ids(sink) == [2, 3]


def test_a_placeholder_in_another_column_is_filled(sink, regional, steps):
    sink.set(where=IN_EU)
    steps(
        [regional.insert(id=1, region="EU", v="large"), regional.insert(id=2, region="US", v="large")],
        [regional.update(id=1, region="EU", n=1, v=PLACEHOLDER), regional.update(id=2, region="US", v=PLACEHOLDER)],
    )
    assert sink.rows() == [{"id": 1, "region": "EU", "n": 1, "v": "large"}]


def test_a_row_that_returns_without_its_toast_value_does_not_get_an_outdated_one(sink, regional, steps):
    sink.set(where=IN_EU)
    steps(regional.insert(id=1, region="EU", v="outdated"), regional.update(id=1, region="US", v="large"))
    done = sink.frazil.run("--from-file", sink.write(regional.update(id=1, region="EU", v=PLACEHOLDER)), status=None)
    assert (done.returncode, sink.column("v")) in [(0, {1: "large"}), (1, {})]
    assert done.returncode == 0 or "unavailable_value" in done.stderr


def test_a_delete_with_only_its_key_stops_an_append_table_until_null_is_accepted(sink, regional):
    sink.set(where=IN_EU, mode="append")
    records = [regional.insert(id=1, region="EU"), regional.delete(id=1), regional.insert(id=2, region="EU")]
    assert_mentions(sink.feed(records, status=1), "offset 1", "unidentified_row")
    assert appended(sink) == [("c", 1)]
    sink.set(accept=["unidentified_row"])
    sink.feed()
    assert appended(sink) == [("c", 1), ("c", 2)]


def test_a_delete_with_only_its_key_is_enough_for_a_filter_on_the_key(sink, regional):
    sink.set(where="id > 1", mode="append")
    sink.feed([regional.insert(id=id, region="EU") for id in (1, 2)], regional.delete(id=1), regional.delete(id=2))
    assert appended(sink) == [("c", 2), ("d", 2)]


@pytest.mark.parametrize("schemas", [True, False], ids=["schemas", "schemaless"])
def test_a_column_that_was_dropped_stops_the_table_until_null_is_accepted(sink, regional, schemas):
    regional.schemas = schemas
    sink.set(where="region IS DISTINCT FROM 'US'")
    first = regional.insert(id=1, region="EU")
    del regional.columns["region"]
    assert_mentions(sink.feed(first, regional.insert(id=2), status=1), "region", "offset 1", "unknown_values")
    assert ids(sink) == [1]
    sink.set(accept=["unknown_values"])
    sink.feed()
    assert ids(sink) == [1, 2]


def test_a_column_that_is_not_yet_added_stops_the_table_until_null_is_accepted(sink, source):
    sink.set(where=IN_EU)
    first = source.insert(id=1)
    source.columns["region"] = STRING
    log = sink.feed(first, source.insert(id=2, region="EU"), status=1)
    assert_mentions(log, "region", "offset 0", "unknown_values")
    sink.set(accept=["unknown_values"])
    sink.feed()
    assert ids(sink) == [2]


def test_check_passes_good_expressions_and_stores_nothing(sink, regional):
    sink.set(where=IN_EU, compute={"twice": "n * 2"})
    done = sink.frazil.call("check", "--from-file", sink.write(regional.insert(id=1, region="EU", n=1)))
    assert_mentions(done.stdout, ITEMS, "twice")
    assert not list(sink.frazil.warehouse.rglob("*.parquet"))


def test_check_tries_an_expression_on_the_first_records(sink, regional):
    sink.set(where="10 / n > 1")
    dump = sink.write(regional.insert(id=1, n=1), regional.insert(id=2, n=0))
    done = sink.frazil.call("check", "--from-file", dump, status=1)
    assert_mentions(done.stdout + done.stderr, ITEMS, "zero")


# Each expression, and the words that its refusal must have beside the setting's name.
REFUSED = {
    "unfinished": ("region = ", []),
    "more after its end": ("n > 1; SELECT 1", []),
    "unknown function": ("shout(region) = 'EU'", ["shout"]),
    "aggregate": ("sum(n) > 1", []),
    "unknown column": ("regoin = 'EU'", ["regoin", "region"]),
    "column in another case": ("REGION = 'EU'", ["region"]),
    "now": ("now() > TIMESTAMP '2020-01-01 00:00:00'", ["now"]),
    "current_date": ("current_date > DATE '2020-01-01'", ["current_date"]),
    "random": ("n > 0 OR random() < 0.5", ["random"]),
    "uuid": ("uuid() <> region", ["uuid"]),
    "subquery": ("n IN (SELECT 1)", []),
    "too long": (f"region <> '{'x' * 17_000}'", []),
    "nested too deeply": (f"{'abs(' * 70}n{')' * 70} > 0", []),
    "chained too deeply": (f"n{'+1' * 5000} > 0", []),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_filter_is_refused(sink, regional, case):
    expression, words = REFUSED[case]
    sink.set(where=expression)
    assert_refused(sink, regional.insert(id=1, region="EU", n=1), "where", *words)


@pytest.mark.parametrize("case", ["unfinished", "unknown column", "random"])
def test_a_bad_computed_column_is_refused(sink, regional, case):
    expression, words = REFUSED[case]
    sink.set(compute={"flag": expression})
    assert_refused(sink, regional.insert(id=1, region="EU", n=1), "compute", *words)


@pytest.mark.parametrize("expression", ["n + 1", "region * TRUE > 1"], ids=["no condition", "wrong types"])
def test_a_filter_that_does_not_fit_the_columns_types_is_refused(sink, regional, expression):
    sink.set(where=expression)
    assert_refused(sink, regional.insert(id=1, region="EU", n=1), "where", statuses=(1, 2))


@pytest.mark.parametrize(
    "expression",
    [f"{'abs(' * 60}n{')' * 60} = 1", f"n IN (1, {', '.join(map(str, range(1000, 3500)))})"],
    ids=["60 levels", "15 kB"],
)
def test_an_expression_within_the_limits_is_taken(sink, regional, expression):
    sink.set(where=expression)
    sink.feed(regional.insert(id=id, n=id) for id in (1, 2))
    assert ids(sink) == [1]


def test_a_renamed_column_can_keep_the_name_that_the_filter_reads(sink, regional):
    sink.set(where="region = 'EU'")
    sink.feed(regional.insert(id=1, region="EU"))
    regional.columns = {"area" if name == "region" else name: kind for name, kind in regional.columns.items()}
    assert_mentions(sink.feed(regional.insert(id=2, area="EU"), regional.insert(id=3, area="US"), status=1), "renamed")
    sink.set(renamed={"area": "region"})
    sink.feed()
    assert sink.column("region") == {1: "EU", 2: "EU"}
