"""Engines that come as Python packages. Each returns an Arrow table.

A reader of Iceberg takes a local metadata file. One of Delta Lake or Hudi takes the table's location, and the S3
server if it lies there.
"""

import importlib.metadata
import io
import subprocess
import sys
from pathlib import Path

import deltalake
import hudi
import polars
import pyarrow as pa
import pyarrow.parquet as pq

from bed.readers import connect_duckdb
from bed.servers.s3 import S3
from bed.servers.sigv4 import REGION


def version(package: str) -> str:
    return ".".join(importlib.metadata.version(package).split(".")[:2])


def read_polars(location: str) -> pa.Table:
    return polars.scan_iceberg(location).collect().to_arrow()


def read_clickhouse(location: str) -> pa.Table:
    metadata = Path(location.removeprefix("file://"))
    table = metadata.parents[1]
    query = f"SELECT * FROM icebergLocal('{table}', SETTINGS iceberg_metadata_file_path = 'metadata/{metadata.name}')"
    return _ask_clickhouse(query, table.parent)


def _ask_clickhouse(query: str, directory: Path | None) -> pa.Table:
    script = "import chdb, sys; sys.stdout.buffer.write(chdb.query(sys.argv[1], 'Parquet').bytes())"
    # In a process of its own, since the engine reads only below its working directory.
    done = subprocess.run([sys.executable, "-c", script, query], cwd=directory, capture_output=True, timeout=300)
    if done.returncode != 0:
        raise RuntimeError(done.stderr.decode(errors="replace")[-3000:])
    return pq.read_table(io.BytesIO(done.stdout))


def local(uri: str) -> Path:
    return Path(uri.removeprefix("file://"))


def storage_options(s3: S3 | None) -> dict[str, str]:
    if not s3:
        return {}
    keys = {"aws_access_key_id": s3.keys.key_id, "aws_secret_access_key": s3.keys.secret}
    return {"aws_endpoint": s3.url, "aws_region": REGION, "aws_allow_http": "true", **keys}


def open_delta(uri: str, s3: S3 | None = None, version: int | None = None) -> deltalake.DeltaTable:
    return deltalake.DeltaTable(uri, version=version, storage_options=storage_options(s3))


def read_deltalake(uri: str, s3: S3 | None = None, version: int | None = None) -> pa.Table:
    # Its default engine refuses deletion vectors.
    return open_delta(uri, s3, version).to_pyarrow_table(engine="datafusion")


def read_delta_duckdb(uri: str, s3: S3 | None = None) -> pa.Table:
    with s3.connect_duckdb("delta") if s3 else connect_duckdb("httpfs", "delta") as connection:
        return connection.execute("FROM delta_scan(?)", [uri]).to_arrow_table()


def read_delta_clickhouse(uri: str, s3: S3 | None = None) -> pa.Table:
    if not s3:
        return _ask_clickhouse(f"SELECT * FROM deltaLakeLocal('{local(uri)}')", local(uri).parent)
    place = f"{s3.url}/{uri.removeprefix('s3://')}/"
    return _ask_clickhouse(f"SELECT * FROM deltaLake('{place}', '{s3.keys.key_id}', '{s3.keys.secret}')", None)


def open_hudi(uri: str, s3: S3 | None = None) -> hudi.HudiTable:
    return hudi.HudiTable(uri, storage_options(s3))


def read_hudi(uri: str, s3: S3 | None = None, instant: str | None = None) -> pa.Table:
    options = hudi.HudiReadOptions().with_as_of_timestamp(instant) if instant else None
    batches = [batch for batch in open_hudi(uri, s3).read(options) if batch.num_rows]
    return pa.Table.from_batches(batches) if batches else pa.table({})


DELTA_READERS = (read_deltalake, read_delta_duckdb, read_delta_clickhouse)
