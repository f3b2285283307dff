"""Frazil deletes and overwrites only what it can prove is its own."""

import contextlib
import json
import shutil
import sqlite3
import time
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import schema_to_pyarrow

from bed.frazil import Frazil
from bed.jobs.shop import REFUSAL, commits_fail
from bed.jobs.sink import ITEMS, Sink, assert_mentions
from bed.tables.files import make_legacy, remove_owner_files, table_files
from bed.tables.stored import DATA, SWEEP, Stored, plant

FORGET = ("--set=history.min_age=0s", "--set=history.max_snapshots=1")
WRITERS = {
    "run": ["run", "--from-file", "dump.jsonl"],
    "check": ["check", "--from-file", "dump.jsonl"],
    "maintain": ["maintain", *SWEEP, *FORGET],
    "maintain one": ["maintain", ITEMS, *SWEEP, *FORGET],
    "rebuild": ["rebuild", ITEMS, "--from-file", "dump.jsonl", "--accept-loss"],
    "purge": ["purge", ITEMS, "--set=defaults.exclude=v"],
    "publish": ["publish", ITEMS, "--to", "delta"],
}
LATEST = {1: "c", 2: "b"}


def begin(sink, source):
    sink.feed(source.insert(id=1, v="a"))


def move_on(sink, source):
    sink.feed(source.insert(id=2, v="b"))
    sink.feed(source.update(id=1, v="c"))


def copy_of(sink):
    """Another installation, which reads the same topics."""
    copy = Sink(Frazil(sink.frazil.directory / "copy"), None)
    shutil.copytree(sink.frazil.warehouse, copy.frazil.warehouse)
    copy.log = sink.log
    return copy


def point(sink, locations):
    """Sets the catalog's rows, as restoring a backup of it does."""
    with contextlib.closing(sqlite3.connect(sink.frazil.warehouse / "catalog.db", isolation_level=None)) as catalog:
        update = "UPDATE iceberg_tables SET metadata_location = ? WHERE table_namespace || '.' || table_name = ?"
        catalog.executemany(update, [(location, name) for name, location in locations.items()])


def assert_refused(user, original, command, reason):
    user.write()
    files, locations = table_files(original.frazil), user.locations()
    done = user.frazil.call(*WRITERS[command], status=None)
    assert table_files(original.frazil) == files
    assert user.locations() == locations
    assert done.returncode == 1, done.stderr
    assert_mentions(done.stdout + done.stderr, ITEMS, reason)


def test_a_table_has_a_file_that_names_its_catalog(sink, source, items):
    begin(sink, source)
    owner = json.loads(items.owner_file().read_text())
    assert_mentions(owner["catalog"], (sink.frazil.warehouse / "catalog.db").resolve())
    assert owner["metadata-location"] == items.location()


@pytest.mark.parametrize("command", WRITERS)
def test_a_copied_warehouse_leaves_the_original_alone(sink, source, command):
    begin(sink, source)
    copy = copy_of(sink)
    move_on(sink, source)
    assert_refused(copy, sink, command, "belongs to")
    sink.feed()
    assert sink.column("v") == LATEST


def test_a_copy_is_refused_before_the_original_has_moved_on(sink, source):
    begin(sink, source)
    copy = copy_of(sink)
    copy.write(source.insert(id=2, v="b"))
    assert_refused(copy, sink, "run", "belongs to")


def test_a_copy_can_be_read(sink, source):
    begin(sink, source)
    copy = copy_of(sink)
    move_on(sink, source)
    files = table_files(sink.frazil)
    assert copy.frazil.scan(ITEMS) == [{"id": 1, "v": "a"}]
    assert copy.offsets() == {0: 1}
    copy.frazil.call("history", ITEMS)
    assert table_files(sink.frazil) == files


@pytest.mark.parametrize("command", WRITERS)
def test_a_restored_catalog_leaves_the_newer_files_alone(sink, source, command):
    begin(sink, source)
    backup = sink.locations()
    move_on(sink, source)
    point(sink, backup)
    assert_refused(sink, sink, command, "backup")


