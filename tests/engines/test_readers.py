"""Other engines read what Frazil writes, and its metadata says what the files hold."""

import collections
import contextlib
import dataclasses
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.conversions import from_bytes
from pyiceberg.manifest import DataFileContent, ManifestEntryStatus

from bed import readers
from bed.frazil import FORMATS, Frazil
from bed.jobs.sink import ITEMS
from bed.sources.orders import Dump, Orders, assert_same_rows
from bed.stream.debezium import Table

TOPIC, TABLE = "shop.public.orders", "shop_public.orders"


def only(*formats):
    return pytest.mark.parametrize("history", formats, indirect=True)


@dataclasses.dataclass
class History:
    """A table after several runs, with its metadata file and the right rows after each."""

    deletes: str
    frazil: Frazil
    steps: list[tuple[str, pa.Table]]

    def __post_init__(self):
        self.location, self.expected = self.steps[-1]
        self.table = readers.load(self.location)

    def files(self, content, snapshot=None):
        entries = readers.live_entries(self.table, snapshot)
        return [entry.data_file for entry in entries if entry.data_file.content == content]


def write_history(frazil, deletes):
    orders, dump, steps = Orders(), Dump(frazil.directory / "dump.jsonl", TOPIC, 3), []
    for events in (orders.snapshot(400), *(orders.changes(count) for count in (150, 150, 3, 150))):
        dump.add(events)
        # Compaction would take away the delete files that these tests are about.
        frazil.run("--from-file", dump.path, "--deletes", deletes, "--set", "maintenance.compact=false")
        steps.append((frazil.location(TABLE), orders.table()))
    return History(deletes, frazil, steps)


@pytest.fixture(scope="module")
def histories(tmp_path_factory):
    return {deletes: write_history(Frazil(tmp_path_factory.mktemp(deletes)), deletes) for deletes in FORMATS}


@pytest.fixture(params=FORMATS)
def history(request, histories):
    return histories[request.param]


def contents(file):
    return pq.read_table(urlsplit(file.file_path).path)


def test_java_reads_every_step(history, java):
    for location, expected in history.steps:
        assert_same_rows(java.read(location), expected)


def test_duckdb_reads_every_step(history):
    for location, expected in history.steps:
        assert_same_rows(readers.read_duckdb(location), expected)


@pytest.mark.parametrize("counts", [(900, 1, 1), (1, 900, 1), (1, 1, 900)], ids=str)
def test_each_vector_of_a_puffin_file_reaches_its_own_data_file(sink, java, counts):
    sink.configure(defaults={"deletes": "vector"}, maintenance={"compact": False})
    items = Table()
    for file in range(len(counts)):
        sink.feed(items.insert(id=id, v="a") for id in range(2000 * file, 2000 * file + 2000))
    gone = {2000 * file + file + 2 * n for file, count in enumerate(counts) for n in range(count)}
    sink.feed(items.delete(id=id) for id in sorted(gone))
    for read in (readers.read_duckdb, readers.read_pyiceberg, java.read):
        assert set(read(sink.locations()[ITEMS])["id"].to_pylist()) == set(range(2000 * len(counts))) - gone


@only("position", "vector", "rewrite")
def test_pyiceberg_reads_every_step(history):
    for location, expected in history.steps:
        assert_same_rows(readers.read_pyiceberg(location), expected)


def test_a_table_holds_deletes_of_its_own_format_only(history):
    assert readers.delete_formats(history.location) == {history.deletes} - {"rewrite"}
    assert history.table.format_version == (3 if history.deletes == "vector" else 2)


def test_java_opens_the_embedded_catalog(history, java):
    assert_same_rows(java.read_from_catalog(history.frazil.warehouse / "catalog.db", "frazil", TABLE), history.expected)


def test_pyiceberg_opens_the_embedded_catalog(history):
    with contextlib.closing(SqlCatalog("frazil", uri=f"sqlite:///{history.frazil.warehouse}/catalog.db")) as catalog:
        assert set(catalog.list_namespaces()) == {("shop_public",), ("frazil_internal",)}
        assert catalog.list_tables("shop_public") == [("shop_public", "orders")]
        assert catalog.load_table(TABLE).metadata_location == history.location
        changelog = catalog.load_table(history.frazil.tables()[TABLE]["changelog"])
        assert {"id", "_frazil_op", "_frazil_offset"} <= set(changelog.scan().to_arrow().column_names)


def test_the_key_is_required_and_identifies_a_row(history):
    schema = history.table.schema()
    assert schema.identifier_field_names() == {"id"}
    assert [field.name for field in schema.fields if field.required] == ["id"]


def test_statistics_describe_each_data_file(history):
    for file in history.files(DataFileContent.DATA):
        rows = contents(file)
        assert file.record_count == len(rows)
        assert file.file_size_in_bytes == len(history.table.io.new_input(file.file_path))
        for field in history.table.schema().fields:
            column, number = rows[field.name], field.field_id
            assert int(rows.schema.field(field.name).metadata[b"PARQUET:field_id"]) == number
            assert (file.value_counts[number], file.null_value_counts[number]) == (len(rows), column.null_count)
            if pa.types.is_floating(column.type):
                assert file.nan_value_counts[number] == 0
            if column.null_count == len(rows):
                continue
            if pa.types.is_temporal(column.type):
                column = column.cast(pa.int32() if pa.types.is_date(column.type) else pa.int64())
            lower, upper = (from_bytes(field.field_type, b[number]) for b in (file.lower_bounds, file.upper_bounds))
            least, greatest = pc.min(column).as_py(), pc.max(column).as_py()
            if field.name == "note":  # Long strings get shortened bounds.
                assert lower <= least <= greatest <= upper
            else:
                assert (lower, upper) == (least, greatest), field.name


