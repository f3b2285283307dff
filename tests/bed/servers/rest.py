"""A REST catalog run by Iceberg's Java code, and layers that make it behave as hosted catalogs do."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from pyiceberg.catalog.rest import RestCatalog as Client

from bed import maven
from bed.process import HOST, Process, free_port
from bed.readers import ICEBERG, JAVA_ARTIFACTS
from bed.servers import sigv4
from bed.servers.oauth import Issuer
from bed.servers.s3 import BUCKET, S3, TemporaryKeys
from bed.servers.web import Handler, Layer, Request, Response, answer

AWS_ARTIFACTS = (f"org.apache.iceberg:iceberg-aws:{ICEBERG}", f"org.apache.iceberg:iceberg-aws-bundle:{ICEBERG}")
TABLES = re.compile(r".*/namespaces/[^/]+/tables")
TABLE = re.compile(TABLES.pattern + "/[^/]+")


class RestCatalog:
    """Any warehouse name is a catalog of its own, with its files under that name in the bucket."""

    def __init__(self, directory: Path, s3: S3) -> None:
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        self._s3 = s3
        properties = {
            "uri": f"jdbc:sqlite:{directory}/{{name}}.db?synchronous=off",
            "clients": 1,
            "jdbc.strict-mode": "true",  # A table needs its namespace.
            "warehouse": f"s3://{BUCKET}/{{name}}",
            "io-impl": "org.apache.iceberg.aws.s3.S3FileIO",
            "client.region": sigv4.REGION,
            **s3.properties(),
        }
        source = Path(__file__).parent / "java" / "RestCatalog.java"
        jars = maven.compiled([source], maven.classpath(*JAVA_ARTIFACTS, *AWS_ARTIFACTS))
        settings = [f"{name}={value}" for name, value in properties.items()]
        command = maven.java(jars, "org.apache.iceberg.rest.RestCatalog", HOST, port, *settings, heap="384m")
        self.process = Process(
            command, directory / "catalog.log", {"AWS_REQUEST_CHECKSUM_CALCULATION": "when_required"}
        )
        self.process.wait_for_port(port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    def client(self, warehouse: str) -> Client:
        return Client(warehouse, uri=self.url, warehouse=warehouse, **self._s3.properties())


def rest_error(status: int, kind: str, message: str = "Refused by the test bed", **headers: str) -> Response:
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return answer(status, {"error": {"message": message, "type": kind, "code": status}}, named)


def is_commit(request: Request) -> bool:
    return request.method == "POST" and bool(TABLE.fullmatch(request.path))


def is_creation(request: Request) -> bool:
    return request.method == "POST" and bool(TABLES.fullmatch(request.path))


def adds_snapshot(request: Request) -> bool:
    return is_commit(request) and any(update["action"] == "add-snapshot" for update in request.json()["updates"])


def bearer_token(request: Request) -> str:
    return request.headers.get("authorization", "").partition("Bearer ")[2]


def bearer(accepts: Callable[[str], bool], status: int = 401) -> Layer:
    def layer(request: Request, onward: Handler) -> Response:
        token = bearer_token(request)
        return onward(request) if accepts(token) else rest_error(status, "NotAuthorizedException", f"Bad token {token}")

    return layer


def token_endpoint(issuer: Issuer, path: str = "/v1/oauth/tokens") -> Layer:
    return lambda request, onward: issuer(request) if request.path == path else onward(request)


def signed(keys: sigv4.Keys, service: str) -> Layer:
    refusal = answer(403, {"message": "The signature does not match"})
    return lambda request, onward: onward(request) if sigv4.signed_by(request, keys, service) else refusal


@dataclasses.dataclass
class Mount:
    """Shows the warehouse `real` below `base`, under another name and prefix. The prefix may be empty."""

    real: str
    base: str = ""
    warehouse: str | None = None
    prefix: str = ""
    config: dict[str, Any] | None = None  # By default it announces the prefix.

    def __call__(self, request: Request, onward: Handler) -> Response:
        if request.path == f"{self.base}/v1/config":
            if request.query.get("warehouse") != self.warehouse:
                return rest_error(404, "NoSuchWarehouseException", "No such warehouse")
            announced = {"overrides": {"prefix": self.prefix} if self.prefix else {}}
            return answer(200, {"defaults": {}, "overrides": {}} | (announced if self.config is None else self.config))
        root = f"{self.base}/v1/{self.prefix}".rstrip("/")
        if not request.target.startswith(f"{root}/namespaces"):
            return rest_error(400, "BadRequestException", f"No route {request.path}")
        return onward(dataclasses.replace(request, target=f"/v1/{self.real}{request.target.removeprefix(root)}"))


@dataclasses.dataclass
class Vending:
    """Hands out keys for one table at a time, to a client that asks for them.

    `field` is where they go: the specification's `storage-credentials`, or `config` as older catalogs have it.
    """

    keys: TemporaryKeys
    address: dict[str, str]
    field: str = "storage-credentials"

    def __call__(self, request: Request, onward: Handler) -> Response:
        renewal = request.path.endswith("/credentials")
        if renewal:
            request = dataclasses.replace(request, target=request.path.removesuffix("/credentials"))
        response = onward(request)
        loads = is_creation(request) or (request.method == "GET" and TABLE.fullmatch(request.path))
        asked = renewal or "vended-credentials" in request.headers.get("x-iceberg-access-delegation", "")
        if response.status != 200 or not loads or not asked:
            return response
        table = response.json()
        location = table["metadata"]["location"]
        keys, expiry = self.keys.issue(location)
        config = keys.properties("s3") | {"s3.session-token-expires-at-ms": str(int(expiry * 1000))}
        scoped = {"storage-credentials": [{"prefix": location, "config": config}]}
        if renewal:
            return answer(200, scoped)
        if self.field == "config":
            return answer(200, table | {"config": self.address | config})
        return answer(200, table | {"config": self.address} | scoped)


def one_entry_a_page(request: Request, onward: Handler) -> Response:
    listing = request.method == "GET" and request.path.endswith(("/namespaces", "/tables"))
    response = onward(request)
    if not listing or response.status != 200:
        return response
    name = "identifiers" if request.path.endswith("/tables") else "namespaces"
    entries, page = response.json()[name], int(request.query.get("pageToken") or 0)
    more = str(page + 1) if page + 1 < len(entries) else None
    return answer(200, {name: entries[page : page + 1], "next-page-token": more})


def current_snapshot_only(request: Request, onward: Handler) -> Response:
    """Nessie keeps history in commits of its own, and shows each table without any."""
    response = onward(request)
    if response.status != 200 or not TABLE.fullmatch(request.path):
        return response
    table = response.json()
    metadata = table["metadata"]
    for history in ("snapshots", "snapshot-log"):
        metadata[history] = [s for s in metadata[history] if s["snapshot-id"] == metadata["current-snapshot-id"]]
    return answer(200, table)
