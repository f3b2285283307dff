"""`erase` leaves its rows' values nowhere, and all other rows as they were."""

import re
import shutil
import uuid

import pytest

from bed import readers
from bed.frazil import FORMATS
from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions, rebuild
from bed.readers import engines
from bed.stream.debezium import Table
from bed.stream.dump import Record
from bed.stream.transactions import TOPIC as TRANSACTIONS
from bed.stream.transactions import transaction
from bed.tables.files import contents, holders, table_files
from bed.tables.lake import Lake
from bed.tables.stored import DATA, DAY, EQUALITY_DELETES, Stored
from erasure.people import (
    ALL_EMAILS,
    ANN,
    BY_EMAIL,
    BY_KEY,
    EMAIL,
    EMAILS,
    KEY,
    MODES,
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
    verify,
)
from erasure.tiers import full
from erasure.traces import assert_nowhere, assert_stored


def assert_erased(sink, people):
    """Also lets the table go on, with changes to rows whose files the erasure wrote again."""
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert sink.rows() == OTHERS
    sink.feed(people.delete(**other(1, "b")), people.update(other(2), **other(2, "c")))
    assert sink.rows() == [other(2, "c")]
    verify(sink)
    assert_nowhere(sink.frazil, KEY, *EMAILS)


def stored_state(sink):
    return sink.locations(), table_files(sink.frazil), contents(sink.frazil.state_dir)


@pytest.mark.parametrize("deletes", FORMATS)
def test_the_search_finds_the_row_before_and_nowhere_after(sink, people, items, deletes):
    sink.configure(defaults={"deletes": deletes}, history={"max_age": "365 days"})
    fill(sink, people)
    assert readers.delete_formats(items.location()) == {deletes} - {"rewrite"}
    for value in KEY, *EMAILS:
        found = holders(sink.frazil, value)
        assert {path.suffix for path in found & items.named()} >= {".parquet", ".avro"}
        assert found & items.changelog().paths()
    assert bool(holders(sink.frazil, KEY) & items.paths(EQUALITY_DELETES)) == (deletes == "equality")
    offsets, table_id = sink.offsets(), items.metadata()["table-uuid"]

    erase(sink)
    assert (sink.offsets(), items.metadata()["table-uuid"]) == (offsets, table_id)
    assert items.named() <= items.on_disk()
    assert_erased(sink, people)


@pytest.mark.parametrize(
    "settings",
    [
        {"partition_by": ["email"]},
        {"partition_by": ["id"], "deletes": "rewrite"},
        {"maintenance": {"expire": False, "orphans": False, "trim": False}},
        {"maintenance": {"compact": True}, "sort_by": ["email"]},
        full({"partition_by": ["email"], "deletes": "vector"}),
        full({"partition_by": ["email"], "deletes": "equality"}),
        full({"partition_by": ["truncate(15, email)", "bucket(2, id)"]}),
        full({"properties": {"write.metadata.metrics.default": "full", "commit.manifest-merge.enabled": "false"}}),
    ],
    ids=lambda settings: re.sub(r"\W+", " ", str(settings)).strip(),
)
def test_other_settings(sink, people, settings):
    sink.set(**settings)
    fill(sink, people)
    erase(sink)
    assert_erased(sink, people)


def test_a_partition_of_an_earlier_spec(sink, people):
    sink.set(partition_by=["email"])
    first, second = changes(people)
    sink.feed(first)
    sink.set(partition_by=[])
    sink.feed(second)
    erase(sink)
    assert_erased(sink, people)


@pytest.mark.parametrize("mode", ["append", "keyless", "scd2", "soft deletes"])
def test_each_kind_of_table(sink, people, mode):
    sink.set(**MODES[mode])
    fill(sink, people)
    before = every_row(sink)
    assert_stored(sink.frazil, KEY, *EMAILS)
    erase(sink)
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert every_row(sink) == [row for row in before if row["id"] != KEY]
    verify(sink)


def test_the_other_keys_events_stay_in_the_changelog(sink, people, items):
    fill(sink, people)
    changelog = items.changelog().name
    before = sink.rows(changelog, "_frazil_offset")
    erase(sink)
    kept = [row for row in sink.rows(changelog, "_frazil_offset") if row["id"]]
    assert kept == [row for row in before if row["id"] != KEY]


