"""Nessie, with its commits in memory and its tables' files on the S3 server."""

import subprocess
from pathlib import Path
from typing import Any, Self

from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import PyArrowFileIO

from bed import install, maven
from bed.cache import locked, program
from bed.process import HOST, Process, free_port
from bed.servers.s3 import BUCKET, S3
from bed.servers.sigv4 import REGION

VERSION = "0.99.0"
JAVA_VERSION = "21"


class Nessie:
    """`url` is the Iceberg REST endpoint of the branch `main`. If it `signs`, it offers to sign S3 requests."""

    def __init__(self, directory: Path, s3: S3, signs: bool = True) -> None:
        port = free_port()
        self.url = f"http://{HOST}:{port}/iceberg/main"
        self._s3 = s3
        store = "nessie.catalog.service.s3.default-options"
        properties = {
            "java.net.preferIPv4Stack": "true",
            "quarkus.http.host": HOST,
            "quarkus.http.port": port,
            "quarkus.management.host": HOST,
            "quarkus.management.port": free_port(),
            "quarkus.otel.sdk.disabled": "true",
            "nessie.catalog.default-warehouse": "lake",
            "nessie.catalog.warehouses.lake.location": f"s3://{BUCKET}/nessie",
            f"{store}.endpoint": s3.url,
            f"{store}.region": REGION,
            f"{store}.request-signing-enabled": str(signs).lower(),
            f"{store}.path-style-access": "true",
            f"{store}.access-key": "urn:nessie-secret:quarkus:bed.keys",
            "bed.keys.name": s3.keys.key_id,
            "bed.keys.secret": s3.keys.secret,
        }
        java = install.conda("openjdk", JAVA_VERSION) / "bin" / "java"
        settings = [f"-D{name}={value}" for name, value in properties.items()]
        command = [java, "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", *settings, "-jar", _runner()]
        environment = {"AWS_REQUEST_CHECKSUM_CALCULATION": "when_required"}
        self.process = Process(command, directory / "nessie.log", environment, cwd=directory)
        self.process.wait_for_port(port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    def client(self, commit: str | None = None) -> RestCatalog:
        """Sees the branch as it was at that commit, if one is given."""
        files = PyArrowFileIO(self._s3.properties())

        class WithOwnKeys(RestCatalog):
            """Nessie would have PyIceberg read through s3fs, which the bed does not install."""

            def _load_file_io(self, *_: Any, **__: Any) -> FileIO:
                return files

        return WithOwnKeys("nessie", uri=f"{self.url}@{commit}" if commit else self.url)


def _runner() -> Path:
    """The jar holds all that it needs. Its POM names modules that are not published, so it is fetched by itself."""
    with locked("maven") as cache:
        jar = cache / f"nessie-quarkus-{VERSION}-runner.jar"
        if not jar.exists():
            artifact = f"-Dartifact=org.projectnessie.nessie:nessie-quarkus:{VERSION}:jar:runner"
            places = [f"-Dmaven.repo.local={cache / 'repository'}", f"-DoutputDirectory={cache}"]
            command = [program("mvn", "maven"), "-B", "-q", *places, artifact, f"{maven.PLUGIN}:copy"]
            subprocess.run(command, cwd=cache, check=True)
        return jar
