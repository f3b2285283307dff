"""Computed columns, and the values that masks give."""

from datetime import date
from decimal import Decimal

import pytest

from bed.jobs.sink import ITEMS, assert_mentions
from bed.stream.debezium import PLACEHOLDER, Table, tombstone
from bed.stream.dump import Record
from bed.stream.schemas import BOOLEAN, BYTES, DOUBLE, INT, LONG, STRING, b64, decimal, temporal, unscaled
from bed.tables.files import SECRET, holders
from shaping.checks import MASKING_SECRET, TOPIC, assert_refused, assert_verifies, hashed, ids

OTHER = "shop_public.other"


@pytest.fixture
def people(sink):
    """Like `source`, with a column to hide. The sink has a secret."""
    sink.configure(masking={"secret": MASKING_SECRET})
    return Table({"email": STRING, "n": INT, "v": STRING})


@pytest.mark.usefixtures("each_encoding")
def test_a_computed_column_has_its_expressions_value_and_type(sink):
    columns = {
        "total": ("price * quantity", "decimal", Decimal("7.50")),
        "next_one": ("CAST(quantity AS BIGINT) + 1", "long", 4),
        "half": ("CAST(quantity AS DOUBLE) / 2", "double", 1.5),
        "whole_half": ("quantity / 2", ("int", "long"), 1),
        "is_many": ("quantity > 2", "boolean", True),
        "size": ("CASE WHEN quantity > 9 THEN 'large' ELSE 'small' END", "string", "small"),
        "loud": ("upper(name) || '!'", "string", "ABC!"),
        "vowelless": ("regexp_replace(name, '[aeiou]', '')", "string", "bc"),
        "first_day": ("CAST(date_trunc('month', sold) AS DATE)", "date", date(1970, 2, 1)),
        "in_hex": ("encode(name, 'hex')", "string", "616263"),
        "digest": ("md5(name)", "string", "900150983cd24fb0d6963f7d28e17f72"),
    }
    table = Table({"price": decimal(10, 2), "quantity": INT, "name": STRING, "sold": temporal("Timestamp")})
    sink.set(compute={name: expression for name, (expression, _, _) in columns.items()})
    sink.feed(table.insert(id=1, price=unscaled("2.50"), quantity=3, name="abc", sold=40 * 86_400_000))
    [row], types = sink.rows(), sink.types()
    assert {name: row[name] for name in columns} == {name: value for name, (_, _, value) in columns.items()}
    assert all(types[name].startswith(kind) for name, (_, kind, _) in columns.items()), types


@pytest.mark.parametrize("key", [("id",), ()], ids=["keyed", "keyless"])
def test_computed_columns_follow_updates_and_deletes(sink, key):
    table = Table({"id": INT, "n": INT, "v": STRING}, key=key)
    sink.set(compute={"v": "upper(v)", "twice": "n * 2", "was": "v"})
    sink.feed(table.insert(id=id, n=id, v="a") for id in (1, 2, 3))
    sink.feed(table.update({"id": 1, "n": 1, "v": "a"}, id=1, n=None, v="b"), table.delete(id=2, n=2, v="a"))
    assert sink.rows() == [
        {"id": 1, "n": None, "v": "B", "twice": None, "was": "b"},
        {"id": 3, "n": 3, "v": "A", "twice": 6, "was": "a"},
    ]
    assert_verifies(sink, ITEMS)