@pytest.mark.parametrize("where", [BY_KEY, BY_EMAIL], ids=["by key", "by a stored version"])
@pytest.mark.parametrize("deletes", ["position", "equality", full("vector"), full("rewrite")])
def test_a_row_that_the_source_has_deleted(sink, people, deletes, where):
    sink.set(deletes=deletes)
    fill(sink, people)
    sink.feed(people.delete(**ANN))
    assert_stored(sink.frazil, KEY, *EMAILS)
    erase(sink, where)
    assert_erased(sink, people)


@pytest.mark.parametrize("mode", ["scd2", "soft deletes", full("append"), full("keyless")])
def test_a_deleted_row_in_each_kind_of_table(sink, people, mode):
    sink.set(**MODES[mode])
    fill(sink, people)
    sink.feed(people.delete(**ANN))
    before = every_row(sink)
    erase(sink)
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert every_row(sink) == [row for row in before if row["id"] != KEY]


def test_a_deleted_row_that_only_older_snapshots_have(sink, people, items):
    sink.set(deletes="rewrite")
    fill(sink, people)
    sink.feed(people.delete(**ANN))
    items.maintain("--set=changelog.retention=0s")
    found = holders(sink.frazil, KEY)
    assert found
    assert not found & (items.paths() | items.changelog().paths())
    erase(sink, f"id > {KEY - 1}")
    assert_erased(sink, people)


def test_a_row_that_only_the_changelog_has(sink, people, items):
    sink.write(people.insert(**row) for row in OTHERS)
    sink.feed(people.insert(**ANN), people.delete(**ANN))
    assert holders(sink.frazil, EMAIL) & items.changelog().paths()
    erase(sink)
    assert_erased(sink, people)


def test_a_truncated_row(sink, people):
    fill(sink, people)
    sink.feed(people.truncate(), [people.insert(**row) for row in OTHERS])
    erase(sink)
    assert_erased(sink, people)


@pytest.mark.parametrize("mode", ["upsert", "scd2"])
def test_a_filter_on_another_column_takes_all_versions_of_the_key(sink, people, mode):
    sink.set(**MODES[mode])
    fill(sink, people)
    before = every_row(sink)
    erase(sink, "email LIKE 'ann@%' AND v = 'b'")
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert every_row(sink) == [row for row in before if row["id"] != KEY]


@pytest.mark.parametrize("mode", ["upsert", "scd2"])
def test_a_key_of_which_only_an_earlier_version_matches_stays(sink, people, mode):
    sink.set(**MODES[mode])
    fill(sink, people)
    before = every_row(sink)
    assert re.search("earlier|older", erase(sink, f"email = '{OLD_EMAIL}'"))
    assert every_row(sink) == before
    rebuild(sink, "--accept-loss")
    assert every_row(sink) == before


@pytest.mark.parametrize("mode", ["scd2", "soft deletes"])
def test_the_made_up_old_row_of_a_delete_matches_nothing(sink, people, mode):
    sink.set(**MODES[mode])
    sink.feed(people.insert(**other(1)))
    sink.feed(people.delete(id=1))
    before = every_row(sink)
    erase(sink, "email IS NULL")
    assert every_row(sink) == before != []


def test_without_a_key_a_computed_column_names_no_rows(sink, people):
    sink.set(mode="append", compute={"loud": "upper(email)"})
    fill(sink, people)
    assert_mentions(erase(sink, f"loud = '{EMAIL.upper()}'", status=2), "computed")


def test_in_append_mode_only_the_rows_that_match_go(sink, people):
    sink.set(mode="append")
    fill(sink, people)
    before = every_row(sink)
    erase(sink, f"email = '{OLD_EMAIL}'")
    assert_nowhere(sink.frazil, OLD_EMAIL)
    assert every_row(sink) == [row for row in before if row["email"] != OLD_EMAIL]


def test_without_a_key_all_equal_rows_go(sink):
    people = people_table(key=())
    sink.feed(people.insert(**row) for row in (ANN, ANN, other(1), other(1)))
    erase(sink, BY_EMAIL)
    assert_nowhere(sink.frazil, KEY, EMAIL)
    assert sink.rows() == [other(1), other(1)]


def test_a_row_for_which_the_filter_is_null_stays(sink, people):
    nameless = {"id": 0, "email": None, "v": "a"}
    sink.write(people.insert(**nameless))
    fill(sink, people)
    erase(sink, "email NOT LIKE 'm%'")
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert sink.rows() == [nameless, *OTHERS]


