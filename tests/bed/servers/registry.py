"""A stand-in for Confluent's schema registry: the routes that its serializers and Frazil use."""

import json
import threading
from collections.abc import Mapping, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from bed.process import HOST


class Registry:
    """Serves on loopback until closed.

    `requests` lists the paths asked for. While `outage` holds an HTTP status, that is every answer.
    With `authorization` set, a request needs that value in its Authorization header.
    """

    def __init__(self) -> None:
        self.requests: list[str] = []
        self.outage: int | None = None
        self.authorization: str | None = None
        self._schemas: list[dict[str, Any]] = []
        self._subjects: dict[str, list[int]] = {}
        self._lock = threading.Lock()
        self._server = _Server(self)
        self.url = f"http://{HOST}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def register(
        self, subject: str, schema: object, references: Sequence[Mapping[str, Any]] = (), schema_type: str = "AVRO"
    ) -> int:
        """Returns the schema's id. A reference has a `name`, a `subject` and a `version`, which counts from 1."""
        entry: dict[str, Any] = {"schema": schema if isinstance(schema, str) else json.dumps(schema)}
        # The real registry leaves both fields out when they have their defaults.
        if references:
            entry["references"] = list(references)
        if schema_type != "AVRO":
            entry["schemaType"] = schema_type
        with self._lock:
            if entry not in self._schemas:
                self._schemas.append(entry)
            schema_id = self._schemas.index(entry) + 1
            versions = self._subjects.setdefault(subject, [])
            if schema_id not in versions:
                versions.append(schema_id)
        return schema_id

    def answer(self, method: str, path: str, authorization: str | None, body: bytes) -> tuple[int, object]:
        self.requests.append(path)
        if self.outage:
            return _error(self.outage * 100 + 1, "The registry is out of service")
        if self.authorization not in (None, authorization):
            return _error(40101, "Unauthorized")
        match [method, *map(unquote, path.strip("/").split("/"))]:
            case ["GET", "schemas", "ids", number]:
                if number.isdigit() and 1 <= int(number) <= len(self._schemas):
                    return 200, self._schemas[int(number) - 1]
                return _error(40403, f"Schema {number} not found")
            case ["GET", "subjects"]:
                return 200, list(self._subjects)
            case ["GET", "subjects", subject, "versions", version]:
                return self._version(subject, version)
            case ["POST", "subjects", subject, "versions"]:
                sent = json.loads(body)
                kind = sent.get("schemaType") or "AVRO"
                return 200, {"id": self.register(subject, sent["schema"], sent.get("references") or (), kind)}
        return _error(40400, "No such route")

    def _version(self, subject: str, version: str) -> tuple[int, object]:
        ids = self._subjects.get(subject)
        if not ids:
            return _error(40401, f"Subject '{subject}' not found")
        number = len(ids) if version in ("latest", "-1") else int(version)
        if not 1 <= number <= len(ids):
            return _error(40402, f"Version {version} not found")
        schema_id = ids[number - 1]
        return 200, {"subject": subject, "version": number, "id": schema_id, **self._schemas[schema_id - 1]}


def _error(code: int, message: str) -> tuple[int, object]:
    return code // 100, {"error_code": code, "message": message}


class _Server(ThreadingHTTPServer):
    def __init__(self, registry: Registry) -> None:
        super().__init__((HOST, 0), _Handler)
        self.registry = registry


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, authorization = urlsplit(self.path).path, self.headers.get("Authorization")
        status, answer = self.server.registry.answer(self.command, path, authorization, sent)
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_: object) -> None:
        pass