def test_the_filter_comes_first_then_computed_columns_then_masks(sink, people):
    sink.set(where="n > 0 AND v = 'a'", compute={"v": "upper(v)", "share": "10 / n"}, mask={"share": "hash"})
    sink.feed(people.insert(id=1, n=0, v="a"), people.insert(id=2, n=5, v="a"), people.insert(id=3, n=5, v="A"))
    assert [(row["id"], row["v"], row["share"]) for row in sink.rows()] == [(2, "A", hashed(2))]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"compute": {"v": "upper(email)"}}, ["compute"]),
        ({"compute": {"twice": "n * 2", "more": "twice + 1"}}, ["compute", "twice"]),
        ({"compute": {"twice": "n * 2"}, "where": "twice > 1"}, ["where", "twice"]),
        ({"compute": {"id": "id + 1"}}, ["id", "key"]),
        ({"compute": {"twice": "n * 2"}, "key": ["twice"]}, ["twice", "key"]),
        ({"compute": {"domain": "lower(email)"}, "mask": {"email": "hash"}}, ["domain", "email", "mask"]),
        ({"compute": {"domain": "lower(email)"}, "exclude": ["email"]}, ["domain", "email", "mask"]),
    ],
    ids=[
        *("replaces a column that it does not read", "reads a computed column", "is read by the filter"),
        *("replaces the key", "is the key", "reads a masked column", "reads an excluded column"),
    ],
)
def test_a_computed_column_is_refused_if_it(sink, people, settings, words):
    sink.set(**settings)
    assert_refused(sink, people.insert(id=1, email=SECRET, n=1, v="a"), *words)


@pytest.mark.parametrize("rule", [{"mask": {"email": "hash"}}, {"exclude": ["email"]}], ids=["mask", "exclude"])
def test_a_computed_column_may_read_a_hidden_one_if_it_has_a_mask(sink, people, rule):
    sink.set(compute={"domain": "split_part(email, '@', 2)", "loud": "upper(email)"}, **rule)
    sink.set(mask={"domain": "none", "loud": "hash"})
    sink.feed(people.insert(id=1, email=SECRET))
    sink.feed(people.update(id=1, email=PLACEHOLDER, v="later"))
    [row] = sink.rows()
    assert (row["domain"], row["loud"], row["v"]) == (SECRET.partition("@")[2], hashed(SECRET.upper()), "later")
    assert not holders(sink.frazil)


# Each expression, and a value of `n` on which it fails.
FAILURES = {
    "n + n": 2**62,
    "0 - n": -(2**63),
    "-n": -(2**63),
    "n * n": 2**32,
    "10 / n": 0,
    "10 % n": 0,
    "CAST(n AS INT)": 2**31,
    "CAST(n || '' AS INT)": 2**31,
}


@pytest.mark.parametrize("expression", FAILURES)
def test_an_expression_that_fails_stops_the_table_at_that_record(sink, expression):
    table = Table({"n": LONG})
    sink.set(compute={"outcome": expression})
    values = [1] * 50 + [FAILURES[expression], 1]
    log = sink.feed((table.insert(id=id, n=n) for id, n in enumerate(values)), status=1)
    assert_mentions(log, "outcome", "offset 50")
    assert (ids(sink), sink.offsets()) == (list(range(50)), {0: 50})


def test_a_filter_that_fails_stops_the_table_at_that_record(sink, people):
    sink.set(where="10 / n > 1")
    log = sink.feed((people.insert(id=id, n=n) for id, n in enumerate([1, 0, 1])), status=1)
    assert_mentions(log, "where", "offset 1")
    assert ids(sink) == [0]


def test_try_cast_and_nullif_give_null_instead(sink, people):
    sink.set(compute={"share": "10 / NULLIF(n, 0)", "parsed": "TRY_CAST(v AS INT)"})
    sink.feed(people.insert(id=1, n=5, v="7"), people.insert(id=2, n=0, v="many"))
    assert [(row["share"], row["parsed"]) for row in sink.rows()] == [(2, 7), (None, None)]


def test_the_values_that_debezium_invents_for_a_delete_fail_no_expression(sink, people):
    sink.set(where="10 / n > 0", compute={"parsed": "CAST(v AS INT)"})
    sink.feed(people.insert(id=id, n=1, v="7") for id in (1, 2))
    # A column that is NOT NULL has its type's zero in an old row that holds only the key.
    sink.feed(people.delete(id=1, n=0, v=""))
    assert sink.column("parsed") == {2: 7}


def test_a_failure_does_not_show_a_masked_value(sink, people):
    sink.set(compute={"parsed": "CAST(email AS INT)"}, mask={"email": "hash", "parsed": "hash"})
    log = sink.feed(people.insert(id=1, email="7"), people.insert(id=2, email=SECRET), status=1)
    assert_mentions(log, "parsed", "offset 1")
    assert SECRET not in log
    assert not holders(sink.frazil)


