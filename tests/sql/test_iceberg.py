"""Iceberg tables in SQL: Frazil's own, and those of another writer."""

import datetime
import shutil
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import transforms
from pyiceberg.types import StringType

from bed.jobs.sink import ITEMS, assert_mentions
from bed.stream.debezium import Table
from sql import samples
from sql.shell import assert_same


def path_of(uri):
    return Path(uri.removeprefix("file://"))


def time_of(snapshot):
    return datetime.datetime.fromtimestamp(snapshot.timestamp_ms / 1000, datetime.UTC).isoformat()


def test_each_snapshot_has_its_deletes_applied(sql, sink, source, each_format):
    sink.configure(maintenance={"compact": False})
    rows, states = dict.fromkeys(range(20), "new"), []
    sink.feed(source.insert(id=id, v=v) for id, v in rows.items())
    for step in range(3):
        states.append((sink.table().current_snapshot(), dict(rows)))
        sink.feed(source.update(id=step, v="changed"), source.delete(id=10 + step))
        rows[step] = "changed"
        del rows[10 + step]
    assert dict(sql.rows(f"SELECT id, v FROM {ITEMS}")) == rows == sink.column("v")
    assert sql.value(f"SELECT count(*) FROM {ITEMS}") == len(rows)
    assert sql.rows(f"SELECT id FROM {ITEMS} WHERE v = 'new' AND id < 4") == [(3,)]
    for snapshot, then in states:
        for clause in f"VERSION AS OF {snapshot.snapshot_id}", f"TIMESTAMP AS OF '{time_of(snapshot)}'":
            assert dict(sql.rows(f"SELECT items.id, v FROM {ITEMS} FOR {clause}")) == then


@pytest.fixture
def evolved(catalog):
    """Three snapshots, with a rename and a new column after the first."""
    table = catalog.create_table("lake.t", pa.schema({"id": pa.int64(), "old": pa.string()}))
    table.append(pa.table({"id": [1, 2], "old": ["a", "b"]}))
    first = table.current_snapshot().snapshot_id
    table.manage_snapshots().create_tag(first, "first").create_branch(first, "side").commit()
    table.update_schema().rename_column("old", "new").add_column("added", StringType()).commit()
    table.append(pa.table({"id": [3], "new": ["c"], "added": ["x"]}))
    table.delete("id = 1")
    return table


def test_a_snapshot_has_the_columns_of_its_time(sql, evolved):
    for snapshot in evolved.snapshots():
        expected = evolved.scan(snapshot_id=snapshot.snapshot_id).to_arrow()
        assert_same(sql.arrow(f"SELECT * FROM lake.t FOR VERSION AS OF {snapshot.snapshot_id}"), expected)
    assert sql.json("SELECT * FROM lake.t VERSION AS OF 'first' AS t WHERE t.id = 1") == [{"id": 1, "old": "a"}]
    assert sql.rows("SELECT * FROM lake.t FOR VERSION AS OF 'side' WHERE id = 1") == [(1, "a", None)]
    assert sql.value("SELECT count(*) FROM lake.t FOR SYSTEM_TIME AS OF now() + interval '1 hour'") == 2
    gone = "SELECT id FROM lake.t FOR VERSION AS OF 'first' EXCEPT SELECT id FROM lake.t"
    assert sql.rows(gone) == [(1,)]


def test_a_table_is_read_by_its_location_without_a_catalog(sql, frazil, evolved):
    (frazil.warehouse / "catalog.db").unlink()
    for function in "iceberg_scan", "lake_scan":
        for location in evolved.metadata_location, evolved.location(), f"{path_of(evolved.location())}/":
            assert_same(sql.arrow(f"SELECT * FROM {function}('{location}')"), evolved.scan().to_arrow())
    assert sql.value(f"SELECT min(id) FROM iceberg_scan('{evolved.location()}') FOR VERSION AS OF 'first'") == 1


def test_two_newest_metadata_files_are_not_guessed_between(sql, evolved):
    newest = path_of(evolved.metadata_location)
    shutil.copy(newest, newest.with_name(f"{newest.name[:5]}-{uuid.uuid4()}.metadata.json"))
    assert_mentions(sql.refusal(f"SELECT * FROM iceberg_scan('{evolved.location()}')", 1), "only the catalog")


def test_snapshots_files_and_partitions_are_tables(sql, sink, source):
    sink.set(partition_by=["v"], deletes="position")
    sink.configure(maintenance={"compact": False})
    sink.feed(source.insert(id=id, v="ab"[id % 2]) for id in range(5))
    sink.feed(source.delete(id=0))
    snapshots = [(own.snapshot_id, own.parent_snapshot_id) for own in sink.table().snapshots()]
    for name in f"snapshots('{ITEMS}')", f"{ITEMS}.snapshots", 'shop_public."items$snapshots"':
        assert set(sql.rows(f"SELECT snapshot_id, parent_id FROM {name}")) == set(snapshots)
    files = sql.rows(f"SELECT content, record_count, deleted_count FROM {ITEMS}.files ORDER BY 1, 2")
    assert files == [("data", 2, 0), ("data", 3, 1), ("position deletes", 1, None)]
    partitions = f"SELECT partition, record_count, file_count FROM partitions('{ITEMS}')"
    assert sql.rows(partitions) == [("v=a", 2, 1), ("v=b", 2, 1)]
    assert sql.rows(f"{partitions} FOR VERSION AS OF {min(snapshots, key=lambda own: bool(own[1]))[0]}")[0][1] == 3


