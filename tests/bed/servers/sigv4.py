"""AWS signatures, checked and made by botocore."""

import dataclasses
import hashlib
import re
import secrets
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from bed.servers.web import HOP_HEADERS, Request

REGION = "eu-west-1"
AUTHORIZATION = re.compile(r"AWS4-HMAC-SHA256 Credential=(\w+)/\S+, ?SignedHeaders=(\S+), ?Signature=(\w+)")


class Keys(NamedTuple):
    key_id: str
    secret: str
    token: str | None = None

    @classmethod
    def random(cls, temporary: bool = False) -> Self:
        return cls(f"KEY{secrets.token_hex(8)}", secrets.token_hex(20), secrets.token_hex(24) if temporary else None)

    def properties(self, prefix: str) -> dict[str, str]:
        return self._named(f"{prefix}.access-key-id", f"{prefix}.secret-access-key", f"{prefix}.session-token")

    def environment(self) -> dict[str, str]:
        return self._named("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

    def _named(self, *names: str) -> dict[str, str]:
        return {name: value for name, value in zip(names, self, strict=True) if value}


def key_id(request: Request) -> str | None:
    found = AUTHORIZATION.fullmatch(request.headers.get("authorization", ""))
    return found[1] if found else None


def signed_by(request: Request, keys: Keys, service: str) -> bool:
    found = AUTHORIZATION.fullmatch(request.headers.get("authorization", ""))
    if not found or found[1] != keys.key_id or request.headers.get("x-amz-security-token") != keys.token:
        return False
    # botocore trusts this header, so it is checked here. Only S3 accepts a body that is not signed.
    digest = hashlib.sha256(request.body).hexdigest()
    stated = request.headers.get("x-amz-content-sha256", digest)
    if stated != digest and (service, stated) != ("s3", "UNSIGNED-PAYLOAD"):
        return False
    headers = {name: request.headers.get(name, "") for name in found[2].split(";")}
    copy = AWSRequest(request.method, f"http://{request.headers['host']}{request.target}", headers, request.body)
    copy.context["timestamp"] = request.headers["x-amz-date"]
    signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials(*keys), service, REGION)
    # botocore signs a query as it is written, whereas AWS decodes it and encodes it again.
    copy.url, copy.params = copy.url.partition("?")[0], request.query
    signer.headers_to_sign = lambda _: copy.headers
    return found[3] == signer.signature(signer.string_to_sign(copy, signer.canonical_request(copy)), copy)


def signed_for_s3(request: Request, keys: Keys, url: str) -> Request:
    """The request as the owner of `keys` would send it to the server at `url`."""
    dropped = {*HOP_HEADERS, "authorization", "host", "x-amz-date", "x-amz-content-sha256", "x-amz-security-token"}
    headers = {name: value for name, value in request.headers.items() if name not in dropped}
    copy = AWSRequest(request.method, url + request.path, headers, request.body, request.query)
    S3SigV4Auth(Credentials(*keys), "s3", REGION).add_auth(copy)
    signed = {name.lower(): value for name, value in copy.headers.items()}
    return dataclasses.replace(request, headers={**signed, "host": urlsplit(url).netloc})