def test_a_part_of_a_key_of_two_columns(sink):
    people = people_table(key=("id", "v"))
    sink.feed(people.insert(**row) for row in (ANN, ANN | {"email": OLD_EMAIL, "v": "a"}, *OTHERS))
    sink.feed(people.delete(**ANN))
    erase(sink)
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    assert sink.rows() == OTHERS


def test_all_rows(sink, people):
    fill(sink, people)
    erase(sink, f"id IN (1, 2, 3, {KEY})")
    assert_nowhere(sink.frazil, KEY, *ALL_EMAILS)
    assert sink.rows() == []
    sink.feed(people.insert(**other(4)))
    assert sink.rows() == [other(4)]
    verify(sink)


@pytest.mark.parametrize(
    ("key", "where"),
    [("email", f"email IN {EMAILS}"), ("id", BY_EMAIL)],
    ids=["the key, by IN", "another column, by ="],
)
def test_a_hashed_column_is_compared_with_clear_values(sink, key, where):
    mask(sink, email="hash")
    people = people_table(key=(key,))
    sink.feed(people.insert(**row) for row in (ANN | {"email": OLD_EMAIL}, *OTHERS))
    sink.feed(people.update(**ANN) if key == "id" else people.change_key(ANN | {"email": OLD_EMAIL}, **ANN))
    # The start of a hash is what the bounds hold.
    starts = [hashed(email)[:15] for email in EMAILS]
    assert_stored(sink.frazil, *starts)
    erase(sink, where)
    assert_nowhere(sink.frazil, KEY, *EMAILS, *starts)
    assert sink.column("email") == {row["id"]: hashed(row["email"]) for row in OTHERS}
    verify(sink)


@pytest.mark.parametrize("where", ["id = 99", "email = 'nobody@shown.org'"], ids=["a key", "another column"])
def test_where_no_file_has_the_rows_the_history_stays(sink, people, items, where):
    fill(sink, people)
    ids, named = items.ids(), items.named()
    erase(sink, where)
    assert set(items.ids()) >= set(ids)
    assert items.on_disk() >= named
    assert sink.rows() == [*OTHERS, ANN]


def test_a_second_erasure_keeps_the_first(sink, people, items):
    sink.write(people.insert(**other(4)))
    fill(sink, people)
    erase(sink)
    ids = items.ids()
    erase(sink)
    assert set(items.ids()) >= set(ids)
    erase(sink, "id = 4")
    rebuild(sink, "--accept-loss")
    assert_nowhere(sink.frazil, other(4)["email"])
    assert_erased(sink, people)


def test_the_daily_tags_go(sink, people, items):
    sink.set(history={"daily_tags": 30})
    fill(sink, people)
    items.set_ages(*(days * DAY for days in range(len(items.ids()), 0, -1)))
    items.maintain()
    assert len(items.metadata()["refs"]) > 1
    erase(sink)
    assert_erased(sink, people)


def test_another_tag_goes_only_if_it_has_the_rows(sink, people, items):
    sink.feed(people.insert(**other(4)))
    items.set_ref("before", "tag", first := items.ids()[-1])
    items.set_ref("draft", "branch", first)
    sink.write(people.delete(**other(4)))
    fill(sink, people)
    items.set_ref("audit", "tag", items.ids()[-1])
    assert_mentions(erase(sink), "audit")
    assert items.metadata()["refs"].keys() == {"main", "before", "draft"}
    assert readers.read_pyiceberg(items.location(), first).to_pylist() == [other(4)]
    assert_erased(sink, people)


def test_a_tag_goes_whose_files_have_the_row_though_its_readers_do_not_see_it(sink, people, items):
    fill(sink, people)
    sink.feed(people.delete(**ANN))
    items.set_ref("audit", "tag", items.ids()[-1])
    erase(sink)
    assert_erased(sink, people)


@pytest.mark.parametrize("obstacle", ["draft", "gc.enabled"])
def test_it_is_refused_beside_a_branch_with_the_rows_and_where_files_may_not_be_deleted(sink, people, items, obstacle):
    fill(sink, people)
    if obstacle == "draft":
        items.set_ref("draft", "branch", items.ids()[0])
    else:
        items.set_properties({"gc.enabled": "false"})
    before = sink.locations(), table_files(sink.frazil)
    assert_mentions(erase(sink, status=1), obstacle)
    assert (sink.locations(), table_files(sink.frazil)) == before

    with items.editing() as metadata:
        del metadata["refs" if obstacle == "draft" else "properties"][obstacle]
    erase(sink)
    assert_erased(sink, people)


