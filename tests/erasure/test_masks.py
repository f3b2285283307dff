"""A masked column's clear value reaches no file and no log."""

import dataclasses
import struct

import pytest

from bed.frazil import FORMATS
from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions
from bed.stream import schemas
from bed.stream.debezium import PLACEHOLDER, Table
from bed.stream.dump import Record
from bed.stream.schemas import INT, LONG, STRING
from bed.tables.files import holders
from bed.tables.lake import Lake
from bed.tables.stored import Stored
from erasure.people import (
    ALL_EMAILS,
    ANN,
    EMAIL,
    EMAILS,
    KEY,
    MASKING_SECRET,
    MODES,
    OLD_ANN,
    OLD_EMAIL,
    OTHERS,
    bad_records,
    changes,
    erase,
    every_row,
    fill,
    hashed,
    mask,
    other,
    people_table,
    use_secret,
    verify,
)
from erasure.tiers import full_except
from erasure.traces import assert_nowhere, assert_stored

TOPIC = "shop.public.items"
MASKS = {"hash": hashed, "redact": lambda _: "***", "null": lambda _: None}


def masked(rows, kind="hash"):
    return [row | {"email": MASKS[kind](row["email"])} for row in rows]


def assert_refused(sink, records, *words):
    assert_mentions(sink.feed(records, status=2), *words)
    assert_nowhere(sink.frazil, *EMAILS)


def test_without_a_mask_the_search_finds_the_value_in_each_kind_of_file(sink, people, items):
    sink.set(publish=["delta", "hudi"])
    fill(sink, people)
    for email in EMAILS:
        found = holders(sink.frazil, email)
        assert {path.suffix for path in found & items.named()} >= {".parquet", ".avro"}
        assert found & items.changelog().paths()
        assert {path.parent.name for path in found} >= {"_delta_log", "hudi"}


@pytest.mark.parametrize("kind", MASKS)
def test_with_a_mask_it_finds_the_value_nowhere(sink, people, kind):
    sink.set(publish=["delta", "hudi"])
    mask(sink, email=kind)
    sink.write(people.insert(id=0, email=None, v="a"))
    fill(sink, people)
    assert sink.rows() == [{"id": 0, "email": None, "v": "a"}, *masked([*OTHERS, ANN], kind)]
    lake = Lake(sink.frazil, ITEMS)
    lake.assert_delta()
    lake.assert_hudi()
    verify(sink)
    assert_nowhere(sink.frazil, *ALL_EMAILS)


@dataclasses.dataclass
class Typed:
    """`hashed_as` is what `hash` takes of the value, and `stored` how it would show in rows and in bounds."""

    schema: dict
    type: str
    sent: object
    hashed_as: str | bytes
    stored: tuple


NUMBER, AMOUNT, SCORE, MICROS = 8_642_097_531_864, "97531864208.64", 86420.97531, 1_234_567_890_123_456
PHOTO = b"\xffhidden\x00face"
TYPED = {
    "number": Typed(LONG, "long", NUMBER, str(NUMBER), (NUMBER,)),
    "amount": Typed(
        schemas.decimal(16, 2),
        "decimal(16, 2)",
        schemas.unscaled(AMOUNT),
        AMOUNT,
        (AMOUNT, int(AMOUNT.replace(".", "")).to_bytes(6)),
    ),
    "score": Typed(schemas.DOUBLE, "double", SCORE, str(SCORE), (str(SCORE), struct.pack("<d", SCORE))),
    "seen": Typed(
        schemas.temporal("MicroTimestamp"),
        "timestamp",
        MICROS,
        "2009-02-13T23:31:30.123456",
        ("23:31:30.123456", MICROS),
    ),
    "photo": Typed(schemas.BYTES, "binary", schemas.b64(PHOTO), PHOTO, (PHOTO,)),
    "address": Typed(
        schemas.struct({"city": STRING}, "Address"),
        "struct<city: string>",
        {"city": "Hiddenville"},
        '{"city":"Hiddenville"}',
        ("Hiddenville",),
    ),
    "labels": Typed(schemas.array(STRING), "list<string>", ["hiddenlabel"], '["hiddenlabel"]', ("hiddenlabel",)),
}
TYPED_VALUES = [value for column in TYPED.values() for value in column.stored]


