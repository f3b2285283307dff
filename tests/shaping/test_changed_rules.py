"""A changed filter, computed column, mask or secret stops a filled table, until `rebuild` has made its rows again."""

import contextlib
import sqlite3

import pytest

from bed.jobs.shop import REFUSAL
from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions, rebuild
from bed.process import Process
from bed.readers import read_pyiceberg
from bed.stream.dump import Record
from bed.tables.files import SECRET, holders
from shaping.checks import MASKING_SECRET, TOPIC, assert_verifies, hashed, ids, rebuild_past_rows, versions

REBUILD = f"frazil rebuild {ITEMS}"
ROWS = [{"id": id, "region": region, "n": 10 * id, "v": SECRET} for id, region in enumerate(["EU", "US"] * 2, 1)]
EU, US = {"where": "region = 'EU'"}, {"where": "region = 'US'"}
TWICE, HASH = {"compute": {"more": "n * 2"}}, {"mask": {"v": "hash"}}


def unchanged(row):
    return row


def masking(column, mask=hashed):
    return lambda row: row | {column: mask(row[column])}


# The settings before and after, and what the latter make of a row.
CHANGES = {
    "a new filter": ({}, EU, lambda row: row["region"] == "EU" and row),
    "another filter": (EU, US, lambda row: row["region"] == "US" and row),
    "no more filter": (EU, {"where": ""}, unchanged),
    "a new computed column": ({}, TWICE, lambda row: row | {"more": row["n"] * 2}),
    "another expression and type": (
        TWICE,
        {"compute": {"more": "lower(region)"}},
        lambda row: row | {"more": row["region"].lower()},
    ),
    "one computed column less": (TWICE, {"compute": {"more": ""}}, unchanged),
    "no more computed columns": (TWICE, {"compute": {}}, unchanged),
    "a new mask": ({}, HASH, masking("v")),
    "another mask": (HASH, {"mask": {"v": "redact"}}, masking("v", lambda _: "***")),
    "a mask that makes a number text": ({}, {"mask": {"n": "hash"}}, masking("n")),
    "a mask on the key": ({}, {"mask": {"id": "hash"}}, masking("id")),
    "one mask less on a number": ({"mask": {"n": "hash"}}, {"mask": {"n": "none"}}, unchanged),
    "no more masks": (HASH, {"mask": {}}, unchanged),
}


@pytest.fixture(autouse=True)
def secret(sink):
    sink.configure(masking={"secret": MASKING_SECRET})


def replace_settings(sink, settings):
    """Unlike `Sink.set`, this removes the table's other lines from the file."""
    sink.frazil.settings.pop("tables", None)
    sink.set(**settings)


def fill(sink, source, settings):
    sink.set(**settings)
    sink.feed(source.insert(**row) for row in ROWS[:2])


def values(rows):
    """A column that is no longer computed may stay, as long as it is null."""
    return {row["id"]: {name: value for name, value in row.items() if value is not None} for row in rows}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_stops_the_table_and_a_rebuild_mends_it(sink, regional, change):
    old, new, shape = CHANGES[change]
    fill(sink, regional, old)
    before = sink.rows()
    replace_settings(sink, new)
    assert_mentions(sink.feed(regional.insert(**ROWS[2]), status=1), REBUILD)
    assert sink.rows() == before

    rebuild(sink, "--accept-loss")
    updated = ROWS[0] | {"n": 7}
    sink.feed(regional.insert(**ROWS[3]), regional.update(**updated))
    got = sink.rows()
    want = [shaped for row in [updated, *ROWS[1:]] if (shaped := shape(row))]
    assert (values(got), len(got)) == (values(want), len(want))
    assert_verifies(sink, ITEMS)


@pytest.mark.parametrize("mode", ["append", "scd2"])
def test_the_other_modes_stop_and_are_rebuilt_too(sink, regional, mode):
    fill(sink, regional, {"mode": mode})
    sink.feed(regional.update(**ROWS[0] | {"n": 7}))
    sink.set(**EU, mask={"n": "hash"})
    assert_mentions(sink.feed(status=1), REBUILD)
    rebuild_past_rows(sink)
    sink.feed()
    if mode == "scd2":
        assert versions(sink, columns="n") == [(1, hashed(10), 1, 3), (1, hashed(7), 3, None)]
    else:
        assert [(row["id"], row["n"]) for row in sink.rows(by="_source_ts")] == [(1, hashed(10)), (1, hashed(7))]


def test_another_secret_stops_only_the_tables_that_hash(sink, regional):
    sink.set("shop.redacted", topics=[TOPIC], mask={"v": "redact"})
    fill(sink, regional, {"topics": [TOPIC], "mask": {"id": "hash"}})
    other = "the secret that replaces the first"
    sink.configure(masking={"secret": other})
    log = sink.feed(regional.delete(id=1), status=1)
    assert_mentions(log, "secret", REBUILD)
    assert other not in log
    assert (ids(sink), ids(sink, "shop.redacted")) == (sorted([hashed(1), hashed(2)]), [2])

    rebuild(sink, "--accept-loss")
    sink.feed(regional.update(**ROWS[1] | {"n": 7}))
    assert sink.column("n") == {hashed(2, other): 7}


def test_a_change_stops_the_table_without_a_new_record_and_can_be_undone(sink, regional):
    fill(sink, regional, EU)
    sink.set(**US)
    assert_mentions(sink.feed(status=1), REBUILD)
    assert sink.frazil.tables()[ITEMS]["state"] == "stopped"
    sink.set(**EU)
    sink.feed(regional.insert(**row) for row in ROWS[2:])
    assert ids(sink) == [1, 3]