@pytest.mark.parametrize(
    ("settings", "delta_readers"),
    [
        ({"publish": ["delta"]}, ()),
        ({"publish": ["delta", "hudi"]}, ()),
        full({"publish": ["delta"], "deletes": "vector", "partition_by": ["email"]}, engines.DELTA_READERS),
    ],
    ids=["delta", "delta and hudi", "partitioned, with each reader"],
)
def test_published_tables_lose_the_row_and_stay_readable(sink, people, settings, delta_readers):
    sink.set(**settings)
    fill(sink, people)
    # Enough versions for a checkpoint of the Delta log.
    for v in "cdefghijb":
        sink.feed(people.update(**ANN | {"v": v}))
    found = holders(sink.frazil, EMAIL)
    assert {path.suffix for path in found if path.parent.name == "_delta_log"} >= {".json", ".parquet"}
    lake = Lake(sink.frazil, ITEMS)

    def assert_readable():
        lake.assert_delta(*delta_readers)
        if "hudi" in settings["publish"]:
            lake.assert_hudi()

    erase(sink)
    assert_readable()
    assert_erased(sink, people)
    assert_readable()


def test_a_table_that_was_published_once(sink, people):
    sink.set(deletes="rewrite")
    fill(sink, people)
    sink.frazil.call("publish", ITEMS, "--to", "delta,hudi")
    root = Stored(sink.frazil, ITEMS).root()
    assert {path.parent.name for path in holders(sink.frazil, EMAIL)} >= {"_delta_log", "hudi"}
    erase(sink)
    assert readers.rows(engines.read_deltalake(root.as_uri()), "id") == OTHERS
    assert readers.rows(engines.read_hudi((root / "hudi").as_uri()), "id") == OTHERS
    assert_erased(sink, people)


@pytest.mark.parametrize("has_a_row", [True, False], ids=["beside the row", "as its only trace"])
def test_the_dead_letters_of_its_topic_are_blanked(sink, people, has_a_row):
    sink.configure(errors={"tolerance": "all"})
    foreign = Record("shop.public.other", b"key", b"{broken")
    rows = [*OTHERS, ANN] if has_a_row else OTHERS
    sink.feed([people.insert(**row) for row in rows], bad_records(people), Table(name="other").insert(id=1), foreign)
    assert holders(sink.frazil, EMAIL) & Stored(sink.frazil, DEAD_LETTERS).paths()
    before = sink.rows(DEAD_LETTERS, by="topic offset")
    erase(sink)
    assert_nowhere(sink.frazil, KEY, EMAIL)
    after = sink.rows(DEAD_LETTERS, by="topic offset")
    assert [(row["topic"], row["offset"]) for row in after] == [(row["topic"], row["offset"]) for row in before]
    assert [(row["key"], row["value"]) for row in after] == [(None, None), (None, None), (foreign.key, foreign.value)]
    # It meets the bad records again.
    rebuild(sink, "--accept-loss")
    assert_erased(sink, people)


def test_what_killed_runs_left_goes_too(sink, people, items):
    fill(sink, people)
    found, left = holders(sink.frazil, *EMAILS), set()
    for table in items, items.changelog():
        left.add(shutil.copy(min(table.paths(DATA) & found), table.new_data_file()))
    manifest = min(path for path in items.named() & found if path.suffix == ".avro")
    left.add(shutil.copy(manifest, manifest.with_name(f"{uuid.uuid4()}-m0.avro")))
    # The working copy of a `verify` or `rebuild`.
    (refold := sink.frazil.state_dir / "refold-killed").mkdir()
    shutil.copy(sink.frazil.warehouse / "catalog.db", refold)
    left.add(shutil.copy(min(items.paths(DATA) & found), refold / "rows.parquet"))
    assert left <= holders(sink.frazil, *EMAILS)

    erase(sink)
    assert_erased(sink, people)


def test_the_saved_key_index_goes(sink, people, items):
    fill(sink, people)
    # Only a large index is saved.
    many = range(100, 70_100)
    items.write([{"id": id, "email": None, "v": "a"} for id in many])
    sink.feed(people.update(id=id, v="b") for id in many[::500])
    runs = set(sink.frazil.state_dir.glob("index/*/*"))
    assert runs
    assert holders(sink.frazil, KEY)
    erase(sink)
    assert not runs & set(sink.frazil.state_dir.glob("index/*/*"))
    sink.feed(people.update(**other(2, "c")))
    assert sink.arrow().sort_by("id")["id"].to_pylist() == [1, 2, *many]