def feed_typed(sink):
    table = Table({name: column.schema for name, column in TYPED.items()})
    row = {name: column.sent for name, column in TYPED.items()}
    sink.feed(table.insert(id=1, **row), table.insert(id=2, **row), table.delete(id=2, **row))


def test_without_a_mask_the_search_finds_a_value_of_each_type(sink):
    feed_typed(sink)
    assert_stored(sink.frazil, *TYPED_VALUES)


@pytest.mark.parametrize("kind", MASKS)
def test_columns_that_are_not_text(sink, kind):
    mask(sink, **dict.fromkeys(TYPED, kind))
    feed_typed(sink)
    assert_nowhere(sink.frazil, *TYPED_VALUES)
    assert sink.rows() == [{"id": 1} | {name: MASKS[kind](column.hashed_as) for name, column in TYPED.items()}]
    types = {name: column.type if kind == "null" else "string" for name, column in TYPED.items()}
    assert sink.types() == {"id": "int"} | types


@pytest.mark.parametrize("encoding", ["schemaless", "avro", "flattened", "plain"])
def test_each_kind_of_record(sink, people, request, encoding):
    mask(sink, email="hash")
    if encoding == "avro":
        request.getfixturevalue("avro")
    people.schemas = encoding != "schemaless"
    rows = [OLD_ANN, *OTHERS, ANN]
    if encoding == "flattened":
        sink.feed(people.flattened(row) for row in rows)
    elif encoding == "plain":
        sink.set(key=["id"])
        sink.feed(Record(TOPIC, None, row) for row in rows)
    else:
        fill(sink, people)
    assert_nowhere(sink.frazil, *ALL_EMAILS)
    assert sink.rows() == masked([*OTHERS, ANN])


@pytest.mark.parametrize(
    ("mode", "emails"),
    [
        ("append", [*ALL_EMAILS, other(1)["email"], other(3)["email"]]),
        ("keyless", [row["email"] for row in (*OTHERS, ANN)]),
        ("scd2", [*ALL_EMAILS, other(1)["email"]]),
        ("soft deletes", [row["email"] for row in (*OTHERS, other(3), ANN)]),
    ],
    ids=["append", "keyless", "scd2", "soft deletes"],
)
def test_each_kind_of_table(sink, people, mode, emails):
    sink.set(**MODES[mode])
    mask(sink, email="hash")
    fill(sink, people)
    assert sorted(sink.arrow()["email"].to_pylist()) == sorted(map(hashed, emails))
    verify(sink)
    assert_nowhere(sink.frazil, *ALL_EMAILS)


def test_a_table_may_be_partitioned_by_the_hash(sink, people, items):
    sink.set(partition_by=["email"])
    mask(sink, email="hash")
    fill(sink, people)
    assert_nowhere(sink.frazil, *ALL_EMAILS)
    assert {"email": hashed(EMAIL)} in [file["partition"] for file in items.files()]


def test_a_toast_placeholder_keeps_the_hash(sink, people):
    mask(sink, email="hash")
    sink.feed(people.insert(**ANN))
    sink.feed(people.update(id=KEY, email=PLACEHOLDER, v="c"))
    assert sink.rows() == masked([ANN | {"v": "c"}])


@pytest.mark.parametrize("deletes", full_except(FORMATS, "position", "equality"))
def test_a_hashed_key(sink, deletes):
    """The clear key is also in the Kafka key, in the tombstone and in the headers of a key change."""
    sink.set(deletes=deletes)
    mask(sink, email="hash")
    people = people_table(key=("email",))
    sink.feed(people.insert(**row) for row in (OLD_ANN, other(1), other(2), other(3)))
    sink.feed(people.change_key(OLD_ANN, **ANN), people.update(**other(1, "b")), people.delete(**other(3)))
    assert sink.rows() == masked([*OTHERS, ANN])
    verify(sink)
    assert_nowhere(sink.frazil, *ALL_EMAILS)


def test_a_tombstone_alone_finds_its_row_by_a_hashed_number(sink, people):
    mask(sink, id="hash")
    sink.feed(people.insert(**ANN), people.insert(**other(1)))
    _, tombstone = people.delete(**ANN)
    sink.feed(tombstone)
    assert sink.rows() == [other(1) | {"id": hashed("1")}]
    assert_nowhere(sink.frazil, KEY)