def test_a_restored_catalog_goes_on_from_the_newer_metadata(sink, source):
    begin(sink, source)
    backup = sink.locations()
    move_on(sink, source)
    newest = sink.locations()
    point(sink, backup)
    sink.feed(status=1)
    point(sink, newest)
    sink.feed(source.insert(id=3, v="d"))
    assert sink.column("v") == LATEST | {3: "d"}


def test_a_restored_catalog_goes_on_after_a_claim(sink, source):
    begin(sink, source)
    backup = sink.locations()
    move_on(sink, source)
    point(sink, backup)
    assert_mentions(sink.feed(status=1), "frazil claim")
    files = table_files(sink.frazil)
    sink.frazil.call("claim", ITEMS)
    assert table_files(sink.frazil).keys() >= files.keys()
    sink.feed(source.insert(id=3, v="d"))
    assert sink.column("v") == LATEST | {3: "d"}


def test_a_claim_hands_the_table_to_the_copy(sink, source):
    begin(sink, source)
    copy, files = copy_of(sink), table_files(sink.frazil)
    assert_mentions(copy.feed(status=1), "frazil claim")
    copy.frazil.call("claim", ITEMS)
    assert table_files(sink.frazil).keys() >= files.keys()
    move_on(copy, source)
    assert copy.column("v") == LATEST
    assert_refused(sink, sink, "run", "belongs to")


@pytest.mark.parametrize("command", ["run", "maintain"])
@pytest.mark.parametrize("mishap", ["copy", "backup"])
def test_a_table_without_an_owner_file_is_guarded_too(sink, source, mishap, command):
    begin(sink, source)
    make_legacy(sink)
    user, backup = copy_of(sink) if mishap == "copy" else sink, sink.locations()
    move_on(sink, source)
    remove_owner_files(sink)
    point(user, backup)
    assert_refused(user, sink, command, "belongs to" if mishap == "copy" else "backup")


def test_a_table_without_an_owner_file_gets_one(sink, source, items):
    begin(sink, source)
    make_legacy(sink)
    move_on(sink, source)
    assert sink.column("v") == LATEST
    assert items.owner_file().exists()


def test_a_link_to_the_warehouse_is_no_copy(sink, source, tmp_path):
    begin(sink, source)
    (tmp_path / "link").symlink_to(sink.frazil.warehouse)
    sink.frazil.warehouse = tmp_path / "link"
    move_on(sink, source)
    assert sink.column("v") == LATEST


def test_many_commits_of_another_engine_are_no_backup(sink, source, items):
    sink.set(properties={"write.metadata.previous-versions-max": "2"})
    begin(sink, source)
    for id in range(10, 15):
        items.write([{"id": id, "v": "theirs"}])
    move_on(sink, source)
    assert sink.column("v") == LATEST | dict.fromkeys(range(10, 15), "theirs")


def test_a_catalog_that_keeps_the_history_itself_may_go_back(sink, source):
    sink.set(mode="append", properties={"gc.enabled": "false"})
    begin(sink, source)
    earlier = sink.locations()
    move_on(sink, source)
    files = table_files(sink.frazil)
    point(sink, earlier)
    sink.feed()
    sink.frazil.call(*WRITERS["maintain"])
    assert sorted(sink.arrow()["v"].to_pylist()) == ["a", "b", "c"]
    assert table_files(sink.frazil).keys() >= files.keys()


@pytest.mark.parametrize("then", ["quiet", "busy"])
@pytest.mark.parametrize("commits", [1, 3])
def test_what_another_catalog_committed_is_no_orphan(sink, source, items, tmp_path, commits, then):
    begin(sink, source)
    other = SqlCatalog("other", uri=f"sqlite:///{tmp_path}/other.db")
    other.create_namespace("lake")
    theirs = other.register_table("lake.items", items.location())
    for id in range(commits):
        theirs.append(pa.Table.from_pylist([{"id": 10 + id}], schema_to_pyarrow(theirs.schema())))
    if then == "busy":
        sink.feed(source.insert(id=2), status=None)
    sink.frazil.call("maintain", *SWEEP, status=None)
    assert len(other.load_table("lake.items").scan().to_arrow()) == 1 + commits


