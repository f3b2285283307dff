"""Spark with Delta Lake or Hudi, in a process of its own, since jars cannot be added to a Spark that is running."""

import json
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bed.cache import CHECKOUT, locked
from bed.process import Process
from bed.readers.spark import ICEBERG_EXTENSIONS, iceberg_artifacts, spark_on, start_spark

DELTA = "io.delta:delta-spark_4.1_2.13:4.4.1"
HUDI = "org.apache.hudi:hudi-spark4.0-bundle_2.13:1.2.1"
HUDI_PYSPARK = "4.0.1"
HADOOP_SETTING = "SET `spark.hadoop."
DELTA_SETTINGS = {
    "spark.sql.extensions": f"{ICEBERG_EXTENSIONS},io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.databricks.delta.snapshotPartitions": "1",
}
HUDI_SETTINGS = {
    "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.hudi.catalog.HoodieCatalog",
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryo.registrator": "org.apache.spark.HoodieSparkKryoRegistrar",
    # It would listen on every address.
    "hoodie.embed.timeline.server": "false",
    "hoodie.write.markers.type": "DIRECT",
}


def _pyspark_for_hudi() -> Path:
    with locked(f"pyspark-{HUDI_PYSPARK}") as root:
        if not (root / "installed").exists():
            options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", str(root)]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, f"pyspark=={HUDI_PYSPARK}"], check=True)
            (root / "installed").touch()
        return root


class SparkProcess(Process):
    """`kind` is `hudi`, or `delta`, which has Iceberg too."""

    def __init__(self, kind: str, directory: Path) -> None:
        self.directory = directory
        paths = [CHECKOUT / "tests", *([_pyspark_for_hudi()] if kind == "hudi" else [])]
        command, env = [sys.executable, "-m", __name__, kind], {"PYTHONPATH": ":".join(map(str, paths))}
        directory.mkdir(parents=True, exist_ok=True)
        super().__init__(command, directory / "spark.log", env, cwd=directory, stdin=subprocess.PIPE)

    def sql(self, statement: str, warehouse: Path | None = None) -> pa.Table:
        """With `warehouse`, the catalog `frazil` is that directory's. `SET spark.hadoop.…` reaches Hadoop too."""
        assert self.popen.stdin
        outcome = self.directory / "outcome"
        outcome.unlink(missing_ok=True)
        self.popen.stdin.write(json.dumps([statement, warehouse and str(warehouse)]).encode() + b"\n")
        self.popen.stdin.flush()
        self.wait_until(outcome.exists, statement, 400)
        if failure := outcome.read_text():
            raise RuntimeError(f"{statement}\n{failure[:4000]}")
        return pq.read_table(self.directory / "rows.parquet")


def _serve(spark: Any) -> None:
    for line in sys.stdin:
        (statement, warehouse), failure = json.loads(line), ""
        try:
            if statement.startswith(HADOOP_SETTING):
                name, value = statement.removeprefix(HADOOP_SETTING).split("` = ")
                spark.sparkContext._jsc.hadoopConfiguration().set(name, value)
            session = spark_on(spark, Path(warehouse)) if warehouse else spark
            pq.write_table(session.sql(statement).toArrow(), "rows.parquet")
        except Exception:
            failure = traceback.format_exc(limit=0)
        Path("outcome.part").write_text(failure)
        Path("outcome.part").rename("outcome")


if __name__ == "__main__":
    if sys.argv[1] == "hudi":
        _serve(start_spark(Path.cwd(), [HUDI], HUDI_SETTINGS))
    else:
        _serve(start_spark(Path.cwd(), [*iceberg_artifacts(), DELTA], DELTA_SETTINGS))