def test_without_a_schema_a_computed_column_grows_with_its_input(sink, people, steps):
    people.schemas = False
    sink.set(compute={"thrice": "n * 3", "half": "CAST(n AS DOUBLE) / 2"})
    steps(*(people.insert(id=id, n=n) for id, n in enumerate([None, 1, 2.5])))
    assert [(row["thrice"], row["half"]) for row in sink.rows()] == [(None, None), (3, 0.5), (7.5, 1.25)]


def test_without_a_schema_whole_numbers_are_not_divided(sink, people):
    people.schemas = False
    sink.set(compute={"half": "n / 2"})
    assert_refused(sink, people.insert(id=1, n=3), "half", "CAST", statuses=(1, 2))


def test_without_a_schema_column_types_give_dates_and_decimals(sink):
    sink.set(column_types={"sold": "date", "price": "decimal_base64(10,2)"})
    sink.set(where="sold >= DATE '1970-02-01'", compute={"twice": "price + price"})
    table = Table({"sold": INT, "price": STRING}, schemas=False)
    sink.feed(table.insert(id=days, sold=days, price=unscaled("0.15")) for days in (30, 31))
    assert sink.column("twice") == {31: Decimal("0.30")}


def test_a_column_computed_only_from_unchanged_toast_values_keeps_its_value(sink, people, steps):
    sink.set(compute={"size": "character_length(v)", "twice": "n * 2"})
    steps(
        [people.insert(id=id, n=1, v="large") for id in (1, 2)],
        [people.update(id=1, n=2, v=PLACEHOLDER), people.change_key({"id": 2}, id=3, n=3, v=PLACEHOLDER)],
    )
    assert [(row["id"], row["v"], row["size"], row["twice"]) for row in sink.rows()] == [
        (1, "large", 5, 4),
        (3, "large", 5, 6),
    ]
    assert_verifies(sink, ITEMS)


def test_a_toast_value_beside_another_input_stops_the_table_until_null_is_accepted(sink, people):
    sink.set(compute={"weight": "character_length(v) * n"})
    log = sink.feed(people.insert(id=1, n=1, v="large"), people.update(id=1, n=2, v=PLACEHOLDER), status=1)
    assert_mentions(log, "weight", "offset 1", "unavailable_value")
    assert sink.column("weight") == {1: 5}
    sink.set(accept=["unavailable_value"])
    sink.feed()
    assert [(row["n"], row["v"], row["weight"]) for row in sink.rows()] == [(2, "large", None)]


def test_a_dropped_input_stops_the_table_until_null_is_accepted(sink, people):
    sink.set(compute={"twice": "n * 2"})
    sink.feed(people.insert(id=1, n=1))
    del people.columns["n"]
    assert_mentions(sink.feed(people.insert(id=2), status=1), "twice", "offset 1", "unknown_values")
    assert ids(sink) == [1]
    sink.set(accept=["unknown_values"])
    sink.feed()
    assert sink.column("twice")[2] is None


def test_each_mask_gives_its_value_and_type_and_leaves_null(sink, people):
    masks = {"hashed": "hash", "redacted": "redact", "nulled": "null", "clear": "none"}
    table = Table(dict.fromkeys(masks, INT))
    sink.set(mask=masks)
    sink.feed(table.insert(id=1, **dict.fromkeys(masks, 42)), table.insert(id=2))
    assert sink.rows() == [
        {"id": 1, "hashed": hashed(42), "redacted": "***", "nulled": None, "clear": 42},
        {"id": 2} | dict.fromkeys(masks),
    ]
    assert sink.types() == {"id": "int", "hashed": "string", "redacted": "string", "nulled": "int", "clear": "int"}
    assert_verifies(sink, ITEMS)


