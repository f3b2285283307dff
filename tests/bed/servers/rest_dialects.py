"""Layers that make the REST catalog refuse what particular services refuse, in their words where those are known."""

import dataclasses
import json
from typing import Any

from bed.servers.rest import is_commit, is_creation, rest_error
from bed.servers.s3 import s3_error
from bed.servers.web import Handler, Layer, Request, Response, answer

# Databricks publishes no complete list. These come from its documentation and from its clients' bug reports.
UNITY_PROPERTIES = (
    "schema.name-mapping.default",
    "write.data.path",
    "write.delete.format.default",
    "write.format.default",
    "write.location-provider.impl",
    "write.metadata.path",
    "write.metadata.previous-versions-max",
    "write.object-storage.enabled",
    "write.parquet.",
)


def updates(request: Request, action: str) -> list[dict[str, Any]]:
    """The updates of one kind in a commit. Any other request has none."""
    return [update for update in request.json()["updates"] if update["action"] == action] if is_commit(request) else []


def unity_properties(request: Request, onward: Handler) -> Response:
    """Unity Catalog lets no client set the table properties that it manages."""
    names = [name for update in updates(request, "set-properties") for name in update["updates"]]
    if is_creation(request):
        names += request.json().get("properties", {})
    if prohibited := sorted(name for name in names if name.startswith(UNITY_PROPERTIES)):
        message = f"INVALID_PARAMETER_VALUE: Table properties contain prohibited keys: {', '.join(prohibited)}"
        return rest_error(400, "BadRequestException", message)
    return onward(request)


def stale_sequence_is_a_bad_request(request: Request, onward: Handler) -> Response:
    """As in Lakekeeper, and in servers built on Iceberg before 1.11."""
    response = onward(request)
    if response.status == 409 and b"older than last sequence number" in response.body:
        message = response.json()["error"]["message"]
        return rest_error(400, "ValidationException", message[message.index("Cannot add snapshot") :])
    return response


def one_snapshot_an_update(request: Request, onward: Handler) -> Response:
    """Before 1.9, Iceberg's parser throws on several ids in one update, and the web server reports that in HTML."""
    for update in updates(request, "remove-snapshots"):
        if len(ids := update["snapshot-ids"]) != 1:
            cause = f"Invalid set of snapshot ids to remove. Expected one value but received: {ids}"
            page = f"<html><head><title>Error 500 java.lang.IllegalArgumentException: {cause}</title></head></html>"
            return Response(500, page.encode(), {"content-type": "text/html"})
    return onward(request)


def polaris_realm(realm: str) -> Layer:
    """Polaris looks for the realm before it routes a request, also one for a token."""
    refusal = rest_error(404, "MissingOrInvalidRealm", "Missing or invalid realm")
    return lambda request, onward: onward(request) if request.headers.get("polaris-realm") == realm else refusal


def nessie_version_2(request: Request, onward: Handler) -> Response:
    """Nessie makes a version 2 table whatever was asked for, fails on an upgrade, and requires `last-column-id`."""
    if any("last-column-id" not in update for update in updates(request, "add-schema")):
        return rest_error(500, "WebApplicationException", "HTTP 400 Bad Request")
    for update in updates(request, "upgrade-format-version"):
        versions = f"current version is 2, requested format version is {update['format-version']}"
        return rest_error(500, "UnsupportedOperationException", f"Implement format version update, {versions}")
    if is_creation(request):
        table = request.json()
        table["properties"] = {"gc.enabled": "false"} | table.get("properties", {}) | {"format-version": "2"}
        request = dataclasses.replace(request, body=json.dumps(table).encode())
    return onward(request)


def announces_nessie(request: Request, onward: Handler) -> Response:
    response = onward(request)
    if not request.path.endswith("/v1/config"):
        return response
    config = response.json()
    config["overrides"]["nessie.is-nessie-catalog"] = "true"
    return answer(200, config)


def no_staged_creation(request: Request, onward: Handler) -> Response:
    """As in S3 Tables."""
    if is_creation(request) and request.json().get("stage-create"):
        return rest_error(400, "BadRequestException", "Stage-create is currently not supported")
    return onward(request)


def table_bucket(request: Request, onward: Handler) -> Response:
    """A layer for the store. The bucket of an S3 Tables table can be neither listed nor deleted from."""
    if request.method == "GET" and "list-type" in request.query:
        return s3_error(405, "MethodNotAllowed")
    if (request.method == "DELETE" and "uploadId" not in request.query) or "delete" in request.query:
        return s3_error(403, "AccessDenied")
    return onward(request)
