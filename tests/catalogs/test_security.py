"""Secured brokers and registries, and what becomes of the secrets."""

import secrets
import time
from urllib.parse import quote

import pytest

from bed.process import wait_until
from bed.servers.oauth import Issuer
from bed.servers.pki import Authority
from bed.servers.rest import Vending, bearer, token_endpoint
from bed.servers.s3 import TemporaryKeys
from bed.servers.secure_kafka import SCOPE, USER
from bed.servers.web import basic, forward
from bed.sources.orders import Encoder


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_sasl_over_tls(shop, broker, mechanism):
    shop.publish_to(broker)
    shop.frazil.configure(kafka=broker.sasl(mechanism, username=USER, password="${env:KAFKA_PASSWORD}"))
    shop.frazil.env = {"KAFKA_PASSWORD": broker.password}
    shop.sync(2)
    shop.assert_exact()


def test_mutual_tls(shop, broker, authority):
    shop.publish_to(broker)
    identity = authority.issue("frazil", password="opens-the-key")
    properties = {"security.protocol": "SSL", "ssl.ca.location": authority.file, "ssl.key.password": "opens-the-key"}
    properties |= {"ssl.key.location": identity, "ssl.certificate.location": identity}
    shop.frazil.configure(kafka={"brokers": broker.mtls_brokers, "properties": properties})
    shop.sync()
    shop.assert_exact()


@pytest.mark.full
def test_a_rotated_certificate_is_read_again(shop, broker, authority):
    shop.publish_to(broker)
    identity = authority.issue("rotated")
    properties = {"security.protocol": "SSL", "ssl.ca.location": authority.file}
    properties |= {"ssl.key.location": identity, "ssl.certificate.location": identity}
    shop.frazil.configure(kafka={"brokers": broker.mtls_brokers, "properties": properties})
    shop.sync()
    with shop.frazil.start("--listen", "off") as worker:
        shop.change()
        shop.wait_for(worker)
        authority.issue("rotated")
        told = "connect again, for the change of `kafka.properties.ssl.certificate.location`"
        worker.wait_until(lambda: told in worker.output(), "new clients", 20)
        shop.change()
        shop.wait_for(worker)
    shop.assert_exact()


def oauthbearer(broker, issuer, endpoint):
    return broker.sasl(
        "OAUTHBEARER",
        oauthbearer_token_endpoint_url=f"{endpoint.url}/token",
        oauthbearer_client_id=issuer.client,
        oauthbearer_client_secret=issuer.secret,
        oauthbearer_scope=SCOPE,
    )


def test_oauthbearer_outlives_its_token(shop, broker, serve):
    issuer = Issuer(SCOPE, lifetime=8)
    shop.publish_to(broker)
    shop.frazil.configure(kafka=oauthbearer(broker, issuer, serve(issuer)))
    shop.change()
    worker = shop.frazil.start()
    shop.wait_for(worker)
    old = dict(issuer.expiry)
    wait_until(lambda: time.time() > max(old.values()) + 1, "the first tokens to expire")
    shop.change()
    shop.wait_for(worker)

    assert worker.stop() == 0
    shop.assert_exact()
    assert len(issuer.expiry) > len(old)


def test_dead_letters_and_status_authenticate_too(shop, broker, serve):
    issuer = Issuer(SCOPE)
    shop.publish_to(broker)
    letters = broker.create_topic(f"{shop.name}-letters")
    errors = {"tolerance": "all", "topic": letters}
    # Copied from a librdkafka client's settings, where it turns on that library's own token fetching.
    method = {"properties": {"sasl.oauthbearer.method": "oidc"}}
    shop.frazil.configure(kafka=oauthbearer(broker, issuer, serve(issuer)), errors=errors).configure(kafka=method)
    shop.change()
    broker.send(shop.topic, [(b"{", b"{")], partition=0)
    shop.run()

    shop.assert_exact()
    assert [letter.value() for letter in broker.read(letters)] == [b"{"]
    assert shop.frazil.tables()[shop.table]["lag"] == 0


@pytest.mark.parametrize(
    ("settings", "authorization"),
    [({"username": "key", "password": "se:cr@t"}, basic("key", "se:cr@t")), ({"token": "a-token"}, "Bearer a-token")],
    ids=["basic", "bearer"],
)
def test_registry_over_tls(shop, broker, registry, serve, authority, settings, authorization):
    shop.publish_to(broker, Encoder("avro", registry))
    registry.authorization = authorization
    proxy = serve(forward(registry.url), tls=authority.server_context())
    shop.frazil.configure(schema_registry={"url": proxy.url, "ca_file": authority.file, **settings})
    shop.sync()
    shop.assert_exact()
    assert not proxy.requests(401)


