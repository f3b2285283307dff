"""An OAuth2 token endpoint for the client credentials grant."""

import base64
import json
import secrets
import time
from urllib.parse import parse_qsl, unquote_plus

from bed.servers.web import Request, Response, answer


class Issuer:
    """Knows one client, whose id may be empty. `expiry` holds each token given out, with the time when it ends."""

    def __init__(self, scope: str, client: str = "frazil", lifetime: int = 3600) -> None:
        self.scope = scope
        self.client = client
        # With characters that a form must escape.
        self.secret = f"{secrets.token_hex(8)}+/={secrets.token_hex(8)}"
        self.lifetime = lifetime
        self.expiry: dict[str, float] = {}

    @property
    def credential(self) -> str:
        """As Iceberg's clients take it."""
        return f"{self.client}:{self.secret}" if self.client else self.secret

    def __call__(self, request: Request) -> Response:
        form = dict(parse_qsl(request.body.decode()))
        sent = (form.get("client_id", ""), form.get("client_secret", ""))
        scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
        if scheme == "Basic":
            client, _, secret = base64.b64decode(encoded).decode().partition(":")
            # The standard escapes both parts; many clients do not, and servers put up with it.
            sent = (client, secret if secret == self.secret else unquote_plus(secret))
        if form.get("grant_type") != "client_credentials":
            return answer(400, {"error": "unsupported_grant_type"})
        if sent != (self.client, self.secret):
            # Some servers repeat what they were sent, and that must not reach a log either.
            return answer(401, {"error": "invalid_client", "error_description": f"no client {':'.join(sent)}"})
        if form.get("scope") != self.scope:
            return answer(400, {"error": "invalid_scope"})
        return answer(200, {"access_token": self.token(), "token_type": "bearer", "expires_in": self.lifetime})

    def token(self) -> str:
        """An unsigned JWT, which a Kafka broker's default validator accepts until it expires."""
        now = time.time()
        claims = {"sub": "frazil", "iat": now, "exp": now + self.lifetime, "scope": self.scope}
        parts = ({"alg": "none"}, {**claims, "jti": secrets.token_hex(8)})
        token = "".join(
            base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts
        )
        self.expiry[token] = now + self.lifetime
        return token

    def accepts(self, token: str) -> bool:
        return time.time() < self.expiry.get(token, 0)

    def revoke_all(self) -> None:
        self.expiry = dict.fromkeys(list(self.expiry), 0.0)
