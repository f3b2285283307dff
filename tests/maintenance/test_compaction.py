"""Compaction leaves fewer files with the same rows, at a bounded cost."""

import math
import random

import pyarrow.parquet as pq
import pytest

from bed.frazil import FORMATS
from bed.readers import read_duckdb, rows
from bed.sources.orders import assert_same_rows
from bed.stream.debezium import Table
from bed.stream.schemas import INT
from bed.tables.stored import COMPACT, DATA, EQUALITY_DELETES, POSITION_DELETES, cut

# Enough commits that any sensible policy finds something to compact.
COMMITS = 10


def decay(shop, deletes="position"):
    shop.frazil.configure(defaults={"deletes": deletes})
    for _ in range(COMMITS):
        shop.change(8)
        shop.run()


def assert_exact(shop, orders):
    assert_same_rows(read_duckdb(orders.location()), shop.orders.table())


def records_added(snapshots):
    return sum(int(snapshot["summary"].get("added-records", 0)) for snapshot in snapshots)


@pytest.mark.parametrize("deletes", [FORMATS[0], *(pytest.param(f, marks=pytest.mark.full) for f in FORMATS[1:])])
def test_sixty_commits_from_sixty_processes_leave_at_most_forty_files(sink, source, items, deletes):
    sink.set(deletes=deletes)
    rng, model = random.Random(0), {}
    for commit in range(60):
        changed = dict.fromkeys([*rng.sample(sorted(model), min(2, commit)), *range(4 * commit, 4 * commit + 4)])
        sink.feed([source.update(id=id, v=str(commit)) for id in changed])
        model |= dict.fromkeys(changed, str(commit))
        assert len(items.files()) <= 40
        assert len(items.manifests()) <= 40

    assert rows(read_duckdb(items.location()), "id") == [{"id": id, "v": v} for id, v in sorted(model.items())]
    # Rewriting the whole table at each commit would copy a row twenty times on average.
    compactions = [snapshot for snapshot in items.snapshots() if snapshot["summary"]["operation"] == "replace"]
    assert records_added(compactions) <= 6 * 60 * math.log2(60)


@pytest.mark.parametrize("deletes", ["position", "vector", "equality"])
def test_maintain_leaves_fewer_files_and_the_same_rows(shop, orders, java, deletes):
    decay(shop, deletes)
    before, files = orders.current(), orders.on_disk()
    counts = len(orders.files(DATA)), len(orders.files(POSITION_DELETES, EQUALITY_DELETES))
    lineage = {"lineage": deletes == "vector"}
    old_rows = rows(java.read(orders.location(), **lineage), "id")

    orders.maintain()
    assert orders.on_disk() == files, "compaction is turned off"
    plan = orders.maintain(COMPACT, "--dry-run")
    assert "compact" in (plan.stdout + plan.stderr).lower()
    assert orders.on_disk() == files

    orders.maintain(COMPACT)
    assert len(orders.files(DATA)) <= counts[0] / 2
    assert len(orders.files(POSITION_DELETES, EQUALITY_DELETES)) <= counts[1] / 2
    assert orders.current()["summary"]["operation"] == "replace"
    assert cut(orders.current()) == cut(before)
    assert rows(java.read(orders.location(), **lineage), "id") == old_rows

    settled = orders.location()
    orders.maintain(COMPACT)
    assert orders.location() == settled
    shop.sync()
    assert_exact(shop, orders)


def test_append_only_tables_are_compacted_within_their_partitions(sink, source, items):
    sink.set(mode="append", partition_by=["v"])
    for id in range(COMMITS):
        sink.feed(source.insert(id=id, v="a"), source.update(id=id, v="b"))
    assert len(items.files()) < 2 * COMMITS
    for file in items.files():
        values = pq.ParquetFile(file["file_path"].removeprefix("file://")).read()["v"].to_pylist()
        assert set(values) == set(file["partition"].values())
    assert [(row["id"], row["v"]) for row in sink.rows(by="id v")] == [(id, v) for id in range(COMMITS) for v in "ab"]


@pytest.mark.parametrize("deletes", ["position", "vector", "equality"])
def test_a_lone_file_is_rewritten_once_many_of_its_rows_are_deleted(sink, source, items, deletes):
    sink.set(deletes=deletes)
    sink.feed([source.insert(id=id) for id in range(100)])
    first = items.paths(DATA)
    sink.feed(source.delete(id=0))
    assert items.paths(DATA) == first
    sink.feed([source.delete(id=id) for id in range(1, 70)])
    assert [(file["content"], file["record_count"]) for file in items.files()] == [(DATA, 30)]
    assert list(sink.column("v")) == list(range(70, 100))


