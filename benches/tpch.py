"""Times TPC-H queries 1, 3 and 6 in `frazil sql` and in DuckDB, on the same Iceberg tables with deletes."""

import argparse
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog

from bed import readers
from bed.frazil import Frazil
from bed.jobs.sink import Sink
from bed.stream.debezium import Table
from output import hardware, print_row

KEYS = {"lineitem": ["l_orderkey", "l_linenumber"], "orders": ["o_orderkey"], "customer": ["c_custkey"]}
FILE_ROWS = 250_000
DELETED_SHARE = 100


def load(engine: duckdb.DuckDBPyConnection, frazil: Frazil, deletes: str) -> dict[str, str]:
    """PyIceberg writes each table in the order of its key, and Frazil deletes from it. Returns the metadata files."""
    warehouse, sink = frazil.local_warehouse(), Sink(frazil)
    warehouse.mkdir()
    catalog = SqlCatalog("frazil", uri=f"sqlite:///{warehouse}/catalog.db", warehouse=warehouse.as_uri())
    catalog.create_namespace("tpch")
    for name, key in KEYS.items():
        rows = engine.execute(f"FROM generated.{name} ORDER BY {', '.join(key)}").to_arrow_table()
        table = catalog.create_table(f"tpch.{name}", rows.schema)
        for first in range(0, len(rows), FILE_ROWS):
            table.append(rows.slice(first, FILE_ROWS))
        source = Table({column: {"type": "int64"} for column in key}, name, key, schemas=False)
        sink.set(f"tpch.{name}", topics=[source.topic], adopt=True, deletes=deletes)
        doomed = f"SELECT {', '.join(key)} FROM generated.{name} WHERE hash({', '.join(key)}) % {DELETED_SHARE} = 0"
        sink.write(source.delete(**row)[0] for row in engine.execute(doomed).to_arrow_table().to_pylist())
    sink.configure(maintenance={"compact": False})
    sink.feed()
    locations = {name: sink.locations()[f"tpch.{name}"] for name in KEYS}
    if any(readers.delete_formats(location) != {deletes} for location in locations.values()):
        raise RuntimeError("a table has no deletes")
    return locations


def ask_frazil(frazil: Frazil, query: str) -> pa.Table:
    done = subprocess.run(frazil.command("sql", query, "--format", "parquet"), stdout=subprocess.PIPE, check=True)
    return pq.read_table(pa.BufferReader(done.stdout))


def ask_duckdb(locations: dict[str, str], query: str) -> tuple[float, pa.Table]:
    """A new connection has nothing cached. Loading its extensions is not timed."""
    tables = ", ".join(f"{name} AS (FROM iceberg_scan('{own}'))" for name, own in locations.items() if name in query)
    with readers.connect_duckdb() as engine:
        return timed(lambda: engine.execute(f"WITH {tables} {query}").to_arrow_table())


def timed(ask: Callable[[], pa.Table]) -> tuple[float, pa.Table]:
    started = time.monotonic()
    rows = ask()
    return time.monotonic() - started, rows


def is_same(one: Any, other: Any) -> bool:
    """An average is a decimal in one engine, and a double in the other."""
    return bool(one == other) or (isinstance(other, float) and math.isclose(one, other, abs_tol=1e-5))


def compare(frazil: Frazil, locations: dict[str, str], query: str, repeats: int) -> list[str]:
    runs = [(timed(lambda: ask_frazil(frazil, query)), ask_duckdb(locations, query)) for _ in range(repeats + 1)]
    for (_, ours), (_, theirs) in runs:
        cells = [[cell for row in rows.to_pylist() for cell in row.values()] for rows in (ours, theirs)]
        if not cells[0] or not all(is_same(*pair) for pair in zip(*cells, strict=True)):
            raise RuntimeError(f"the answers differ:\n{ours}\n{theirs}")
    own, other = (statistics.median(run[side][0] for run in runs[1:]) for side in (0, 1))
    return [f"{own:.2f}", f"{other:.2f}", f"{own / other:.2f}"]


def files_needed(frazil: Frazil, location: str) -> tuple[int, int]:
    """Deletes all data files but those that hold one order, and looks that order up."""
    table, query = readers.load(location), "SELECT count(*) FROM lineitem WHERE l_orderkey = 32"
    expected, files = ask_frazil(frazil, query), {task.file.file_path for task in table.scan().plan_files()}
    needed = {task.file.file_path for task in table.scan("l_orderkey = 32").plan_files()}
    for path in files - needed:
        Path(path.removeprefix("file://")).unlink()
    if ask_frazil(frazil, query) != expected:
        raise RuntimeError("the lookup has changed")
    return len(needed), len(files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="TPC-H's scale factor")
    parser.add_argument("--deletes", nargs="+", default=["position", "vector"], choices=["position", "vector"])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    engine = readers.connect_duckdb("tpch")
    engine.execute(f"CREATE SCHEMA generated; CALL dbgen(sf = {options.scale}, schema = 'generated')")
    queries = dict(engine.execute("SELECT query_nr, query FROM tpch_queries() WHERE query_nr IN (1, 3, 6)").fetchall())
    print(hardware(), end="\n\n")
    print_row(["Deletes", "Query", "Frazil, s", "DuckDB, s", "Ratio"])
    print_row(["---", "---", "---:", "---:", "---:"])
    for deletes in options.deletes:
        with tempfile.TemporaryDirectory() as directory, Frazil(Path(directory)) as frazil:
            locations = load(engine, frazil, deletes)
            for number, query in queries.items():
                print_row([deletes, str(number), *compare(frazil, locations, query, options.repeats)])
            needed, files = files_needed(frazil, locations["lineitem"])
    print(
        f"\nA lookup by key needs {needed} of {files} data files. The bounds are a tenth of them, and a ratio of 1.5."
    )


if __name__ == "__main__":
    main()