def test_the_keys_of_rows_that_a_filter_leaves_out_are_hashed_too(sink):
    sink.set(where="email LIKE 'm%'")
    mask(sink, email="hash")
    people = people_table(key=("email",))
    sink.feed(people.insert(**row) for row in (OLD_ANN, ANN, *OTHERS))
    sink.feed(people.delete(**OLD_ANN))
    assert sink.rows() == masked(OTHERS)
    assert_nowhere(sink.frazil, *ALL_EMAILS)


@pytest.mark.parametrize("settings", [{"key": ["id"]}, {"mode": "append"}], ids=["another key", "append"])
def test_a_field_of_the_kafka_key_that_is_not_the_tables_key(sink, settings):
    sink.set(**settings)
    mask(sink, email="redact")
    people = people_table(key=("email",))
    sink.feed(people.insert(**ANN), people.insert(**other(1)), people.delete(**other(1)))
    assert_nowhere(sink.frazil, *ALL_EMAILS)
    assert set(sink.arrow()["email"].to_pylist()) == {"***"}


@pytest.mark.parametrize("kind", ["redact", "null"])
def test_a_key_takes_no_other_mask(sink, kind):
    mask(sink, email=kind)
    assert_refused(sink, people_table(key=("email",)).insert(**ANN), "mask", "email", "key")


def test_order_by_takes_no_mask(sink, people):
    sink.set(order_by="email")
    mask(sink, email="hash")
    assert_refused(sink, people.insert(**ANN), "mask", "order_by")


def test_a_single_kafka_key_that_equals_a_masked_value_is_refused(sink):
    sink.set(mode="upsert")
    mask(sink, email="hash")
    assert_refused(sink, Record(TOPIC, EMAIL.encode(), {"email": EMAIL, "v": "a"}), "_key")


@pytest.mark.parametrize("value", ["key_text", "field:after.email"])
def test_an_added_column_that_would_copy_the_value_is_refused(sink, value):
    sink.set(mode="append", layout={"rows": "unwrapped", "added": [f"copy = {value}"]})
    mask(sink, email="hash")
    assert_refused(sink, people_table(key=("email",)).insert(**ANN), "copy")


def test_tables_are_not_named_after_a_masked_value(sink, people):
    use_secret(sink)
    sink.configure(routing={"field": "v", "table": "people.of_{value}"}, defaults={"mask": {"v": "hash"}})
    assert_mentions(sink.feed(people.insert(id=1, v="hiddentenant"), status=2), "mask", "field")
    assert_nowhere(sink.frazil, "hiddentenant")


@pytest.mark.parametrize("place", ["default", "own"])
@pytest.mark.parametrize("name", ["emial", "Email"])
def test_a_misspelt_mask_is_refused(sink, people, place, name):
    use_secret(sink)
    rule = {"mask": {name: "hash"}}
    sink.configure(**{"defaults": rule} if place == "default" else {"tables": {ITEMS: rule}})
    assert_refused(sink, people.insert(**ANN), "mask", name, "email")
    done = sink.frazil.call("check", "--from-file", sink.dump, status=1)
    assert_mentions(done.stdout + done.stderr, name)
    assert_nowhere(sink.frazil, EMAIL)


def test_a_misspelt_kind_of_mask_is_refused(sink, people):
    mask(sink, email="hsah")
    assert_refused(sink, people.insert(**ANN), "mask", "hash")


def test_a_mask_under_the_topics_name_is_refused(sink, people):
    mask(sink, TOPIC, email="hash")
    assert_refused(sink, people.insert(**ANN), TOPIC)


def test_default_masks_and_a_tables_own_add_up(sink, people):
    sink.configure(defaults={"mask": {"email": "hash"}})
    mask(sink, v="redact")
    sink.feed(people.insert(**ANN | {"v": OLD_EMAIL}))
    assert_nowhere(sink.frazil, *EMAILS)
    assert sink.rows() == masked([ANN | {"v": "***"}])


def renamed_insert(people):
    """The source renames `email` to `address`."""
    people.columns = {"id": LONG, "address": STRING, "v": STRING}
    return people.insert(id=KEY, address=EMAIL, v="a")


