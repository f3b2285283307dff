"""Tables that Spark writes, with deletes, renames and partitions, give its own rows in SQL and once translated."""

import pytest

from bed import readers
from bed.jobs.sink import ITEMS, assert_mentions
from bed.readers import engines
from bed.spark_process import SparkProcess
from sql import writes
from sql.shell import assert_same
from sql.translation import TABLE, Translation

FULL = pytest.mark.full


@pytest.fixture(scope="module")
def delta_spark(tmp_path_factory):
    with SparkProcess("delta", tmp_path_factory.mktemp("spark")) as spark:
        yield spark


@pytest.fixture(scope="module")
def hudi_spark(tmp_path_factory):
    with SparkProcess("hudi", tmp_path_factory.mktemp("spark")) as spark:
        yield spark


def write_each(spark, name, series, warehouse=None):
    """Yields the table's rows after each write."""
    clauses, steps = series
    spark.sql(f"CREATE TABLE {name} {writes.COLUMNS} {clauses}", warehouse)
    for step in steps:
        spark.sql(step.format(name), warehouse)
        if not step.startswith("SET"):
            spark.sql(f"REFRESH TABLE {name}", warehouse)
            yield spark.sql(f"SELECT * FROM {name}", warehouse)


def assert_each_version(sql, table, states):
    for version, rows in states.items():
        assert_same(sql.arrow(f"SELECT * FROM {table} FOR VERSION AS OF {version}"), rows, f"version {version}")


def assert_translated(translation, spark, rows):
    translation.run()
    translation.assert_rows(rows)
    assert_same(spark.sql(f"SELECT * FROM frazil.{TABLE}", translation.frazil.warehouse), rows)


@FULL
@pytest.mark.parametrize("kind", writes.ICEBERG)
def test_iceberg(sql, frazil, delta_spark, kind):
    frazil.warehouse.mkdir()
    name, states = f"frazil.{TABLE}", {}
    for rows in write_each(delta_spark, name, writes.ICEBERG[kind], frazil.warehouse):
        assert_same(sql.arrow(f"SELECT * FROM {TABLE}"), rows)
        states.setdefault(sql.value(f"SELECT snapshot_id FROM {TABLE}.snapshots WHERE array_has(refs, 'main')"), rows)
    assert len(states) == 4
    assert_each_version(sql, TABLE, states)
    assert sql.value(f"SELECT sum(deleted_count) FROM {TABLE}.files") == 5
    frazil.call("maintain", TABLE)
    assert sql.value(f"SELECT count(*) FROM {TABLE}.files WHERE content = 'data' AND file_path LIKE '%.orc'") == 0
    assert_same(delta_spark.sql(f"SELECT * FROM {name}", frazil.warehouse), rows)


@FULL
@pytest.mark.parametrize("kind", writes.DELTA)
def test_delta(sql, frazil, delta_spark, kind):
    translation, states = Translation(frazil, delta_spark.directory / kind), {}
    for version, rows in enumerate(write_each(delta_spark, kind, writes.DELTA[kind]), 1):
        states[version] = rows
        if kind == "mapped" and "tags" in rows.column_names:
            assert_mentions(translation.refusal(), "tags", "column mapping")
        else:
            assert_translated(translation, delta_spark, rows)
    assert_each_version(sql, f"delta_scan('{translation.source}')", states)
    feed = "SELECT id, _change_type, _commit_version FROM {}"
    # The feed needs one schema in its range.
    for since, until in {"mapped": [(2, 3), (5, 6)], "plain": [(0, 2), (3, 6)]}[kind]:
        expected = delta_spark.sql(feed.format(f"table_changes('{kind}', {since + 1}, {until})"))
        assert_same(sql.arrow(feed.format(f"changes('{translation.source}', {since}, {until})")), expected)
    assert translation.versions() == [str(own) for own in states][kind == "mapped" :]
    assert readers.delete_formats(translation.location()) == {"position"}
    for snapshot in translation.table().snapshots():
        then = delta_spark.sql(f"SELECT * FROM frazil.{TABLE} VERSION AS OF {snapshot.snapshot_id}", frazil.warehouse)
        assert_same(then, states[int(snapshot.summary["frazil.translated-version"])])

    frazil.call("publish", TABLE, "--to", "hudi")
    assert_same(engines.read_hudi(f"{translation.table().location()}/hudi"), rows)
    translation.assert_rows(rows)


@pytest.mark.parametrize("kind", [pytest.param("cow", marks=FULL), "mor", pytest.param("mor_6", marks=FULL)])
def test_hudi(request, sql, frazil, hudi_spark, kind):
    for setting in (
        *writes.HUDI_SESSION,
        f"SET `spark.hadoop.parquet.avro.write-old-list-structure` = {kind == 'mor_6'}",
    ):
        hudi_spark.sql(setting)
    translation, states, refusals = Translation(frazil, hudi_spark.directory / kind), {}, 0
    table, path = f"hudi_scan('{translation.source}')", f"'{translation.source}'"
    for rows in write_each(hudi_spark, kind, writes.HUDI[kind]):
        states[sql.value(f"SELECT max(snapshot_id) FROM snapshots({path})")] = rows
        assert_same(sql.arrow(f"SELECT * FROM lake_scan({path})"), rows)
        if sql.value(f"SELECT count(*) FROM files({path}) WHERE content = 'log'"):
            assert_mentions(translation.refusal(), "log files")
            refusals += 1
        elif kind == "mor_6":
            assert_mentions(translation.refusal(), "write-old-list-structure")
        elif kind == "cow":
            assert_translated(translation, request.getfixturevalue("delta_spark"), rows)
        else:
            translation.run()
            translation.assert_rows(rows)
    assert (refusals, len(translation.versions())) == {"cow": (0, 10), "mor": (9, 3), "mor_6": (5, 0)}[kind]
    assert_each_version(sql, table, states)

    first, second, *_ = states
    assert sql.rows(f"SELECT id, v FROM changes({path}, {first}, {second}) ORDER BY id") == [
        (6, "changed"),
        (7, "changed"),
    ]
    assert sql.value(f"SELECT count(*) FROM {table} WHERE part = 'p 0'") == 9
    query = f"SELECT id FROM {table} FOR VERSION AS OF {first}"
    assert 2 * sql.planned(f"{query} WHERE part = 'p 0'", "files") < sql.planned(query, "files")


@FULL
def test_one_query_joins_the_three_formats_and_hudi_reaches_delta(sql, sink, source, frazil, delta_spark, hudi_spark):
    hudi_spark.sql("SET `spark.hadoop.parquet.avro.write-old-list-structure` = false")
    sink.feed(source.insert(id=id, v="iceberg") for id in range(8))
    for spark, clauses in (delta_spark, writes.DELTA["plain"][0]), (hudi_spark, writes.HUDI["cow"][0]):
        *_, rows = write_each(spark, "joined", (clauses, [writes.INSERT, writes.DELETE]))
    delta, hudi = (spark.directory / "joined" for spark in (delta_spark, hudi_spark))
    joined = f"""SELECT i.id, i.v, d.part, h.v FROM {ITEMS} i JOIN delta_scan('{delta}') d USING (id)
        JOIN hudi_scan('{hudi}') h ON h.id = i.id ORDER BY 1"""
    assert sql.rows(joined) == [(id, "iceberg", f"p {id % 3}", f"v{id}") for id in (0, 1, 2, 6, 7)]

    translation = Translation(frazil, hudi)
    translation.run()
    frazil.call("publish", TABLE, "--to", "delta")
    assert_same(delta_spark.sql(f"SELECT * FROM delta.`{translation.table().location()}`"), rows)
