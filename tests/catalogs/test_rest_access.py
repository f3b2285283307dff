"""How a REST catalog is found and authenticated with. A proxy adds each demand to the real catalog."""

import time

import pytest

from bed.process import wait_until
from bed.servers import sigv4
from bed.servers.oauth import Issuer
from bed.servers.pki import Authority
from bed.servers.rest import Mount, Vending, bearer, bearer_token, one_entry_a_page, signed, token_endpoint
from bed.servers.s3 import TemporaryKeys
from bed.servers.sigv4 import REGION, Keys
from bed.servers.web import forward

TABLE_BUCKET = "arn%3Aaws%3As3tables%3Aeu-west-1%3A111122223333%3Abucket%2Flake"


def test_bearer_token_and_custom_headers_go_with_every_request(shop, front):
    proxy = front(bearer("a-static-token".__eq__), properties={"token": "a-static-token", "header.X-Tenant": "blue"})
    shop.sync()
    shop.assert_exact()
    assert not proxy.requests(401)
    assert {request.headers.get("x-tenant") for request in proxy.requests()} == {"blue"}


@pytest.mark.parametrize("client", ["frazil", ""], ids=["id and secret", "secret alone"])
def test_oauth_defaults_to_the_catalogs_own_endpoint_and_scope(shop, front, client):
    issuer = Issuer("catalog", client)
    front(token_endpoint(issuer), bearer(issuer.accepts), properties={"credential": issuer.credential})
    shop.sync()
    shop.assert_exact()
    assert len(issuer.expiry) == 1


def start_with_oauth(shop, broker, front, serve, issuer, refusal=401):
    endpoint = f"{serve(issuer).url}/realms/lake/token"
    properties = {"credential": issuer.credential, "oauth2-server-uri": endpoint, "scope": issuer.scope}
    proxy = front(bearer(issuer.accepts, refusal), properties=properties)
    shop.publish_to(broker)
    shop.change()
    worker = shop.frazil.start()
    shop.wait_for(worker)
    return proxy, worker


def test_a_token_that_expires_mid_run_is_renewed_unasked(shop, broker, front, serve):
    issuer = Issuer("PRINCIPAL_ROLE:ALL", lifetime=3)
    proxy, worker = start_with_oauth(shop, broker, front, serve, issuer)
    old = dict(issuer.expiry)
    wait_until(lambda: time.time() > max(old.values()) + 1, "the first tokens to expire")
    proxy.log.clear()
    shop.change()
    shop.wait_for(worker)

    assert worker.stop() == 0
    shop.assert_exact()
    assert not old.keys() & map(bearer_token, proxy.requests())


@pytest.mark.parametrize("refusal", [401, 419])
def test_a_token_that_is_refused_early_is_replaced(shop, broker, front, serve, refusal):
    issuer = Issuer("lakekeeper")
    proxy, worker = start_with_oauth(shop, broker, front, serve, issuer, refusal)
    issuer.revoke_all()
    shop.change()
    shop.wait_for(worker)

    assert worker.stop() == 0
    shop.assert_exact()
    assert proxy.requests(refusal)


@pytest.mark.parametrize(
    ("prefix", "config", "properties"),
    [
        ("", None, {}),
        ("catalogs/main", None, {}),
        ("main%7Cwarehouse", None, {}),
        ("mine", {}, {"prefix": "mine"}),
        ("mine", {"defaults": {"prefix": "theirs"}}, {"prefix": "mine"}),
        ("theirs", {"overrides": {"prefix": "theirs"}}, {"prefix": "mine"}),
        ("theirs", {"defaults": {"prefix": "theirs"}}, {}),
    ],
    ids=["none", "with a slash", "escaped", "the user's", "over a default", "under an override", "a default"],
)
def test_prefix(shop, front, prefix, config, properties):
    proxy = front(Mount(shop.name, "/api/catalog", "a warehouse/1", prefix, config), properties=properties)
    shop.frazil.configure(catalog={"uri": f"{proxy.url}/api/catalog/", "warehouse": "a warehouse/1"})
    shop.sync()
    shop.assert_exact()
    assert not proxy.requests(400)


def test_the_server_may_override_the_address(shop, front, serve, rest):
    moved = serve(forward(rest.url))
    overrides = {"uri": moved.url, "prefix": shop.name}
    proxy = front(Mount(shop.name, warehouse=shop.name, config={"overrides": overrides}))
    shop.sync()
    shop.assert_exact()
    assert {request.path for request in proxy.requests()} == {"/v1/config"}


def test_listings_are_read_to_their_last_page(shop, front):
    front(one_entry_a_page)
    shop.sync()
    for namespace, table in (("a", "a"), (f"{shop.name}_public", "a"), (f"{shop.name}_public", "b")):
        shop.catalog.create_namespace_if_not_exists(namespace)
        shop.catalog.create_table(f"{namespace}.{table}", shop.load().schema())
    assert shop.table in shop.frazil.tables()


def test_private_authority(shop, front, authority, tmp_path):
    proxy = front(tls=authority.server_context(), properties={"ssl.ca-file": Authority(tmp_path / "other").file})
    assert "certificate" in shop.frazil.call("status", status=1).stderr
    assert not proxy.log

    shop.frazil.configure(catalog={"properties": {"ssl.ca-file": authority.file}})
    shop.sync()
    shop.assert_exact()


@pytest.mark.parametrize(("service", "prefix"), [("glue", "catalogs/111122223333"), ("s3tables", TABLE_BUCKET)])
def test_sigv4_signatures_pass_botocores_check(shop, front, service, prefix):
    keys = Keys.random(temporary=True)
    warehouse = "arn:aws:s3tables:eu-west-1:111122223333:bucket/lake"
    signing = {"rest.sigv4-enabled": "true", "rest.signing-name": service, "rest.signing-region": REGION}
    proxy = front(signed(keys, service), Mount(shop.name, "/iceberg", warehouse, prefix), properties=signing)
    shop.frazil.configure(catalog={"uri": f"{proxy.url}/iceberg", "warehouse": warehouse})
    shop.frazil.env = keys.environment()
    shop.sync(2)

    shop.assert_exact()
    assert shop.table in shop.frazil.tables()
    assert not proxy.requests(403)


@pytest.mark.parametrize("field", ["storage-credentials", "config"])
def test_vended_credentials_are_renewed_before_they_expire(shop, broker, front, serve, s3, field):
    vault = TemporaryKeys(lifetime=4)
    gate = serve(s3.as_owner, vault)
    # The catalog's keys must win over these. The address is given too, so that no request can go astray.
    front(Vending(vault, s3.address(gate.url), field), storage=s3.address(gate.url))
    shop.publish_to(broker)
    shop.change()
    worker = shop.frazil.start()
    shop.wait_for(worker)
    old = {key: expiry for key, (_, _, expiry) in dict(vault.issued).items()}
    wait_until(lambda: time.time() > max(old.values()) + 1, "the first credentials to expire")
    assert not gate.requests(403)
    gate.log.clear()
    shop.change()
    shop.wait_for(worker)

    assert worker.stop() == 0
    shop.assert_exact()
    assert not gate.requests(403)
    assert not old.keys() & map(sigv4.key_id, gate.requests())
