"""moto's Glue, and a layer that adds the two checks that moto leaves out."""

import sys
import threading
from pathlib import Path
from typing import Any, Self

import boto3

from bed.process import HOST, Process, free_port
from bed.servers import sigv4
from bed.servers.sigv4 import REGION, Keys
from bed.servers.web import Handler, Request, Response, answer, forward


def operation(request: Request) -> str:
    return request.headers.get("x-amz-target", "").removeprefix("AWSGlue.")


def glue_error(kind: str, status: int = 400) -> Response:
    return answer(status, {"__type": kind, "Message": "Refused by the test bed"})


class Glue:
    def __init__(self, directory: Path) -> None:
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        self.keys = Keys.random()
        self.process = Process([sys.executable, "-m", "moto.server", "-H", HOST, "-p", port], directory / "moto.log")
        self.process.wait_for_port(port)
        session = boto3.Session(self.keys.key_id, self.keys.secret, region_name=REGION)
        self.client = session.client("glue", endpoint_url=self.url)
        self._updating = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    def empty(self) -> None:
        forward(self.url)(Request("POST", "/moto-api/reset"))

    def properties(self, url: str | None = None) -> dict[str, str]:
        return {"glue.endpoint": url or self.url, "glue.region": REGION, **self.keys.properties("glue")}

    def table(self, name: str) -> dict[str, Any]:
        database, table = name.split(".")
        return dict(self.client.get_table(DatabaseName=database, Name=table)["Table"])

    def strictly(self, request: Request, onward: Handler) -> Response:
        """Checks the signature, and refuses an update of any version but the current one, as Glue does."""
        if not sigv4.signed_by(request, self.keys, "glue"):
            return glue_error("InvalidSignatureException")
        if operation(request) != "UpdateTable":
            return onward(request)
        update = request.json()
        with self._updating:
            current = self.table(f"{update['DatabaseName']}.{update['TableInput']['Name']}")["VersionId"]
            # Without a VersionId Glue overwrites blindly.
            if update.get("VersionId", current) != current:
                return glue_error("ConcurrentModificationException")
            return onward(request)
