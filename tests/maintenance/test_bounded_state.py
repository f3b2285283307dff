"""Metadata stays small however much there is to remember, and nothing is forgotten."""

import contextlib
import json
import time

import pytest

from bed.frazil import FORMATS
from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions, rebuild
from bed.stream.debezium import Position, Table
from bed.stream.dump import Record
from bed.tables.stored import Stored
from transactions.shop import Shop, whole

# BigLake refuses a larger metadata file.
MAX_METADATA_BYTES = 1_000_000
TRIM = "--set=changelog.retention=0s"


class Overtaken:
    """Rows without a key whose deletes arrive first. Half of the partitions carry the inserts, half the deletes."""

    def __init__(self, count, partitions):
        table, half = Table(key=(), schemas=False), partitions // 2
        self.kept = sorted(f"kept {n}" for n in range(partitions))
        self.first = [table.insert(v=v, partition=n) for n, v in enumerate(self.kept)]
        self.inserts = [table.insert(v=f"gone {n}", partition=n % half) for n in range(count)]
        # All at one time: after a minute without its row, a delete makes the table wait.
        places = [
            Position(at.lsn + 10 * n, at.ts_ms, at.lsn + 10 * n) for at in [table.advance()] for n in range(count)
        ]
        self.deletes = [
            table.event("d", {"v": f"gone {n}"}, at=at, partition=half + n % half) for n, at in enumerate(places)
        ]

    def assert_cancelled(self, sink):
        values = sink.arrow()["v"].to_pylist()
        assert len(values) == len(self.kept)
        assert sorted(values) == self.kept


def feed_within_the_bound(sink, *records):
    """Watches during the run, since later commits delete old metadata files."""
    process = sink.frazil.start("--from-file", sink.write(*records))
    running = True
    while running:
        running = process.running()
        # Files and folders come and go meanwhile.
        with contextlib.suppress(FileNotFoundError):
            for path in sink.frazil.warehouse.rglob("*.metadata.json"):
                assert path.stat().st_size < MAX_METADATA_BYTES, path.relative_to(sink.frazil.warehouse)
        time.sleep(0.3)
    assert process.wait() == 0, process.output()


@pytest.mark.full
def test_a_thousand_partitions_and_a_hundred_thousand_early_deletes(sink, items):
    rows = Overtaken(100_000, 1000)
    sink.configure(commit={"size": "64KiB"})
    feed_within_the_bound(sink, rows.first, rows.deletes)
    # The offsets of so many snapshots would pass the bound by themselves.
    assert items.changelog().metadata()["last-sequence-number"] > 150
    sink.drop_caches()
    sink.configure(commit={"size": "1MiB"})
    feed_within_the_bound(sink, rows.inserts)
    rows.assert_cancelled(sink)


@pytest.mark.full
@pytest.mark.parametrize("mode", ["upsert", "append"])
def test_many_commits_of_the_main_table_at_a_thousand_partitions(sink, items, mode):
    table = Table(schemas=False)
    sink.set(mode=mode)
    sink.feed(table.insert(id=n, v="a", partition=n) for n in range(1000))
    for n in range(1000, 1200):
        feed_within_the_bound(sink, table.insert(id=n, v="a", partition=n % 1000))
    assert items.metadata()["last-sequence-number"] > 200
    assert sink.column("v") == dict.fromkeys(range(1200), "a")


@pytest.fixture
def overtaken(sink):
    """Three commits, with more early deletes than a snapshot's summary has room for."""
    rows = Overtaken(6000, 60)
    sink.feed(rows.first, rows.deletes[:2000])
    sink.feed(rows.deletes[2000:4000])
    sink.feed(rows.deletes[4000:])
    return rows


def expire_and_clean_every_table(sink):
    """PyIceberg leaves each table one snapshot. Then every file that it does not name goes."""
    for name in sink.locations():
        table = Stored(sink.frazil, name)
        if old := table.ids()[:-1]:
            table.pyiceberg().maintenance.expire_snapshots().by_ids(old).commit()
        for path in table.on_disk() - table.named():
            path.unlink()
    sink.drop_caches()


