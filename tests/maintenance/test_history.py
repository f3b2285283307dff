"""`scan` of the past, `history` and `changes`."""

import csv
import datetime
import io
import json
import subprocess

import pytest

from bed.frazil import Frazil
from bed.jobs.sink import ITEMS, Sink, assert_mentions
from bed.stream.debezium import START_MS, Table
from bed.stream.schemas import INT, STRING
from bed.tables.stored import HOUR, Stored, cut

STATES = [
    [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}, {"id": 3, "v": "c"}],
    [{"id": 1, "v": "a3"}, {"id": 2, "v": "b"}, {"id": 3, "v": "c"}],
    [{"id": 1, "v": "a3", "n": None}, {"id": 3, "v": "c", "n": None}, {"id": 4, "v": "d", "n": 7}],
]


def three_commits(frazil):
    """They leave STATES, and were made three, two and one hours ago."""
    sink, source, items = Sink(frazil, None), Table(), Stored(frazil, ITEMS)
    sink.configure(maintenance={"compact": False})
    sink.feed([source.insert(**row, partition=row["id"] // 3) for row in STATES[0]])
    sink.feed(source.update(id=1, v="a2"), source.update(id=1, v="a3"))
    source.columns = {"id": INT, "v": STRING, "n": INT}
    sink.feed(source.delete(id=2), source.insert(id=4, v="d", n=7, partition=1))
    items.set_ages(3 * HOUR, 2 * HOUR, HOUR)
    return items


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """Shared by the tests that only read."""
    with Frazil(tmp_path_factory.mktemp("past")) as frazil:
        yield three_commits(frazil)


def ask(items, command, *arguments):
    lines = items.frazil.call(command, ITEMS, "--format=jsonl", *arguments).stdout.splitlines()
    return [json.loads(line) for line in lines]


def scan(items, *arguments):
    return sorted(ask(items, "scan", *arguments), key=lambda row: row["id"])


def places(changes):
    return [(change["_partition"], change["_offset"]) for change in changes]


def hours_ago(hours):
    return (datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=hours)).isoformat()


def test_scan_of_a_snapshot_has_its_rows_and_its_columns(past):
    assert [scan(past, "--snapshot", id) for id in past.ids()] == STATES


def test_scan_as_of_a_time(past):
    assert [scan(past, "--as-of", hours_ago(hours)) for hours in (2.5, 1.5, 0)] == STATES
    assert scan(past, "--as-of", past.snapshots()[1]["timestamp-ms"]) == STATES[1]


def test_scan_of_some_columns_and_some_rows(past):
    rows = ask(past, "scan", "--columns=v,id", "--limit=2")
    assert [list(row) for row in rows] == [["v", "id"]] * 2
    assert len({row["id"] for row in rows}) == 2
    assert all({"id": row["id"], "v": row["v"]} in [*STATES[1][::2], {"id": 4, "v": "d"}] for row in rows)


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        (["scan", "--snapshot=12345"], 1, "12345"),
        (["scan", "--as-of=2001-01-01T00:00:00Z"], 1, "2001"),
        (["scan", "--as-of=someday"], 2, "someday"),
        (["scan", "--columns=colour"], 2, "colour"),
        (["changes", "--since=12345"], 1, "12345"),
        (["changes", "--since=someday"], 2, "someday"),
        (["changes"], 2, "--since"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_what_does_not_exist_is_named(past, arguments, status, named):
    done = past.frazil.call(*arguments, ITEMS, status=status)
    assert named in done.stderr
    assert not done.stdout


@pytest.mark.parametrize("command", [["history"], ["changes", "--since=1h ago"], ["verify"], ["maintain"]], ids=str)
def test_a_misspelt_table_is_refused_with_the_right_name(past, command):
    assert ITEMS in past.frazil.call(*command, "shop_public.itmes", status=2).stderr


def test_history_lists_snapshots_with_offsets_and_row_counts(past):
    listed = json.loads(past.frazil.call("history", ITEMS, "--json").stdout)["snapshots"]
    expected = {s["snapshot-id"]: (cut(s), len(rows)) for s, rows in zip(past.snapshots(), STATES, strict=True)}
    assert {entry["snapshot_id"]: (entry["offsets"], entry["rows"]) for entry in listed} == expected
    assert_mentions(past.frazil.call("history", ITEMS).stdout, *expected)


def test_changes_between_snapshots_are_every_event_in_order(past):
    first, second, third = past.ids()
    changes = ask(past, "changes", "--since", first, "--until", second)
    assert [(c["_op"], c["_topic"], c["_offset"], c["id"], c["v"]) for c in changes] == [
        ("u", "shop.public.items", 2, 1, "a2"),
        ("u", "shop.public.items", 3, 1, "a3"),
    ]
    assert datetime.datetime.fromisoformat(changes[0]["_source_ts"]).timestamp() == (START_MS + 4) / 1000
    # The tombstone says nothing that its delete did not.
    latest = ask(past, "changes", "--since", second)
    assert sorted((c["_op"], c["id"], c["n"]) for c in latest) == [("c", 4, 7), ("d", 2, None)]
    assert ask(past, "changes", "--since", third) == []


def test_changes_between_times(past):
    assert places(ask(past, "changes", "--since", hours_ago(2.5), "--until", hours_ago(1.5))) == [(0, 2), (0, 3)]


def test_changes_as_csv(past):
    text = past.frazil.call("changes", ITEMS, "--format=csv", "--since", past.ids()[0]).stdout
    assert sorted(row["id"] for row in csv.DictReader(io.StringIO(text))) == ["1", "1", "2", "4"]


def test_changes_backwards_are_refused(past):
    first, _, third = past.ids()
    assert past.frazil.call("changes", ITEMS, "--since", third, "--until", first, status=None).returncode in (1, 2)


def test_changes_that_were_trimmed_are_an_error_not_a_shorter_list(frazil):
    items = three_commits(frazil)
    first, _, third = items.ids()
    items.maintain("--set=changelog.retention=0s")
    done = frazil.call("changes", ITEMS, "--since", first, status=1)
    assert_mentions(done.stderr, "trimmed", "changelog.retention")
    assert not done.stdout
    assert ask(items, "changes", "--since", third) == []


def test_scan_and_changes_end_quietly_when_their_reader_leaves(shop, orders):
    shop.sync()
    shop.change(600)
    shop.run()
    for arguments in (["scan"], ["changes", "--since", orders.ids()[0]]):
        command = shop.frazil.command(*arguments, shop.table, "--format=jsonl")
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == ("", 0)


def test_merged_changelog_files_keep_their_changes_and_serve_a_rollback(sink, source, items):
    for number in range(20):
        sink.feed(source.insert(id=number, v="new", partition=number % 2), source.update(id=0, v=str(number)))
    assert len(items.changelog().files()) < 16
    expected = sink.rows()
    assert len(expected) == 20
    assert len(set(places(ask(items, "changes", "--since", hours_ago(1))))) == 40
    items.roll_back(items.ids()[1])
    sink.feed()
    assert sink.rows() == expected