def test_files_of_the_target_size_stay_and_their_small_delete_files_are_folded(shop, orders):
    shop.sync()
    for _ in range(20):
        list(shop.orders.snapshot(500))
        orders.write(shop.orders.table()[-500:].to_pylist())
    large = {file["file_path"]: file["file_size_in_bytes"] for file in orders.files() if file["record_count"] == 500}
    orders.set_properties({"write.target-file-size-bytes": max(large.values())})
    for _ in range(COMMITS):
        # A commit that touches this many files writes one delete file for all of them.
        shop.change(60)
        shop.run()
    before = orders.paths(POSITION_DELETES)

    orders.maintain(COMPACT)
    assert large.keys() <= {file["file_path"] for file in orders.files(DATA)}
    assert max(file["file_size_in_bytes"] for file in orders.files(DATA)) <= 2 * max(large.values())
    assert len(before & orders.paths(POSITION_DELETES)) <= len(before) / 2
    assert_exact(shop, orders)


def test_dangling_delete_files_are_dropped(sink, source, items):
    sink.feed([source.insert(id=id) for id in range(50)])
    sink.feed(source.delete(id=0))
    items.write([{"id": 1, "v": "theirs"}], replacing="id = 1")
    assert items.files(POSITION_DELETES), "PyIceberg rewrites the data file and leaves its deletes"
    items.maintain()
    assert not items.files(POSITION_DELETES)
    assert sink.column("v") == dict.fromkeys(range(1, 50)) | {1: "theirs"}


@pytest.mark.parametrize("deletes", ["position", "vector", "equality"])
def test_deletes_that_land_during_a_compaction_are_carried_over(shop, orders, deletes):
    decay(shop, deletes)
    with orders.frozen_before_commit("maintain", COMPACT) as written:
        compacted = {path for path in written if not path.stem.endswith("-deletes")}
        shop.sync()
    assert compacted <= orders.named(), "the compaction started over or gave up"
    assert shop.cut(shop.load().current_snapshot()) == shop.ends()
    assert_exact(shop, orders)
    shop.sync()
    assert_exact(shop, orders)
    orders.assert_one_vector_a_file()


def compacted_grid(sink, items, **order):
    """The points of a 16 by 16 grid, which arrive shuffled, as the one compacted file has them."""
    source, points = Table({"x": INT, "y": INT}), [(x, y) for x in range(16) for y in range(16)]
    random.Random(0).shuffle(points)
    sink.configure(maintenance={"compact": False})
    sink.set(**order)
    for commit in range(COMMITS):
        sink.feed([source.insert(id=16 * x + y, x=x, y=y) for x, y in points[commit::COMMITS]])
    items.maintain(COMPACT)
    [path] = items.paths()
    stored = [(row["x"], row["y"]) for row in pq.read_table(path).to_pylist()]
    assert sorted(stored) == sorted(points)
    return stored


def test_sort_by(sink, items):
    points = compacted_grid(sink, items, sort_by=["y", "x"])
    assert points == sorted(points, key=lambda point: point[::-1])


def test_zorder_by_keeps_neighbours_in_both_columns_together(sink, items):
    points = compacted_grid(sink, items, zorder_by=["x", "y"])
    for start in range(0, 256, 64):
        assert len({(x // 8, y // 8) for x, y in points[start : start + 64]}) == 1


def test_compaction_settles_on_a_small_target_with_rows_that_compress_well(sink, source, items):
    sink.set(properties={"write.target-file-size-bytes": "20000"})
    for commit in range(6):
        sink.feed([source.insert(id=id, v=f"{id} " + "x" * 500) for id in range(300 * commit, 300 * commit + 300)])
    compactions = [snapshot for snapshot in items.snapshots() if snapshot["summary"]["operation"] == "replace"]
    assert 0 < records_added(compactions) <= 2 * 1800
    assert len(sink.rows()) == 1800


def test_a_table_property_turns_the_merging_of_manifests_off(sink, source, items):
    sink.configure(maintenance={"compact": False})
    sink.feed(source.insert(id=0))
    items.set_properties({"commit.manifest-merge.enabled": "false"})
    for id in range(1, COMMITS):
        sink.feed(source.insert(id=id))
    assert len(items.manifests()) == COMMITS

    items.set_properties({"commit.manifest-merge.enabled": "true"})
    sink.feed(source.insert(id=COMMITS))
    assert len(items.manifests()) < COMMITS