@pytest.mark.parametrize("head", ["Frazil's", "another engine's"])
def test_early_deletes_survive_another_engines_expiry(sink, items, overtaken, head):
    items.maintain(TRIM)
    if head == "another engine's":
        items.write([{"v": "theirs"}])
        overtaken.kept.append("theirs")
    expire_and_clean_every_table(sink)
    sink.feed(overtaken.inserts)
    overtaken.assert_cancelled(sink)
    assert any(name.endswith("_state") for name in sink.locations())


@pytest.mark.parametrize("changelog", ["whole", "trimmed"])
def test_early_deletes_survive_a_rollback(sink, items, overtaken, changelog):
    """The snapshot to go back to still waits for rows that have come since."""
    target = items.ids()[0]
    sink.feed(overtaken.inserts[:3000])
    items.maintain(*[TRIM] * (changelog == "trimmed"))
    items.pyiceberg().manage_snapshots().rollback_to_snapshot(target).commit()
    sink.feed()
    overtaken.assert_cancelled(sink)
    sink.feed(overtaken.inserts[3000:])
    overtaken.assert_cancelled(sink)


@pytest.mark.parametrize("deletes", FORMATS)
def test_a_round_over_128_topics_is_one_commit(sink, deletes):
    tables = [Table(topic=f"shard{n}.public.items") for n in range(128)]
    sink.configure(commit={"interval": "1h"}, maintenance={"compact": False})
    sink.set("lake.all", topics=[table.topic for table in tables], key=["_topic", "id"], deletes=deletes)
    stored, emptied = Stored(sink.frazil, "lake.all"), tables[77]

    def rows():
        return sorted((row["_topic"], row["id"], row["v"]) for row in sink.rows("lake.all"))

    # The first topic has far more than its 128th of a cut's memory.
    busy = [tables[0].update(id=0, v="first") for _ in range(10_000)]
    sink.feed([table.insert(id=id, v="first") for table in tables for id in range(3)], busy)
    assert len(stored.ids()) == 1
    assert rows() == sorted((table.topic, id, "first") for table in tables for id in range(3))

    changes = [[table.update(id=1, v="second"), table.delete(id=2)] for table in tables]
    sink.feed(changes, emptied.truncate(), emptied.insert(id=9, v="after"))
    assert len(stored.ids()) == 2
    others = [(table.topic, *row) for table in tables if table is not emptied for row in [(0, "first"), (1, "second")]]
    assert rows() == sorted([*others, (emptied.topic, 9, "after")])


@pytest.mark.parametrize("expired", [False, True], ids=["kept", "expired by another engine"])
@pytest.mark.parametrize("newer", ["update", "delete"])
@pytest.mark.parametrize("deletes", ["position", "equality"])
def test_a_late_event_loses_to_a_newer_one_that_was_trimmed(sink, source, items, deletes, newer, expired):
    sink.set(deletes=deletes)
    first = [source.insert(id=id, v="first") for id in (1, 2, 3)]
    # The second of these is late too, but nothing newer has touched its key.
    late = [source.update(id=id, v="late", partition=1) for id in (1, 2)]
    sink.feed(first)
    sink.feed(source.update(id=1, v="newer") if newer == "update" else source.delete(id=1))
    items.maintain(TRIM)
    assert not items.changelog().files()
    if expired:
        expire_and_clean_every_table(sink)
    sink.feed(late)
    assert sink.column("v", ITEMS) == {2: "late", 3: "first"} | ({1: "newer"} if newer == "update" else {})
    sink.frazil.call("verify", ITEMS)


def test_last_positions_outlast_a_rebuild(sink, source, items):
    first, late = source.insert(id=1, v="first"), source.update(id=1, v="late", partition=1)
    sink.feed(first, source.update(id=1, v="newer"))
    items.maintain(TRIM)
    rebuild(sink, "--accept-loss")
    sink.feed(late)
    assert sink.column("v", ITEMS) == {1: "newer"}