@pytest.mark.parametrize("name", ["email", "address"])
def test_both_names_of_a_renamed_column_are_masked(sink, people, name):
    sink.set(renamed={"email": "address"})
    mask(sink, **{name: "hash"})
    sink.feed(people.insert(id=1, email=OLD_EMAIL, v="a"), renamed_insert(people))
    assert_nowhere(sink.frazil, *EMAILS)
    assert sink.column("address") == {1: hashed(OLD_EMAIL), KEY: hashed(EMAIL)}


@pytest.mark.parametrize(
    ("remedy", "has_schemas", "in_one_run"),
    [("renamed", True, False), ("renamed", False, True), ("mask", True, True), ("mask", False, False)],
)
def test_a_rename_that_nobody_announced_stops_the_table(sink, remedy, has_schemas, in_one_run):
    mask(sink, email="hash")
    people = people_table(schemas=has_schemas)
    (sink.write if in_one_run else sink.feed)(people.insert(id=1, email=OLD_EMAIL, v="a"))
    assert_mentions(sink.feed(renamed_insert(people), status=1), "email", "address", "renamed")
    sink.feed(status=1)
    assert_nowhere(sink.frazil, *EMAILS)

    sink.set(**{"renamed": {"email": "address"}} if remedy == "renamed" else {"mask": {"address": "hash"}})
    sink.feed()
    assert_nowhere(sink.frazil, *EMAILS)
    assert sink.column("address")[KEY] == hashed(EMAIL)


@pytest.mark.parametrize("has_schemas", [True, False])
@pytest.mark.parametrize("settings", [{}, {"key": []}, {"mode": "append"}], ids=["keyed", "keyless", "append"])
def test_a_rename_that_a_delete_shows_first_stops_the_table(sink, settings, has_schemas):
    mask(sink, email="hash")
    sink.set(**settings)
    people = people_table(schemas=has_schemas)
    sink.feed(people.insert(**ANN))
    people.columns = {"id": LONG, "address": STRING, "v": STRING}
    sink.feed(people.delete(id=KEY, address=EMAIL, v="b"), status=None)
    assert_nowhere(sink.frazil, *EMAILS)
    assert_mentions(sink.feed(people.insert(id=KEY, address=EMAIL, v="b"), status=1), "address", "renamed")
    assert_nowhere(sink.frazil, *EMAILS)


@pytest.mark.parametrize("rule", [{"mask": {"email": "hash"}}, {"exclude": ["email"]}], ids=["masked", "excluded"])
def test_a_computed_column_that_reads_a_hidden_one_needs_a_mask(sink, people, rule):
    use_secret(sink)
    sink.set(compute={"contact": "concat('to ', email)"}, **rule)
    assert_refused(sink, people.insert(**ANN), "contact", "mask")


def test_computed_columns_read_the_clear_value_and_store_their_masks(sink, people):
    sink.set(compute={"domain": "split_part(email, '@', 2)", "shouted": "upper(email)"})
    mask(sink, email="null", domain="none", shouted="hash")
    fill(sink, people)
    assert_nowhere(sink.frazil, *ALL_EMAILS, *map(str.upper, ALL_EMAILS))
    assert sink.rows()[-1] == ANN | {"email": None, "domain": "hidden.org", "shouted": hashed(EMAIL.upper())}


@pytest.mark.parametrize(
    "rule",
    [{"where": "CAST(email AS INT) > 0"}, {"compute": {"n": "to_date(email)"}, "mask": {"n": "none"}}],
    ids=["filter", "computed column"],
)
def test_an_expression_that_fails_does_not_quote_the_value(sink, people, rule):
    sink.set(**rule)
    mask(sink, email="hash")
    assert_mentions(sink.feed(people.insert(**ANN), status=1), "offset 0")
    assert sink.frazil.call("check", "--from-file", sink.dump, status=None).returncode in (1, 2)
    sink.frazil.call("status", "--json", status=None)
    assert_nowhere(sink.frazil, EMAIL)


def test_without_a_mask_the_search_finds_the_value_in_the_dead_letters(sink, people):
    sink.configure(errors={"tolerance": "all"})
    sink.feed(people.insert(**other(1)), bad_records(people))
    assert holders(sink.frazil, EMAIL) & Stored(sink.frazil, DEAD_LETTERS).paths()