@pytest.mark.usefixtures("each_encoding", "people")
def test_a_hash_is_the_hmac_of_the_values_text(sink):
    # For each column: its schema, the value as sent, and what is hashed.
    columns = {
        "words": (STRING, "Zoë 東京", "Zoë 東京"),
        "nothing": (STRING, "", ""),
        "raw": (BYTES, b64(b"\xff\0a"), b"\xff\0a"),
        "digits": (STRING, "42", "42"),
        "small": (INT, 42, "42"),
        "large": (LONG, -(2**63), "-9223372036854775808"),
        "whole_double": (DOUBLE, 42.0, "42"),
        "fraction": (DOUBLE, 1.5, "1.5"),
        "whole_decimal": (decimal(10, 2), unscaled("42.00"), "42"),
        "flag": (BOOLEAN, True, "true"),
    }
    sink.set(mask=dict.fromkeys(columns, "hash"))
    table = Table({name: schema for name, (schema, _, _) in columns.items()})
    sink.feed(table.insert(id=1, **{name: sent for name, (_, sent, _) in columns.items()}))
    assert sink.rows() == [{"id": 1} | {name: hashed(text) for name, (_, _, text) in columns.items()}]


@pytest.mark.usefixtures("people")
def test_times_are_hashed_as_scan_prints_them_and_decimals_without_trailing_zeros(sink):
    columns = {
        "day": (temporal("Date"), 20_000),
        "local": (temporal("MicroTimestamp"), 1_700_000_000_123_456),
        "zoned": (temporal("ZonedTimestamp"), "2026-01-31T12:00:00+02:00"),
        "price": (decimal(10, 2), unscaled("1.50")),
    }
    sink.set(topics=[TOPIC], mask=dict.fromkeys(columns, "hash"))
    sink.set("shop.clear", topics=[TOPIC])
    table = Table({name: schema for name, (schema, _) in columns.items()})
    sink.feed(table.insert(id=1, **{name: sent for name, (_, sent) in columns.items()}))
    [printed] = sink.frazil.scan("shop.clear")
    printed["price"] = "1.5"
    assert sink.rows() == [{"id": 1} | {name: hashed(printed[name]) for name in columns}]


def test_without_a_schema_a_hash_does_not_depend_on_the_columns_other_values(sink, people, steps):
    people.schemas = False
    sink.set(mask={"n": "hash"})
    values = [42, 1.5, 42, "many", 42, "42"]
    steps(*([people.insert(id=id, n=values[id]) for id in (first, first + 1)] for first in (0, 2, 4)))
    assert sink.column("n") == dict(enumerate(map(hashed, values)))


@pytest.mark.parametrize("schemas", [True, False], ids=["schemas", "schemaless"])
def test_a_hashed_key_finds_its_row(sink, people, schemas, each_format):
    people.schemas = schemas
    sink.set(mask={"id": "hash"})
    inserts = [people.insert(id=id, v="old") for id in range(5)]
    sink.feed(inserts)
    sink.feed(people.update(id=0, v="new"), people.delete(id=1))
    sink.drop_caches()
    sink.feed(tombstone(inserts[2]), people.change_key({"id": 3}, id=9, v=PLACEHOLDER))
    assert sink.column("v") == {hashed(0): "new", hashed(4): "old", hashed(9): "old"}
    assert sink.table().schema().identifier_field_names() == {"id"}
    assert_verifies(sink, ITEMS)


@pytest.mark.usefixtures("people")
@pytest.mark.parametrize(
    ("column", "key"),
    [("email", lambda text: {"email": text}), ("_key", str.encode)],
    ids=["a field", "a single value"],
)
def test_a_key_that_only_kafka_has_can_be_hashed(sink, column, key):
    sink.set(mode="upsert", mask={column: "hash"})
    sink.feed(Record(TOPIC, key(text), {"v": "old"}) for text in (SECRET, "gone"))
    sink.feed(Record(TOPIC, key(SECRET), {"v": "new"}), Record(TOPIC, key("gone"), None))
    assert sink.rows(by=column) == [{column: hashed(SECRET), "v": "new"}]


@pytest.mark.usefixtures("people")
def test_rows_without_a_key_are_found_by_their_masked_values(sink):
    table = Table({"email": STRING, "name": STRING}, key=())
    sink.set(mask={"email": "hash", "name": "redact"})
    sink.feed(table.insert(email=email, name="Ann") for email in "aab")
    sink.feed(table.delete(email="a", name="Ann"), table.update({"email": "b", "name": "Ann"}, email="c", name="Cy"))
    assert sink.rows(by="email") == [{"email": email, "name": "***"} for email in sorted(map(hashed, "ac"))]