def test_last_positions_outlast_a_rollback_past_the_changelogs_start(sink, source, items):
    first, late = source.insert(id=1, v="first"), source.update(id=1, v="late", partition=1)
    sink.feed(first, source.update(id=1, v="newer"))
    target, changelog = items.ids()[-1], items.changelog()
    sink.feed(source.insert(id=2, v="undone", partition=2))
    # As if retention had trimmed the last event and not those before it.
    with changelog.editing() as metadata:
        summary = max(metadata["snapshots"], key=lambda snapshot: snapshot["sequence-number"])["summary"]
        summary["frazil.state"] = json.dumps(json.loads(summary["frazil.state"]) | {"start": {source.topic: {"2": 1}}})
    items.roll_back(target)
    assert "starts anew" in sink.feed(late)
    assert sink.column("v", ITEMS) == {1: "newer", 2: "undone"}


def test_a_truncate_that_is_later_than_the_changelog_stops_the_table_until_a_rebuild(sink, source, items):
    old, truncate = source.insert(id=1, v="old", partition=1), source.truncate()
    sink.feed(old, source.insert(id=2, v="newer", partition=1))
    items.maintain(TRIM)
    assert_mentions(sink.feed(truncate, status=1), "a truncate arrived after newer changes", "frazil rebuild")
    rebuild(sink)
    sink.feed(source.insert(id=3, v="next"))
    assert sink.column("v", ITEMS) == {2: "newer", 3: "next"}


def test_schemas_count_against_the_bound(sink, items):
    """The schemas fill nearly half of the file, and the snapshots of 1,000 partitions would fill more than the rest."""
    columns = {f"column_with_a_long_name_{n}": n for n in range(400)}
    for step in range(8):
        columns[f"added{step}"] = step
        sink.feed(Record("shop.public.items", None, {"id": step} | columns))
    sink.configure(commit={"size": "16KiB"})
    narrow = (Record("shop.public.items", None, {"id": n, "v": "x" * 400}, partition=n % 1000) for n in range(4000))
    feed_within_the_bound(sink, narrow)
    assert items.metadata()["last-sequence-number"] > 60


def test_a_replay_that_lost_to_a_trimmed_event_loses_again(sink, source, items):
    """The key has moved twice. The first replay stays in the changelog, where the second one finds it."""
    oldest, older, newest = (source.update(id=1, v=f"on {n}", partition=n) for n in range(3))
    sink.feed(oldest, older, newest)
    items.maintain(TRIM)
    for replayed in older, oldest:
        sink.feed(replayed)
        assert sink.column("v", ITEMS) == {1: "on 2"}


def test_the_snapshots_of_every_internal_table_expire(sink):
    shop = Shop(sink)
    sink.configure(
        errors={"tolerance": "all"}, history={"min_age": "0s", "max_snapshots": 1}, changelog={"retention": "0s"}
    )
    for id in range(1, 5):
        sink.feed(shop.order(id), Record(shop.orders.topic, None, b"junk"))
    sink.frazil.call("maintain")
    internal = [name for name in sink.locations() if name.startswith("frazil_internal.")]
    assert {DEAD_LETTERS, "frazil_internal.points"} < set(internal)
    assert any(name.endswith("_keys") for name in internal)
    assert {name: len(Stored(sink.frazil, name).snapshots()) for name in internal} == dict.fromkeys(internal, 1)
    assert (shop.ids(), sink.arrow(DEAD_LETTERS).num_rows) == (whole(1, 2, 3, 4), 4)


def test_a_replayed_insert_is_no_loss_after_the_changelog_with_its_delete_was_dropped(sink, source, items):
    sink.feed(source.insert(id=1, v="first"))
    items.maintain(TRIM)
    delete, insert = source.delete(id=1), source.insert(id=1, v="second")
    sink.feed(delete, insert)
    items.changelog().drop()
    sink.feed(insert, source.insert(id=2, v="later"))
    assert sink.column("v") == {1: "second", 2: "later"}