def test_filters_that_prune_by_statistics_lose_no_row(history, java):
    for row in history.expected.to_pylist()[::100]:
        for column in ("id", "sku"):
            expected = history.expected.filter(pc.field(column) == row[column])
            assert_same_rows(java.read(history.location, where={column: row[column]}), expected)


def test_each_summary_counts_its_snapshots_files(history):
    before = collections.Counter()
    for snapshot in sorted(history.table.snapshots(), key=lambda snapshot: snapshot.sequence_number):
        data, positions, keys = (history.files(content, snapshot) for content in DataFileContent)
        totals = {
            "records": sum(file.record_count for file in data),
            "data-files": len(data),
            "delete-files": len(positions + keys),
            "position-deletes": sum(file.record_count for file in positions),
            "equality-deletes": sum(file.record_count for file in keys),
        }
        if history.deletes != "vector":  # A vector counts with its blob's size, which PyIceberg does not show.
            totals["files-size"] = sum(file.file_size_in_bytes for file in data + positions + keys)
        summary = collections.defaultdict(str, snapshot.summary.additional_properties)
        for name, total in totals.items():
            assert summary[f"total-{name}"] == str(total), name
            added = int(summary[f"added-{name}"] or 0)
            removed = int(summary[f"removed-{name}"] or summary[f"deleted-{name}"] or 0)
            assert added - removed == total - before[name], name
        # Incremental readers trust that an append takes no row away.
        if snapshot.summary.operation.value == "append":
            assert not any(summary[name] for name in ("deleted-data-files", "added-delete-files"))
        before = totals


def test_manifest_lists_count_their_manifests_entries(history):
    for manifest in history.table.current_snapshot().manifests(history.table.io):
        entries = manifest.fetch_manifest_entry(history.table.io, discard_deleted=False)
        assert manifest.manifest_length == len(history.table.io.new_input(manifest.manifest_path))
        for status in ManifestEntryStatus:
            counts = [entry.data_file.record_count for entry in entries if entry.status == status]
            assert getattr(manifest, f"{status.name.lower()}_files_count") == len(counts)
            assert getattr(manifest, f"{status.name.lower()}_rows_count") == sum(counts)
        live = [entry.sequence_number for entry in entries if entry.status != ManifestEntryStatus.DELETED]
        assert all(manifest.min_sequence_number <= number <= manifest.sequence_number for number in live)


@only("position")
def test_position_deletes_are_sorted_and_name_live_files(history):
    data = {file.file_path for file in history.files(DataFileContent.DATA)}
    deleted = []
    for file in history.files(DataFileContent.POSITION_DELETES):
        positions = [(row["file_path"], row["pos"]) for row in contents(file).to_pylist()]
        assert positions == sorted(positions)
        assert len(positions) == file.record_count
        deleted += positions
    assert {path for path, _ in deleted} <= data
    assert len(deleted) == len(set(deleted)) > 0


@only("vector")
def test_row_lineage_gives_each_row_an_id_that_lasts_while_it_is_unchanged(history, java):
    earlier = {}
    for location, _ in history.steps:
        metadata = readers.load(location).metadata
        rows = {row["id"]: row for row in java.read(location, lineage=True).to_pylist()}
        row_ids = {row["_row_id"] for row in rows.values()}
        assert len(row_ids) == len(rows)
        assert row_ids <= set(range(metadata.next_row_id))
        newest_before = max((row["_last_updated_sequence_number"] for row in earlier.values()), default=0)
        for key, row in rows.items():
            if key in earlier and earlier[key]["updated_at"] == row["updated_at"]:
                assert row == earlier[key]
            else:
                assert newest_before < row["_last_updated_sequence_number"] <= metadata.last_sequence_number
        earlier = rows


@pytest.mark.parametrize("deletes", FORMATS)
def test_java_reads_a_table_whose_rows_move_between_partitions(frazil, java, deletes):
    frazil.configure(defaults={"partition_by": ["status", "bucket(2, id)"]})
    history = write_history(frazil, deletes)
    assert_same_rows(java.read(history.location), history.expected)
    paid = history.expected.filter(pc.field("status") == "paid")
    assert_same_rows(java.read(history.location, where={"status": "paid"}), paid)


@pytest.mark.parametrize("deletes", FORMATS)
def test_three_processes_on_one_dump_all_finish(frazil, java, deletes):
    orders, dump = Orders(), Dump(frazil.directory / "dump.jsonl", TOPIC, 3)
    frazil.configure(defaults={"deletes": deletes}, commit={"size": "128KiB"})
    # The first race is also for the catalog and the tables; the second has rows to delete.
    for events in (orders.snapshot(1500), orders.changes(3000)):
        dump.add(events)
        for process in [frazil.start("--from-file", dump.path) for _ in range(3)]:
            assert process.wait() == 0, process.output()
        assert_same_rows(java.read(frazil.location(TABLE)), orders.table())
