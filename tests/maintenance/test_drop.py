"""`drop` removes a table with all that is its own, and `maintain` expires the changelog of one that is gone."""

import contextlib
import json
import os
import pty
import sqlite3
import subprocess
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog

from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions
from bed.stream.debezium import Table
from bed.stream.dump import Record
from bed.tables.files import contents, table_files
from bed.tables.stored import Stored, local, plant
from transactions.shop import LINES, ORDERS, POINTS, Shop

OTHER = "shop_public.other"
TOPIC = "shop.public.items"
AT_ONCE = "--set=changelog.retention=0s"
ROW = pa.table([[9], ["theirs"]], schema=pa.schema([pa.field("id", pa.int32(), False), ("v", pa.string())]))


def drop(sink, name=ITEMS, *arguments, status=0):
    return sink.frazil.call("drop", name, "--yes", *arguments, status=status)


def fill(sink, source):
    sink.feed(source.insert(id=1, v="a"), source.insert(id=2, v="b"))
    sink.feed(source.update(id=1, v="c"))


def catalog_of(sink):
    warehouse = sink.frazil.local_warehouse()
    return SqlCatalog("frazil", uri=f"sqlite:///{warehouse}/catalog.db", warehouse=warehouse.as_uri())


def create(sink, name, location=None):
    sink.frazil.local_warehouse().mkdir(exist_ok=True)
    catalog = catalog_of(sink)
    catalog.create_namespace_if_not_exists("shop_public")
    return catalog.create_table(name, ROW.schema, location)


def test_nothing_is_left_of_a_dropped_table_and_its_neighbour_is_whole(sink, source, items, tmp_path):
    mirror = tmp_path / "mirror.db"
    sink.configure(errors={"tolerance": "all"}, mirror_catalogs={"analysts": {"uri": f"sqlite:///{mirror}"}})
    sink.set(publish=["delta", "hudi"])
    sink.write(Table(name="other").insert(id=7))
    sink.write(Record(TOPIC, b"key", b"{broken"), Record("shop.public.other", b"key", b"{broken"))
    fill(sink, source)
    items.maintain(AT_ONCE)
    assert any(name.endswith("_keys") for name in sink.locations())
    assert all((items.root() / log).is_dir() for log in ("_delta_log", "hudi/.hoodie"))
    index = plant(sink.frazil.state_dir / "index" / items.metadata()["table-uuid"] / "0.arrow")
    plant(items.new_data_file())
    foreign = {plant(items.root() / "data/theirs.parquet"), plant(items.root() / "notes.txt")}
    others = contents(Stored(sink.frazil, OTHER).root())

    assert_mentions(drop(sink).stdout, f"{ITEMS} is dropped")

    assert not [name for name in sink.locations() if "items" in name]
    warehouse = sink.frazil.local_warehouse()
    assert {path for path in table_files(sink.frazil) if "items" in str(path.relative_to(warehouse))} == foreign
    assert not index.exists()
    assert [row["topic"] for row in sink.rows(DEAD_LETTERS, by="offset")] == ["shop.public.other"]
    assert contents(Stored(sink.frazil, OTHER).root()) == others
    with contextlib.closing(sqlite3.connect(mirror)) as listed:
        assert listed.execute("SELECT table_name FROM iceberg_tables").fetchall() == [("other",)]


def test_it_says_that_the_settings_make_the_table_again_and_they_do(sink, source):
    sink.configure(kafka={"topics": [TOPIC]})
    fill(sink, source)
    assert_mentions(drop(sink).stdout, TOPIC, "make it again")
    sink.feed()
    assert sink.column("v") == {1: "c", 2: "b"}
    assert "again" not in drop(sink, ITEMS, "--set=kafka.topics=shop.public.other").stdout


def test_it_asks_on_a_terminal_and_refuses_without_one(sink, source):
    sink.feed(source.insert(id=1, v="a"))
    files = table_files(sink.frazil)

    def answer(stdin):
        return subprocess.run(sink.frazil.command("drop", ITEMS), stdin=stdin, capture_output=True, text=True)

    def type_in(text):
        keyboard, terminal = pty.openpty()
        with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal, "rb") as stdin:
            keys.write(text)
            return answer(stdin)

    unasked = answer(subprocess.DEVNULL)
    assert_mentions(unasked.stderr, "--yes")
    assert (unasked.returncode, type_in(b"\n").returncode) == (2, 1)
    assert table_files(sink.frazil) == files
    assert type_in(b"y\n").returncode == 0
    assert not sink.locations()


