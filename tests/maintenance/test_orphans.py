"""Files that nothing names are removed after a grace period, and no others ever."""

import time
import uuid

import pytest

from bed.sources.orders import COLUMNS
from bed.tables.stored import COMPACT, DAY, SWEEP, Stored, local, plant


@pytest.mark.parametrize("deletes", ["position", "vector"])
def test_only_old_files_that_nothing_names_are_removed(shop, orders, deletes):
    shop.frazil.configure(defaults={"deletes": deletes})
    shop.sync(3)
    root, changelog = orders.root(), orders.changelog()
    named = orders.named() | changelog.named()
    places = [orders.new_data_file(), root / f"metadata/{uuid.uuid4()}-m0.avro", changelog.new_data_file()]
    old = {plant(path) for path in places}
    neighbours = [plant(root.parent / name) for name in ("notes", f"{root.name}_2/data/{uuid.uuid4()}.parquet")]

    orders.maintain()
    orders.maintain(*SWEEP, "--dry-run")
    orders.maintain(*SWEEP, "--set=maintenance.orphans=false")
    assert all(path.exists() for path in old)
    time.sleep(3)
    young = plant(orders.new_data_file())
    orders.maintain("--set=maintenance.orphan_grace=3s")
    assert not any(path.exists() for path in old)
    assert all(path.exists() for path in (*named, young, *neighbours))
    orders.maintain(*SWEEP)
    assert not young.exists()


def test_paths_are_compared_whatever_the_spelling_of_their_scheme(sink, source, items):
    sink.feed(source.insert(id=0, v="a"))
    root = items.root()
    for id, scheme in enumerate(["file:", ""], 1):
        items.set_properties({f"write.{kind}.path": f"{scheme}{root}/{kind}" for kind in ("data", "metadata")})
        items.write([{"id": id, "v": "a"}])
    assert len({file["file_path"].partition(str(root))[0] for file in items.files()}) == 3
    named = items.named()
    orphan = plant(items.new_data_file())
    items.maintain(*SWEEP)
    assert not orphan.exists()
    assert named <= items.on_disk()


def test_files_with_escapes_in_their_names_are_not_orphans(sink, source, items):
    values = dict(enumerate(["a b", "a+b", "100%", "%41", "a/b", "é#?", None]))
    sink.set(partition_by=["v"])
    sink.feed([source.insert(id=id, v=v) for id, v in values.items()])
    items.write([{"id": id + 10, "v": v} for id, v in values.items()])
    named = items.named()
    items.maintain(*SWEEP)
    assert named <= items.on_disk()


def test_statistics_files_are_not_orphans(sink, source, items):
    sink.feed(source.insert(id=1))
    # Their names alone would not protect these.
    files = {kind: plant(items.new_data_file()) for kind in ("table", "partitions")}
    with items.editing() as metadata:
        common = {"snapshot-id": metadata["current-snapshot-id"], "file-size-in-bytes": 15}
        footer = {"file-footer-size-in-bytes": 15, "blob-metadata": []}
        metadata["statistics"] = [{"statistics-path": files["table"].as_uri(), **common, **footer}]
        metadata["partition-statistics"] = [{"statistics-path": files["partitions"].as_uri(), **common}]
    items.maintain(*SWEEP)
    assert all(path.exists() for path in files.values())


def test_a_table_that_lives_below_another_keeps_its_files(shop, orders):
    shop.sync()
    name, location = f"{shop.name}_public.nested", (orders.root() / "nested").as_uri()
    shop.catalog.create_table(name, COLUMNS, location).append(shop.orders.table())
    named = Stored(shop.frazil, name).named()
    orders.maintain(*SWEEP)
    assert named <= orders.on_disk()


def test_nothing_is_removed_when_a_manifest_cannot_be_read(shop, orders):
    shop.sync(2)
    local(orders.manifests()[0]).write_text("damaged")
    plant(orders.new_data_file())
    before = orders.on_disk()
    shop.frazil.call("maintain", shop.table, *SWEEP, status=1)
    assert orders.on_disk() == before


def test_expiry_and_orphan_removal_are_opt_in_on_a_table_that_another_created(shop, orders):
    shop.catalog.create_namespace(f"{shop.name}_public")
    shop.catalog.create_table(shop.table, COLUMNS)
    shop.sync(2)
    ids = orders.ids()
    orders.set_ages(*[30 * DAY] * len(ids))
    orphan = plant(orders.new_data_file())
    shop.frazil.configure(maintenance={"orphan_grace": "1s"})
    time.sleep(1)

    shop.frazil.call("maintain")
    assert (orders.ids(), orphan.exists()) == (ids, True)
    shop.frazil.configure(tables={shop.table: {"maintenance": {"expire": True}}}).call("maintain")
    assert (orders.ids(), orphan.exists()) == (ids[-1:], True)
    shop.frazil.configure(tables={shop.table: {"maintenance": {"orphans": True}}}).call("maintain")
    assert not orphan.exists()
    shop.assert_exact()


def test_a_writer_that_stalls_past_the_grace_period_commits_no_removed_file(sink, source, items):
    sink.configure(maintenance={"compact": False})
    sink.feed([source.insert(id=id) for id in range(100)])
    sink.feed([source.delete(id=id) for id in range(97)])
    grace = "--set=maintenance.orphan_grace=4s"
    with items.frozen_before_commit("maintain", COMPACT, grace) as in_flight:
        items.maintain()
        assert in_flight <= items.on_disk()
        time.sleep(4.1)
        # The writer may have sent its commit already. This one makes it lose, and try again.
        sink.feed(source.insert(id=100))
        items.maintain(grace)
        assert not in_flight & items.on_disk()
    assert items.named() <= items.on_disk()
    assert list(sink.column("v")) == [97, 98, 99, 100]