def test_hashed_columns_join_across_tables_and_types(sink, people, duckdb):
    orders = Table({"customer": STRING}, name="other")
    sink.set(mask={"id": "hash"})
    sink.set(OTHER, mask={"customer": "hash"})
    sink.feed(people.insert(id=42, v="Ann"), people.insert(id=43, v="Bob"), orders.insert(id=7, customer="42"))
    query = "SELECT b.id, a.v FROM iceberg_scan(?) a JOIN iceberg_scan(?) b ON a.id = b.customer"
    assert duckdb.execute(query, [sink.locations()[name] for name in (ITEMS, OTHER)]).fetchall() == [(7, "Ann")]


def test_a_placeholder_is_not_masked_but_filled(sink, people, steps):
    sink.set(mask={"email": "hash", "v": "redact"})
    steps(people.insert(id=1, email=SECRET, v="large"), people.update(id=1, email=PLACEHOLDER, n=2, v=PLACEHOLDER))
    assert sink.rows() == [{"id": 1, "email": hashed(SECRET), "n": 2, "v": "***"}]


def test_the_default_masks_and_a_tables_own_add_up(sink, people):
    sink.configure(defaults={"mask": {"email": "hash", "n": "null"}})
    sink.set(mask={"v": "redact", "n": "none"})
    row = {"id": 1, "email": SECRET, "n": 7, "v": "a"}
    sink.feed(people.insert(**row), Table(people.columns, name="other").insert(**row))
    assert sink.rows() == [row | {"email": hashed(SECRET), "v": "***"}]
    assert sink.rows(OTHER) == [row | {"email": hashed(SECRET), "n": None}]


def test_the_secret_may_come_from_the_environment_and_is_not_stored(sink, people):
    secret = "another secret, in UTF-8: ü"
    sink.frazil.env["MASKING_SECRET"] = secret
    sink.configure(masking={"secret": "${env:MASKING_SECRET}"})
    sink.set(mask={"email": "hash"})
    log = sink.feed(people.insert(id=1, email=SECRET))
    assert sink.column("email") == {1: hashed(SECRET, secret)}
    assert secret not in log
    assert not holders(sink.frazil, "another secret")


def test_a_hash_needs_a_secret(sink, source):
    sink.set(mask={"v": "hash"})
    assert_refused(sink, source.insert(id=1, v=SECRET), "masking.secret")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mask": {"email": "scramble"}}, ["scramble", "redact"]),
        ({"mask": {"emial": "hash"}}, ["emial", "email"]),
        ({"mask": {"id": "redact"}}, ["id", "key"]),
        ({"mask": {"id": "null"}}, ["id", "key"]),
        ({"mask": {"n": "hash"}, "order_by": "n"}, ["order_by"]),
    ],
    ids=["an unknown mask", "a misspelt column", "a redacted key", "a null key", "order_by"],
)
def test_a_mask_that_cannot_hold_is_refused(sink, people, settings, words):
    sink.set(**settings)
    assert_refused(sink, people.insert(id=1, email=SECRET, n=1), "mask", *words)


@pytest.mark.parametrize(
    ("remedy", "stored"),
    [({"renamed": {"email": "address"}}, hashed(SECRET)), ({"mask": {"address": "none"}}, SECRET)],
    ids=["renamed", "a mask of its own"],
)
@pytest.mark.parametrize("schemas", [True, False], ids=["schemas", "schemaless"])
def test_a_column_that_may_be_a_masked_ones_new_name_stops_the_table(sink, people, schemas, remedy, stored):
    people.schemas = schemas
    sink.set(mask={"email": "hash"})
    sink.feed(people.insert(id=1, email=SECRET))
    people.columns = {"id": INT, "address": STRING, "n": INT, "v": STRING}
    assert_mentions(sink.feed(people.insert(id=2, address=SECRET), status=1), "email", "address", "renamed")
    assert not holders(sink.frazil)
    sink.set(**remedy)
    sink.feed()
    assert sink.column("address")[2] == stored