def test_a_table_that_frazil_does_not_write_is_refused(sink, source, items):
    sink.feed(source.insert(id=1, v="a"))
    catalog_of(sink).create_table("shop_public.theirs", items.pyiceberg().schema())
    changelog, files = items.changelog().name, table_files(sink.frazil)
    for name in "shop_public.theirs", changelog:
        assert_mentions(drop(sink, name, status=2).stderr, "does not write", name)
    assert table_files(sink.frazil) == files


def test_a_table_that_is_registered_twice_is_refused(sink, source, items):
    sink.feed(source.insert(id=1, v="a"))
    catalog_of(sink).register_table("shop_public.twin", items.location())
    files = table_files(sink.frazil)
    assert_mentions(drop(sink, status=1).stderr, "also registered as shop_public.twin")
    assert table_files(sink.frazil) == files


@pytest.mark.full
@pytest.mark.parametrize("twin_of", ["the changelog", "the table before it was adopted"])
def test_any_second_name_is_refused(sink, source, items, twin_of):
    if twin_of == "the changelog":
        sink.feed(source.insert(id=1, v="a"))
        location = items.changelog().location()
    else:
        location = create(sink, ITEMS).metadata_location
        sink.feed(source.insert(id=1, v="a"))
    catalog_of(sink).register_table("shop_public.twin", location)
    files = table_files(sink.frazil)
    assert_mentions(drop(sink, status=1).stderr, "also registered as shop_public.twin")
    assert table_files(sink.frazil) == files


@pytest.mark.full
def test_a_changelog_that_another_catalog_has_claimed_is_refused(sink, source, items):
    sink.feed(source.insert(id=1, v="a"))
    sink.frazil.call("claim", ITEMS)
    owner = items.changelog().owner_file()
    owner.write_text(json.dumps(json.loads(owner.read_text()) | {"catalog": "another"}))
    files = table_files(sink.frazil)
    assert_mentions(drop(sink, status=1).stderr, "belongs to")
    assert table_files(sink.frazil) == files


@pytest.mark.full
def test_it_names_what_goes_besides_frazils_rows(sink, source, items):
    create(sink, ITEMS)
    fill(sink, source)
    sink.frazil.call("erase", ITEMS, "--where", "id = 2")
    items.set_ref("audit", "tag", items.current()["snapshot-id"])
    assert_mentions(drop(sink).stdout, "did not create it", '"audit" goes', "erased keys are forgotten")


def test_a_table_that_a_worker_runs_is_refused(feed, frazil):
    feed.change(5)
    worker = frazil.start()
    feed.wait_for_table(worker)
    [name] = frazil.tables()
    assert_mentions(frazil.call("drop", name, "--yes", status=1).stderr, "a worker is running")
    # A command that repairs tables must not hide their worker.
    frazil.call("claim", name)
    assert_mentions(frazil.call("drop", name, "--yes", status=1).stderr, "a worker is running")
    assert worker.stop() == 0
    frazil.call("drop", name, "--yes")
    assert not table_files(frazil)


def test_a_drop_that_was_cut_short_stops_the_table_and_can_be_repeated(sink, source, items):
    sink.set(publish=["delta", "hudi"])
    fill(sink, source)
    # The last step fails, when the files of the snapshots are gone.
    with contextlib.closing(sqlite3.connect(sink.frazil.warehouse / "catalog.db", isolation_level=None)) as catalog:
        catalog.execute(
            "CREATE TRIGGER refuse BEFORE DELETE ON iceberg_tables WHEN old.table_name = 'items' "
            "BEGIN SELECT RAISE(ABORT, 'not now'); END"
        )
        assert_mentions(drop(sink, status=1).stderr, "repeat the command")
        catalog.execute("DROP TRIGGER refuse")
    assert items.on_disk() == {local(items.location())}
    assert_mentions(sink.feed(status=1), "partly dropped")
    drop(sink)
    assert not sink.locations()
    assert not table_files(sink.frazil)


