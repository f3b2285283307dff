"""SeaweedFS as an S3 server, and gates in front of it for credentials that it cannot check itself."""

import dataclasses
import json
import shutil
import time
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

import boto3
import duckdb
import pyarrow as pa
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.table import Table

from bed import install, readers
from bed.process import HOST, Process, free_port
from bed.servers import sigv4
from bed.servers.sigv4 import REGION, Keys
from bed.servers.web import Handler, Request, Response, forward

VERSION = "4.18"
BUCKET = "lake"


class S3:
    """One bucket, open to the owner of `keys` alone."""

    def __init__(self, directory: Path) -> None:
        self.keys = Keys.random()
        self._data = directory / "data"
        self._data.mkdir(parents=True)
        credentials = [{"accessKey": self.keys.key_id, "secretKey": self.keys.secret}]
        identity = {"name": "bed", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (directory / "identities.json").write_text(json.dumps({"identities": [identity]}))
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        options = {
            **ports,
            "dir": self._data,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 50,
            "volume.minFreeSpace": "100MiB",
            "s3": "true",
            "s3.config": directory / "identities.json",
            "s3.port.iceberg": 0,
        }
        weed = install.conda("seaweedfs", VERSION) / "bin" / "weed"
        flags = [f"-{name}={value}" for name, value in options.items()]
        self.process = Process([weed, "server", *flags], directory / "weed.log", cwd=directory)
        self.url = f"http://{HOST}:{ports['s3.port']}"
        config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
        session = boto3.Session(self.keys.key_id, self.keys.secret, region_name=REGION)
        self.client = session.client("s3", endpoint_url=self.url, config=config)
        self.process.wait_until(self._stores, "SeaweedFS to store an object", 180)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        shutil.rmtree(self._data)

    def address(self, url: str | None = None) -> dict[str, str]:
        """The properties that lead to this server, or to a gate at `url`."""
        return {"s3.endpoint": url or self.url, "s3.region": REGION, "s3.path-style-access": "true"}

    def properties(self) -> dict[str, str]:
        return self.address() | self.keys.properties("s3")

    def connect_duckdb(self, *more_extensions: str) -> duckdb.DuckDBPyConnection:
        connection = readers.connect_duckdb("httpfs", *more_extensions)
        secret = "TYPE s3, KEY_ID ?, SECRET ?, REGION ?, ENDPOINT ?, URL_STYLE 'path', USE_SSL false"
        values = [self.keys.key_id, self.keys.secret, REGION, self.url.removeprefix("http://")]
        return connection.execute(f"CREATE SECRET ({secret})", values)

    def read(self, table: Table, snapshot: int | None = None) -> pa.Table:
        """The rows of an Iceberg table that lies here."""
        if table.properties.get("frazil.deletes") != "equality":
            return table.scan(snapshot_id=snapshot).to_arrow()
        # PyIceberg refuses equality deletes.
        with self.connect_duckdb() as connection:
            option = f", snapshot_from_id = {snapshot}" if snapshot else ""
            return connection.execute(f"FROM iceberg_scan(?{option})", [table.metadata_location]).to_arrow_table()

    def objects(self, prefix: str) -> dict[str, bytes]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{prefix}/")
        names = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        return {name: self.client.get_object(Bucket=BUCKET, Key=name)["Body"].read() for name in names}

    def as_owner(self, request: Request) -> Response:
        """Ends a gate: whatever got this far is allowed."""
        return forward(self.url)(sigv4.signed_for_s3(request, self.keys, self.url))

    def _stores(self) -> bool:
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            self.client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
        except (BotoCoreError, ClientError):
            return False
        return True


def s3_error(status: int, code: str) -> Response:
    return Response(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())


class TemporaryKeys:
    """Gives out session credentials, and as a layer admits only those, each below its own prefix."""

    def __init__(self, lifetime: float = 3600) -> None:
        self.lifetime = lifetime
        self.issued: dict[str | None, tuple[Keys, str, float]] = {}

    def issue(self, location: str) -> tuple[Keys, float]:
        keys, expiry = Keys.random(temporary=True), time.time() + self.lifetime
        self.issued[keys.key_id] = keys, f"/{location.removeprefix('s3://').rstrip('/')}/", expiry
        return keys, expiry

    def __call__(self, request: Request, onward: Handler) -> Response:
        if sigv4.key_id(request) not in self.issued:
            return s3_error(403, "InvalidAccessKeyId")
        keys, prefix, expiry = self.issued[sigv4.key_id(request)]
        if not sigv4.signed_by(request, keys, "s3"):
            return s3_error(403, "SignatureDoesNotMatch")
        if time.time() > expiry:
            return s3_error(400, "ExpiredToken")
        on_bucket = request.path.strip("/") == BUCKET
        reached = f"/{BUCKET}/{request.query.get('prefix', '')}" if on_bucket else unquote(request.path)
        # A bulk delete names its objects in the body.
        if not reached.startswith(prefix) and "delete" not in request.query:
            return s3_error(403, "AccessDenied")
        return onward(request)


@dataclasses.dataclass
class GoogleDialect:
    """A layer that speaks Cloud Storage's XML API, which is S3's with a bearer token and more escaping.

    fake-gcs-server cannot take its place: it refuses that API's uploads.
    """

    token: str

    def __call__(self, request: Request, onward: Handler) -> Response:
        if request.headers.get("authorization") != f"Bearer {self.token}":
            return s3_error(401, "AuthenticationRequired")
        path, mark, query = request.target.partition("?")
        headers = dict(request.headers)
        if headers.pop("x-goog-if-generation-match", None) == "0":
            headers["if-none-match"] = "*"
        return onward(dataclasses.replace(request, target=quote(unquote(path)) + mark + query, headers=headers))


class GoogleIO(PyArrowFileIO):
    """Has PyIceberg read `gs://` locations from the S3 server behind that layer."""

    @staticmethod
    def parse_location(location: str, *more: Any) -> tuple[str, str, str]:
        return PyArrowFileIO.parse_location(location.replace("gs://", "s3://", 1), *more)