def test_a_registry_with_an_unknown_certificate_gets_no_password(shop, broker, registry, serve, tmp_path):
    shop.publish_to(broker, Encoder("avro", registry))
    proxy = serve(forward(registry.url), tls=Authority(tmp_path / "other").server_context())
    shop.frazil.configure(schema_registry={"url": proxy.url, "username": "key", "password": "secret"})
    shop.change()
    worker = shop.frazil.start()
    wait_until(lambda: "certificate" in worker.output(), "a word on the certificate")
    assert not proxy.log


@pytest.fixture
def guarded(shop, broker, registry, front, serve, s3, tmp_path):
    """Puts a secret in front of every service. Returns a function that lists all secrets so far."""
    issuer, vault, registry_password, api_key = (
        Issuer("catalog"),
        TemporaryKeys(),
        *(secrets.token_hex(12) for _ in "ab"),
    )
    registry.authorization = basic("key", registry_password)
    (tmp_path / "credential").write_text(issuer.credential + "\n")
    gate = serve(s3.as_owner, vault)
    properties = {"credential": f"${{file:{tmp_path / 'credential'}}}", "header.X-Api-Key": "${env:API_KEY}"}
    layers = token_endpoint(issuer), bearer(issuer.accepts), Vending(vault, s3.address(gate.url))
    front(*layers, properties=properties, storage=s3.address(gate.url))
    shop.publish_to(broker, Encoder("avro", registry))
    shop.frazil.configure(
        kafka=broker.sasl("SCRAM-SHA-512", username=USER, password="${env:KAFKA_PASSWORD}"),
        schema_registry={"url": registry.url, "username": "key", "password": "${env:REGISTRY_PASSWORD}"},
    )
    shop.frazil.env = {"KAFKA_PASSWORD": broker.password, "REGISTRY_PASSWORD": registry_password, "API_KEY": api_key}
    shop.change()

    def known():
        vended = [secret for keys, _, _ in vault.issued.values() for secret in keys[1:]]
        fixed = [broker.password, registry_password, registry.authorization.split()[1], api_key]
        return [*fixed, issuer.secret, quote(issuer.secret, safe=""), *issuer.expiry, *vended]

    return known


def outputs(frazil, *commands):
    calls = [frazil.call(*command.split(), status=None, timeout=120) for command in commands]
    return "".join(call.stdout + call.stderr for call in calls)


def test_secrets_are_in_no_output_and_no_file(shop, s3, guarded):
    shop.frazil.env["FRAZIL_LOG"] = "trace"
    shop.frazil.configure(kafka={"properties": {"debug": "security,conf"}})
    text = shop.run() + outputs(shop.frazil, "check", "status", "status --json", f"scan {shop.table}")
    shop.assert_exact()

    state = [file.read_bytes() for file in shop.frazil.state_dir.rglob("*") if file.is_file()]
    everything = b"".join([text.encode(), *state, *s3.objects(shop.name).values()])
    assert not [secret for secret in guarded() if secret.encode() in everything]


@pytest.mark.parametrize("wrong", ["KAFKA_PASSWORD", "REGISTRY_PASSWORD", "credential"])
def test_a_refused_secret_is_not_shown(shop, guarded, wrong):
    mistake = secrets.token_hex(12)
    if wrong == "credential":
        (shop.frazil.directory / "credential").write_text(f"frazil:{mistake}")
    else:
        shop.frazil.env[wrong] = mistake
    checked = shop.frazil.call("check", status=1)
    text = checked.stdout + checked.stderr + outputs(shop.frazil, "status --json")
    assert not [secret for secret in [mistake, *guarded()] if secret in text]


def test_a_token_that_the_catalog_repeats_is_not_shown(shop, front):
    issuer = Issuer("catalog")
    proxy = front(token_endpoint(issuer), bearer(lambda _: False), properties={"credential": issuer.credential})
    shop.change()
    text = shop.run(status=1) + outputs(shop.frazil, "status")
    assert proxy.requests(401)
    assert not [token for token in issuer.expiry if token in text]


def test_a_password_in_the_catalogs_address_is_not_shown(shop, postgres):
    uri = postgres.uri("no_such_database").replace("@", ":${env:PASSWORD}@")
    shop.frazil.configure(catalog={"uri": uri, "warehouse": shop.frazil.warehouse.as_uri()})
    shop.frazil.env = {"PASSWORD": "correct-horse"}
    text = outputs(shop.frazil, "status", "check")
    assert "no_such_database" in text
    assert "correct-horse" not in text