def test_dead_letters_keep_only_the_place_the_time_and_the_cause(sink, people):
    sink.configure(errors={"tolerance": "all"})
    mask(sink, email="hash")
    bad, foreign = bad_records(people), Record("shop.public.other", b"key", b"{broken")
    sink.feed(people.insert(**other(1)), bad, Table(name="other").insert(id=1), foreign)
    assert_nowhere(sink.frazil, EMAIL)
    *blank, whole = sink.rows(DEAD_LETTERS, by="topic offset")
    assert [(row["topic"], row["offset"]) for row in blank] == [(TOPIC, 1), (TOPIC, 2)]
    for row in blank:
        assert (row["key"], row["value"], row["headers"] or None) == (None, None, None)
        assert row["timestamp"].timestamp() == bad[0].timestamp / 1000
        assert row["cause"]
    assert (whole["key"], whole["value"]) == (foreign.key, foreign.value)


@pytest.mark.parametrize("tolerance", ["none", "all"])
def test_a_masked_value_that_does_not_fit_its_type_is_not_quoted(sink, tolerance):
    sink.configure(errors={"tolerance": tolerance})
    mask(sink, pin="hash")
    table = Table({"pin": INT})
    sink.feed(table.insert(id=1, pin=1), table.insert(id=2, pin=EMAIL), status=int(tolerance == "none"))
    assert_nowhere(sink.frazil, EMAIL)
    assert sink.column("pin") == {1: hashed("1")}


def test_beside_a_clear_table_of_the_same_topic_only_that_one_has_the_value(sink, people):
    sink.configure(errors={"tolerance": "all"})
    for table in "shop.clear", "shop.masked":
        sink.set(table, topics=[TOPIC])
    mask(sink, "shop.masked", email="hash")
    # Enough records for the tables to share their decoding.
    more = [other(id) for id in range(10, 100)]
    sink.feed([people.insert(**row) for row in more], changes(people), bad_records(people))
    rows = [*OTHERS, *more, ANN]
    assert (sink.rows("shop.clear"), sink.rows("shop.masked")) == (rows, masked(rows))
    clear = Stored(sink.frazil, "shop.clear")
    assert {path.parents[1] for path in holders(sink.frazil, *EMAILS)} == {clear.root(), clear.changelog().root()}
    assert {row["value"] for row in every_row(sink, DEAD_LETTERS)} == {None}


def test_a_hash_without_a_secret_is_refused(sink, people):
    sink.set(mask={"email": "hash"})
    assert_refused(sink, people.insert(**ANN), "masking.secret")


def test_a_stored_mask_holds_once_its_line_is_gone(sink, people):
    mask(sink, email="hash")
    first, second = changes(people)
    sink.feed(first)
    sink.frazil.settings = {}
    assert sink.frazil.run("--from-file", sink.write(second), status=None).returncode in (1, 2)
    assert_nowhere(sink.frazil, *ALL_EMAILS)

    use_secret(sink)
    sink.configure(errors={"tolerance": "all"})
    sink.feed(bad_records(people))
    assert_nowhere(sink.frazil, *ALL_EMAILS)
    assert sink.rows() == masked([*OTHERS, ANN])


@pytest.mark.parametrize("given_in", ["the environment", "the file"])
def test_the_secret_is_neither_stored_nor_printed(sink, given_in):
    mask(sink, email="hash")
    if given_in == "the file":
        sink.configure(masking={"secret": MASKING_SECRET})
    people = people_table(key=("email",))
    sink.feed(people.insert(**row) for row in (*OTHERS, ANN))
    assert sink.rows() == masked([*OTHERS, ANN])
    for command in ("check", "--from-file", sink.dump), ("status", "--json"), ("history", ITEMS, "--json"):
        sink.frazil.call(*command)
    assert MASKING_SECRET not in erase(sink, f"email = '{EMAIL}'")

    another = MASKING_SECRET[::-1]
    use_secret(sink, another)
    assert_mentions(sink.feed(people.insert(**other(4)), status=1), "secret")
    assert_nowhere(sink.frazil, MASKING_SECRET, another)