def test_an_earlier_table_in_the_same_location_keeps_its_files(sink, source):
    sink.set(publish=["delta", "hudi"])
    fill(sink, source)
    catalog_of(sink).rename_table(ITEMS, "shop_public.kept")
    before = table_files(sink.frazil)
    sink.set(publish=[])
    sink.feed()
    drop(sink)
    assert table_files(sink.frazil) == before
    assert sink.column("v", "shop_public.kept") == {1: "c", 2: "b"}


@pytest.mark.full
@pytest.mark.parametrize("owner", ["iceberg", "delta"])
def test_files_that_it_has_imported_from_a_table_in_its_location_stay(sink, source, items, owner):
    sink.feed(source.insert(id=1, v="a"))
    root, own = items.root(), items.named()
    if owner == "iceberg":
        theirs = root / "inner/theirs.parquet"
        inner = create(sink, "shop_public.inner", theirs.parent.as_uri())
        pq.write_table(ROW, theirs)
        inner.add_files([theirs.as_uri()])
    else:
        write_deltalake(root, ROW)
        [theirs] = root.glob("*.parquet")
    items.pyiceberg().add_files([theirs.as_uri()])
    drop(sink)
    assert (inner.scan().to_arrow() if owner == "iceberg" else DeltaTable(root).to_pyarrow_table())["id"] == ROW["id"]
    assert not any(path.exists() for path in own)


@pytest.mark.full
def test_a_new_table_in_the_same_location_keeps_the_files_of_its_first_commit(sink, source, items):
    sink.feed(source.insert(id=1, v="a"))
    create(sink, "shop_public.new", items.root().as_uri())
    uncommitted = plant(items.new_data_file())
    drop(sink)
    assert uncommitted.exists()


def test_a_dropped_table_leaves_its_groups_points(sink):
    shop = Shop(sink)
    sink.feed(shop.order(1))
    drop(sink, LINES)
    assert {row["table"] for row in sink.rows(POINTS, by="point")} == {ORDERS}
    assert shop.status()["tables"] == [ORDERS]


@pytest.mark.parametrize("is_made_again", [False, True])
def test_a_changelog_whose_table_is_gone_expires_with_its_retention(sink, source, items, is_made_again):
    fill(sink, source)
    items.maintain(AT_ONCE)
    changelog = items.changelog()
    roots = [Stored(sink.frazil, name).root() for name in (changelog.name, f"{changelog.name}_keys")]
    items.drop()
    if is_made_again:
        sink.feed()
    others = {name for name in sink.locations() if not name.startswith(changelog.name)}

    assert_mentions(sink.frazil.call("maintain").stdout, f"{changelog.name}: its table {ITEMS} is gone", "expires at")
    assert_mentions(sink.frazil.call("maintain", "--dry-run", AT_ONCE).stdout, "would remove this changelog")
    assert changelog.name in sink.locations()
    time.sleep(1)
    assert_mentions(sink.frazil.call("maintain", "--set=changelog.retention=1s").stdout, "removed this changelog")

    assert changelog.name not in sink.locations()
    assert others <= set(sink.locations())
    assert not any(contents(root) for root in roots)


@pytest.mark.full
def test_a_changelog_that_has_a_second_name_does_not_expire(sink, source, items):
    sink.feed(source.insert(id=1, v="a"))
    changelog = items.changelog()
    files = contents(changelog.root())
    catalog_of(sink).register_table("shop_public.events", changelog.location())
    items.drop()
    assert_mentions(sink.frazil.call("maintain", AT_ONCE).stdout, changelog.name, "second name")
    assert contents(changelog.root()) == files


def test_a_renamed_table_keeps_its_changelog_even_while_it_cannot_be_loaded(sink, source, items):
    sink.feed(source.insert(id=1, v="a"))
    changelog = items.changelog()
    files = contents(changelog.root())
    catalog_of(sink).rename_table(ITEMS, "shop_public.renamed")
    assert "gone" not in sink.frazil.call("maintain", AT_ONCE).stdout
    local(sink.locations()["shop_public.renamed"]).write_text("damaged")
    assert_mentions(sink.frazil.call("maintain", AT_ONCE, status=1).stdout, changelog.name, "stays until")
    assert contents(changelog.root()) == files