def test_changes_are_those_of_the_command(sql, sink, source, frazil):
    sink.feed(source.insert(id=1, v="a"))
    first = sink.table().current_snapshot()
    sink.feed(source.update(id=1, v="b"), source.insert(id=2, v="c"))
    second = sink.table().current_snapshot()
    sink.feed(source.delete(id=1))
    assert sql.rows(f"SELECT _op, id FROM changes('{ITEMS}')") == [("c", 1), ("u", 1), ("c", 2), ("d", 1)]
    printed = frazil.call("changes", ITEMS, "--since", first.snapshot_id, "--format", "csv").stdout
    assert frazil.call("sql", f"FROM changes('{ITEMS}', {first.snapshot_id})", "--format", "csv").stdout == printed
    between = f"changes('{ITEMS}', since => '{time_of(first)}', until => {second.snapshot_id})"
    assert sql.value(f"SELECT count(*) FROM {between}") == 2


def test_changes_of_another_writers_table_leave_rewritten_rows_out(sql, evolved):
    first, second, third = (own.snapshot_id for own in evolved.snapshots())
    query = "SELECT _change_type, id, new, _commit_snapshot_id FROM changes('lake.t'{})"
    every = [
        ("insert", 1, "a", first),
        ("insert", 2, "b", first),
        ("insert", 3, "c", second),
        ("delete", 1, "a", third),
    ]
    assert sql.rows(query.format("")) == sql.rows(query.format(", '2001-01-01'")) == every
    assert sql.rows(query.format(f", 'first', {second}")) == every[2:3]
    assert sql.rows(query.format(f", {third}")) == []
    assert_mentions(sql.refusal(query.format(f", {third}, {first}")), "later than")


def test_changes_by_location_apply_delete_files(sql, sink, source, each_format, tmp_path):
    sink.feed(source.insert(id=1, v="a"), source.insert(id=2, v="b"))
    first = sink.table().current_snapshot().snapshot_id
    sink.feed(source.update(id=1, v="c"))
    changes = f"SELECT _change_type, id, v FROM changes('{sink.table().metadata_location}', {first})"
    assert sql.rows(changes) == [("delete", 1, "a"), ("insert", 1, "c")]


def test_a_uuid_compares_with_text(sql, sink):
    ids = [str(uuid.UUID(int=number << 120)) for number in (1, 100, 200)]
    table = Table({"token": {"type": "string", "name": "io.debezium.data.Uuid", "optional": True}})
    sink.set(partition_by=["bucket(4, token)"], column_types={"token": "uuid"})
    sink.feed(table.insert(id=id, token=token) for id, token in enumerate(ids))
    assert sink.types()["token"] == "uuid"
    assert [sql.rows(f"SELECT id, token FROM {ITEMS} WHERE token = '{own}'") for own in ids] == [
        [row] for row in enumerate(ids)
    ]


PARTITIONINGS = {
    "none": [],
    "identity": [("n", transforms.IdentityTransform())],
    "time": [("seen", transforms.MonthTransform()), ("day", transforms.YearTransform())],
}


@pytest.mark.parametrize("partitioning", PARTITIONINGS)
def test_pruning_loses_no_row(sql, catalog, partitioning):
    table = catalog.create_table("lake.t", samples.SCHEMA, properties={"write.parquet.row-group-limit": "10"})
    for number in range(6):
        if number == 1:
            with table.update_spec() as spec:
                for column, transform in PARTITIONINGS[partitioning]:
                    spec.add_field(column, transform)
        table.append(samples.batch(number))
    samples.assert_filters_agree(sql, "lake.t", table.scan().to_arrow())


@pytest.mark.parametrize("partition_by", [["bucket(4, id)"], ["bucket(3, v)", "truncate(10, id)"]])
def test_buckets_prune_a_lookup(sql, sink, source, partition_by):
    sink.set(partition_by=partition_by)
    sink.feed(source.insert(id=id, v=f"v{id}") for id in range(40))
    lookups = ";".join(f"SELECT id FROM {ITEMS} WHERE id = {id} AND v IN ('v{id}')" for id in range(40))
    assert sql.json(lookups) == [{"id": id} for id in range(40)]
    assert sql.planned(f"SELECT v FROM {ITEMS} WHERE id = 20 AND v = 'v20'", "files") == 1


def test_what_is_pruned_is_not_opened(sql, catalog):
    table = catalog.create_table("lake.t", samples.SCHEMA, properties={"write.parquet.row-group-limit": "10"})
    table.update_spec().add_identity("n").commit()
    for number in range(12):
        table.append(samples.batch(number))
    lookup = "SELECT name FROM lake.t WHERE id = 203"
    assert sql.planned(lookup, "files") * 10 < sql.value("SELECT count(*) FROM lake.t.files")
    assert sql.planned("SELECT name FROM lake.t WHERE n = 2", "manifests") == 2

    # All other files go, and the first row group of the one that is left is spoilt.
    [wanted] = [path_of(task.file.file_path) for task in table.scan("id = 235 AND n = 2").plan_files()]
    for task in table.scan().plan_files():
        if path_of(task.file.file_path) != wanted:
            path_of(task.file.file_path).unlink()
    with wanted.open("r+b") as file:
        file.seek(4)
        file.write(bytes(pq.read_metadata(wanted).row_group(0).column(0).total_compressed_size))
    assert sql.rows("SELECT id FROM lake.t WHERE id = 235 AND n = 2") == [(235,)]
    assert_mentions(sql.refusal("SELECT id FROM lake.t WHERE id = 201 AND n = 2", 1), wanted.name)