def test_lines_that_are_removed_from_the_file_still_hold(sink, regional):
    fill(sink, regional, EU | TWICE | HASH)
    replace_settings(sink, {})
    sink.feed(regional.insert(**row) for row in ROWS[2:])
    want = [row | {"more": row["n"] * 2, "v": hashed(SECRET)} for row in ROWS[::2]]
    assert sink.rows() == want
    rebuild(sink, "--accept-loss")
    assert sink.rows() == want
    assert_verifies(sink, ITEMS)


def test_a_stored_hash_needs_the_secret_again(sink, regional):
    fill(sink, regional, HASH)
    sink.frazil.settings = {}
    done = sink.frazil.run("--from-file", sink.write(regional.insert(**ROWS[2])), status=None)
    assert done.returncode in (1, 2)
    assert_mentions(done.stderr, "masking.secret")
    assert ids(sink) == [1, 2]


def test_a_rebuild_for_a_filter_keeps_the_older_snapshots_and_a_rollback_stops_the_table_again(sink, regional, items):
    fill(sink, regional, {})
    old = items.current()["snapshot-id"]
    sink.set(**EU)
    rebuild(sink, "--accept-loss")
    assert ids(sink) == [1]
    assert sorted(read_pyiceberg(items.location(), old)["id"].to_pylist()) == [1, 2]
    items.roll_back(old)
    assert_mentions(sink.feed(status=1), REBUILD)


def test_a_rebuild_for_a_mask_expires_the_older_snapshots_and_blanks_the_dead_letters(sink, regional, items):
    sink.configure(errors={"tolerance": "all"})
    fill(sink, regional, {})
    sink.feed(Record(TOPIC, None, f'{{"v": "{SECRET}"'.encode()))
    older = set(items.ids())
    assert SECRET.encode() in sink.column("value", DEAD_LETTERS, by="offset")[2]

    sink.set(**HASH)
    rebuild(sink, "--accept-loss")
    assert sink.column("v") == dict.fromkeys((1, 2), hashed(SECRET))
    assert older.isdisjoint(items.ids())
    assert {(row["offset"], row["value"]) for row in sink.rows(DEAD_LETTERS, by="offset")} == {(2, None)}
    assert not holders(sink.frazil)


@pytest.mark.parametrize("commits", [1, 2, *(pytest.param(n, marks=pytest.mark.full) for n in (0, *range(3, 10)))])
def test_after_a_killed_rebuild_the_table_stops_until_no_clear_value_is_left(sink, regional, commits):
    fill(sink, regional, {})
    sink.set(**HASH)
    with contextlib.closing(sqlite3.connect(sink.frazil.warehouse / "catalog.db", isolation_level=None)) as catalog:
        catalog.executescript(
            f"""CREATE TABLE allowed AS SELECT {commits} AS commits;
            CREATE TRIGGER refuse BEFORE UPDATE ON iceberg_tables BEGIN
                SELECT RAISE(ABORT, '{REFUSAL}') FROM allowed WHERE commits = 0;
                UPDATE allowed SET commits = commits - 1;
            END"""
        )
        command = sink.frazil.command("rebuild", ITEMS, "--from-file", sink.dump, "--accept-loss", "--log", "debug")
        with Process(command, sink.frazil.directory / "rebuild.log") as killed:
            killed.wait_until(lambda: REFUSAL in killed.output() or not killed.running(), "a commit that fails")
        catalog.execute("DROP TRIGGER refuse")

    seen = sink.column("v")
    assert seen in [dict.fromkeys((1, 2), value) for value in (SECRET, hashed(SECRET))]
    if seen[1] == SECRET:
        assert_mentions(sink.feed(status=1), REBUILD)
        rebuild(sink, "--accept-loss")
    elif (done := sink.frazil.run("--from-file", sink.dump, status=None)).returncode:
        assert_mentions(done.stderr, f"frazil purge {ITEMS}")
        sink.frazil.call("purge", ITEMS)
    sink.feed(regional.insert(**ROWS[2]))
    assert sink.column("v") == dict.fromkeys((1, 2, 3), hashed(SECRET))
    assert not holders(sink.frazil)


def test_the_rebuild_needs_the_whole_history_or_a_snapshot(sink, regional):
    fill(sink, regional, {})
    sink.set(**EU)
    assert_mentions(rebuild(sink, lost=1, status=1), "--accept-loss")
    assert ids(sink) == [1, 2]
    sink.write(regional.read_all(*ROWS))
    rebuild(sink, lost=2)
    assert ids(sink) == [1, 3]


def test_the_rebuild_cannot_run_in_shards(sink, regional):
    fill(sink, regional, {})
    sink.set(**EU)
    done = sink.frazil.call("rebuild", ITEMS, "--from-file", sink.dump, "--shard", "0/2", status=None)
    assert done.returncode in (1, 2)
    assert_mentions(done.stderr, "shard")
    assert ids(sink) == [1, 2]


def test_on_a_broker_the_command_that_the_message_names_works(sink, regional, live):
    sink.set(topics=[live.topic])
    live.send(regional.insert(**row) for row in ROWS[:2])
    sink.frazil.run("--until-idle")
    sink.set(**EU, **HASH)
    assert_mentions(sink.frazil.run("--until-idle", status=1).stderr, REBUILD)
    sink.frazil.call("rebuild", ITEMS)
    live.send(regional.insert(**row) for row in ROWS[2:])
    sink.frazil.run("--until-idle")
    assert sink.column("v") == dict.fromkeys((1, 3), hashed(SECRET))
    sink.frazil.call("verify", ITEMS, "--against-kafka")
