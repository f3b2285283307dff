"""Spark, with Iceberg's runtime."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bed import maven
from bed.process import HOST
from bed.readers import ICEBERG, JAVA_ARTIFACTS

ICEBERG_EXTENSIONS = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"


def iceberg_artifacts() -> list[str]:
    import pyspark  # Slow to import, and the quick tier does not have it.

    runtime = f"org.apache.iceberg:iceberg-spark-runtime-{pyspark.__version__.rpartition('.')[0]}_2.13:{ICEBERG}"
    return [runtime, *(artifact for artifact in JAVA_ARTIFACTS if "sqlite" in artifact)]


def start_spark(directory: Path, artifacts: Sequence[str] = (), more: Mapping[str, str] | None = None) -> Any:
    """A local session, with Iceberg unless other `artifacts` are given. The caller stops it."""
    import pyspark.sql

    jars = maven.classpath(*(artifacts or iceberg_artifacts()))
    # Spark needs its own version of Jackson.
    jars = [jar for jar in jars if not jar.name.startswith("jackson-")]
    settings = {
        "spark.master": "local[1]",
        "spark.driver.host": HOST,
        "spark.driver.bindAddress": HOST,
        "spark.driver.extraClassPath": os.pathsep.join(map(str, jars)),
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.local.dir": str(directory),
        "spark.ui.enabled": "false",
        "spark.sql.extensions": ICEBERG_EXTENSIONS,
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.warehouse.dir": str(directory),
    }
    os.environ["SPARK_LOCAL_IP"] = HOST
    return pyspark.sql.SparkSession.builder.config(map={**settings, **(more or {})}).getOrCreate()


def spark_on(spark: Any, warehouse: Path) -> Any:
    """A session in which `frazil` is the SQLite catalog of a warehouse directory."""
    session = spark.newSession()
    catalog = {"type": "jdbc", "uri": f"jdbc:sqlite:{warehouse}/catalog.db", "warehouse": warehouse.as_uri()}
    session.conf.set("spark.sql.catalog.frazil", "org.apache.iceberg.spark.SparkCatalog")
    for name, value in (catalog | {"cache-enabled": "false"}).items():
        session.conf.set(f"spark.sql.catalog.frazil.{name}", value)
    return session