def test_in_a_group_the_sink_records_a_new_point(sink, people, items):
    sink.configure(transactions={"topics": [TRANSACTIONS]})
    for txid, records in enumerate(changes(people), 700):
        sink.feed(transaction(txid, records))
    assert len(items.metadata()["refs"]) > 1
    erase(sink)
    assert_nowhere(sink.frazil, KEY, *EMAILS)
    sink.feed()
    newest = sink.rows("frazil_internal.points", "point")[-1]
    assert readers.rows(readers.read_pyiceberg(items.location(), newest["snapshot_id"]), "id") == OTHERS
    sink.feed(transaction(702, people.insert(**other(4))))
    assert sink.rows() == [*OTHERS, other(4)]
    assert_nowhere(sink.frazil, KEY, *EMAILS)


def test_it_names_what_it_cannot_reach(sink, people):
    for table in ITEMS, "shop.copy":
        sink.set(table, topics=[people.topic])
    fill(sink, people)
    printed = erase(sink)
    assert_mentions(printed, "Kafka", "bucket", "shop.copy")
    assert not [email for email in ALL_EMAILS if email in printed]
    assert (sink.rows(), sink.rows("shop.copy")) == (OTHERS, [*OTHERS, ANN])
    erase(sink, table="shop.copy")
    assert_erased(sink, people)


def test_a_dry_run_changes_nothing(sink, people, items):
    sink.configure(errors={"tolerance": "all"})
    sink.set(publish=["delta"])
    fill(sink, people)
    sink.feed(bad_records(people))
    items.set_ref("audit", "tag", items.ids()[0])
    before = stored_state(sink)
    assert_mentions(erase(sink, BY_KEY, "--dry-run"), ITEMS, "audit", "Kafka")
    assert stored_state(sink) == before
    rebuild(sink, "--accept-loss")
    assert sink.rows() == [*OTHERS, ANN]


BAD_FILTERS = {
    "empty": "",
    "unfinished": "id =",
    "open quote": "v = 'a",
    "no such column": "emial = 'a'",
    "another case": "ID = 1",
    "not a condition": "id",
    "words after the end": "id = 1 v",
    "a clause after the end": "id > 0 LIMIT 1",
    "two statements": "id = 1; SELECT 1",
    "stray parenthesis": "id = 1) OR (id = 2",
    "no such function": "lenght(v) = 1",
    "random": "random() < 2",
    "the clock": "now() > TIMESTAMP '2000-01-01 00:00:00'",
    "subquery": "id IN (SELECT 1)",
    "aggregate": "count(id) > 0",
    "too deep": "NOT " * 200 + "id = 1",
    "too long a chain": "id = 1" + " + 0" * 3000,
    "too long": f"v <> '{'x' * 17_000}'",
    "a redacted column": "email = '***'",
    "a column that Frazil adds": "_op = 'c'",
}


def test_bad_filters_are_refused_and_change_nothing(sink, people):
    sink.set(metadata_columns=["op"])
    mask(sink, email="redact")
    fill(sink, people)
    before = stored_state(sink)
    done = {name: sink.frazil.call("erase", ITEMS, "--where", text, status=None) for name, text in BAD_FILTERS.items()}
    assert {name: own.returncode for name, own in done.items()} == dict.fromkeys(BAD_FILTERS, 2)
    assert_mentions(done["no such column"].stderr, "emial")
    assert_mentions(done["a redacted column"].stderr, "email", "mask")
    assert_mentions(done["a column that Frazil adds"].stderr, "_op")
    assert_mentions(sink.frazil.call("erase", ITEMS, status=2).stderr, "--where")
    assert stored_state(sink) == before


def test_a_filter_that_fails_on_a_row_changes_nothing_and_quotes_no_value(sink, people):
    fill(sink, people)
    before = stored_state(sink)
    done = sink.frazil.call("erase", ITEMS, "--where", "CAST(email AS INT) = 1", status=None)
    assert done.returncode in (1, 2)
    assert not [email for email in ALL_EMAILS if email in done.stdout + done.stderr]
    assert stored_state(sink) == before