def test_files_that_were_there_before_the_table_stay(sink, source, items):
    root = sink.frazil.warehouse / "shop_public/items"
    names = ["report.csv", "data/2019.parquet", f"data/{uuid.uuid4()}.parquet", f"metadata/{uuid.uuid4()}-m0.avro"]
    theirs = [plant(root / name) for name in names]
    time.sleep(1.1)
    begin(sink, source)
    assert items.root() == root
    orphan = plant(items.new_data_file())
    items.maintain(*SWEEP)
    assert [path for path in theirs if not path.exists()] == []
    assert not orphan.exists()


def test_files_that_frazil_would_not_have_written_stay(sink, source, items):
    begin(sink, source)
    id = uuid.uuid4()
    names = [f"{id}.parquet", f"data/export/{id}.parquet", f"exports/{id}.parquet", f"data/{id}.csv"]
    names += ["data/export.parquet", f"data/00000-0-{id}.parquet", "metadata/notes.avro", "hudi/notes.parquet"]
    theirs = [plant(items.root() / name) for name in (*names, f"metadata/00000-{id}.metadata.json")]
    orphan = plant(items.new_data_file())
    items.maintain(*SWEEP)
    assert [path for path in theirs if not path.exists()] == []
    assert not orphan.exists()


def test_nothing_is_removed_where_another_table_has_its_metadata(shop, sink, source, items):
    begin(sink, source)
    rows = pa.table({"n": [1]})
    shop.catalog.create_table("shop_public.theirs", rows.schema, items.root().as_uri()).append(rows)
    in_flight = plant(items.new_data_file())
    items.maintain(*SWEEP)
    assert in_flight.exists()
    assert shop.catalog.load_table("shop_public.theirs").scan().to_arrow() == rows


@pytest.mark.parametrize("deletes", ["position", "vector", "equality"])
def test_what_a_killed_run_left_is_removed(sink, source, items, deletes):
    sink.configure(defaults={"deletes": deletes}, maintenance={"compact": False})
    sink.feed([source.insert(id=id, v="a") for id in (1, 2)])
    dump = sink.write(source.update(id=1, v="b"))
    with commits_fail(sink), sink.frazil.start("--from-file", dump, "--log", "debug") as worker:
        worker.wait_until(lambda: REFUSAL in worker.output(), "a commit that fails, to be killed after")
    lost = items.on_disk() - items.named()
    assert {path.suffix for path in lost} >= {".parquet", ".avro"}

    sink.feed()
    assert lost <= items.on_disk()
    items.maintain(*SWEEP)
    # The kill can leave a metadata file empty, and such a file does not say whose it is.
    empty = {path for path in items.on_disk() if path.name.endswith(".metadata.json") and not path.stat().st_size}
    assert items.on_disk() - empty == items.named()
    assert sink.column("v") == {1: "b", 2: "a"}


def test_expiry_leaves_a_file_that_was_imported_from_elsewhere(sink, source, items, tmp_path):
    sink.set(deletes="rewrite")
    begin(sink, source)
    own, imported = items.paths(DATA), tmp_path / "imported.parquet"
    schema = pa.schema([pa.field("id", pa.int32(), nullable=False), pa.field("v", pa.string())])
    pq.write_table(pa.Table.from_pylist([{"id": 2, "v": "theirs"}], schema), imported)
    items.pyiceberg().add_files([imported.as_uri()])
    move_on(sink, source)
    items.maintain(*FORGET)
    assert imported not in items.named()
    assert imported.exists()
    assert not any(path.exists() for path in own)
    assert sink.column("v") == LATEST


def test_expiry_deletes_under_the_tables_data_path(sink, source, items, tmp_path):
    sink.set(deletes="rewrite", properties={"write.data.path": (tmp_path / "elsewhere").as_uri()})
    begin(sink, source)
    [first] = items.paths(DATA)
    assert first.parent == tmp_path / "elsewhere"
    move_on(sink, source)
    items.maintain(*FORGET)
    assert not first.exists()


def test_a_demo_replaces_only_the_files_of_the_last(frazil):
    frazil.call("demo")
    orders = Stored(frazil, "frazil_demo.orders")
    earlier, theirs = orders.named(), [plant(orders.root() / name) for name in ("notes.txt", "data/export.parquet")]
    frazil.call("demo")
    assert all(path.exists() for path in theirs)
    assert not earlier & orders.on_disk()
