"""Object stores, with the embedded catalog, so that Frazil writes the metadata files too."""

import json
import random

import pytest
from pyiceberg.catalog.sql import SqlCatalog

from bed.servers.azurite import ACCOUNT
from bed.servers.faults import always, first_attempts
from bed.servers.s3 import BUCKET, GoogleDialect, TemporaryKeys, s3_error
from bed.servers.sigv4 import REGION
from bed.servers.web import HANG_UP, answer, forward


def store_in(shop, warehouse, properties, reader_properties):
    database = shop.frazil.directory / "catalog.db"
    client = SqlCatalog("frazil", uri=f"sqlite:///{database}", **reader_properties)
    shop.use(client, uri=f"sqlite:{database}", warehouse=warehouse, properties=properties)


def store_in_s3(shop, s3, properties, scheme="s3"):
    store_in(shop, f"{scheme}://{BUCKET}/{shop.name}", properties, s3.properties())


def store_in_azure(shop, azurite, properties):
    store_in(
        shop, azurite.location(shop.name), {"adls.endpoint": azurite.url, **properties}, azurite.reader_properties()
    )


def store_in_gcs(shop, s3, serve):
    gate = serve(s3.as_owner, GoogleDialect("a-google-token"))
    properties = {"gcs.service.host": gate.url, "gcs.oauth2.token": "a-google-token"}
    store_in(
        shop, f"gs://{BUCKET}/{shop.name}", properties, s3.properties() | {"py-io-impl": "bed.servers.s3.GoogleIO"}
    )
    return gate


@pytest.mark.parametrize("scheme", ["s3", "s3a"])
def test_s3(shop, s3, scheme):
    store_in_s3(shop, s3, s3.properties(), scheme)
    # These values need escaping once as a directory's name, and again in a request.
    shop.frazil.configure(defaults={"partition_by": ["truncate(15, note)"], "deletes": "vector"})
    shop.sync(2)
    shop.assert_exact()
    assert any(name.endswith(".puffin") for name in s3.objects(shop.name))


def test_s3_takes_its_settings_from_the_environment(shop, s3, serve):
    vault = TemporaryKeys()
    gate = serve(s3.as_owner, vault)
    keys, _ = vault.issue(f"s3://{BUCKET}/{shop.name}")
    shop.frazil.env = keys.environment() | {"AWS_ENDPOINT_URL": gate.url, "AWS_REGION": REGION}
    store_in_s3(shop, s3, {})
    shop.sync()
    shop.assert_exact()


def test_s3_takes_credentials_from_a_profile(shop, s3, monkeypatch, tmp_path):
    for name in s3.keys.environment():
        monkeypatch.delenv(name)
    file = tmp_path / "credentials"
    file.write_text(
        "[default]\naws_access_key_id = OTHER\naws_secret_access_key = other\n\n"
        f"[lake]\naws_access_key_id = {s3.keys.key_id}\naws_secret_access_key = {s3.keys.secret}\n"
    )
    shop.frazil.env = {"AWS_SHARED_CREDENTIALS_FILE": str(file), "AWS_PROFILE": "lake"}
    store_in_s3(shop, s3, s3.address())
    shop.sync()
    shop.assert_exact()


def test_s3_takes_credentials_from_a_containers_agent(shop, s3, serve, monkeypatch, tmp_path):
    for name in s3.keys.environment():
        monkeypatch.delenv(name)
    vault = TemporaryKeys()
    keys, _ = vault.issue(f"s3://{BUCKET}/{shop.name}")
    grant = {"AccessKeyId": keys.key_id, "SecretAccessKey": keys.secret, "Token": keys.token}
    agent = serve(lambda _: answer(200, {**grant, "Expiration": "2100-01-01T00:00:00Z"}))
    (tmp_path / "token").write_text("the-pods-token")
    shop.frazil.env = {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{agent.url}/v1/credentials",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(tmp_path / "token"),
    }
    store_in_s3(shop, s3, s3.address(serve(s3.as_owner, vault).url))
    shop.sync()
    shop.assert_exact()
    assert {request.headers["authorization"] for request in agent.requests()} == {"the-pods-token"}


@pytest.mark.parametrize(
    ("fault", "lands"), [(s3_error(503, "SlowDown"), False), (HANG_UP, True)], ids=["slow down", "no answer"]
)
def test_s3_requests_are_retried(shop, s3, serve, fault, lands):
    gate = serve(forward(s3.url), first_attempts(lambda _: True, fault, lands))
    store_in_s3(shop, s3, s3.properties() | s3.address(gate.url))
    shop.sync(2)
    shop.assert_exact()
    assert {"GET", "PUT"} <= {request.method for request in gate.requests(fault.status)}


def test_a_delete_that_the_store_refuses_fails_the_maintenance(shop, s3, serve):
    gate = serve(forward(s3.url))
    store_in_s3(shop, s3, s3.properties() | s3.address(gate.url))
    shop.sync(3)
    gate.layers.append(always(lambda sent: sent.method == "DELETE" or "delete" in sent.query, s3_error(403, "Denied")))
    done = shop.frazil.call("maintain", "--set=history.min_age=0s", "--set=history.max_snapshots=1", status=1)
    assert gate.requests(403)
    assert "deleting a file: s3://" in done.stderr
    shop.assert_exact()


def test_azure_with_an_account_key(shop, azurite):
    store_in_azure(shop, azurite, {"adls.account-name": ACCOUNT, "adls.account-key": azurite.key})
    shop.frazil.configure(defaults={"partition_by": ["truncate(15, note)"]})
    shop.sync(3)
    shop.assert_exact()
    assert shop.load().location().startswith(azurite.location(shop.name))


@pytest.mark.parametrize(
    "name", ["adls.sas-token", f"adls.sas-token.{ACCOUNT}.dfs.core.windows.net"], ids=["own", "as vended"]
)
def test_azure_with_a_sas_token(shop, azurite, name):
    store_in_azure(shop, azurite, {name: azurite.sas_token()})
    shop.sync(2)
    shop.assert_exact()


def test_azure_takes_its_key_from_the_environment(shop, azurite):
    shop.frazil.env = {"AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT, "AZURE_STORAGE_ACCOUNT_KEY": azurite.key}
    store_in_azure(shop, azurite, {})
    shop.sync()
    shop.assert_exact()


def test_gcs_stand_in(shop, s3, serve):
    gate = store_in_gcs(shop, s3, serve)
    shop.sync(2)
    shop.assert_exact()
    assert not gate.requests(401)


@pytest.mark.parametrize("store", ["s3", "gcs", "azure"])
def test_a_large_file_is_uploaded_in_parts(shop, s3, serve, store, request):
    if store == "s3":
        gate = serve(forward(s3.url))
        store_in_s3(shop, s3, s3.properties() | s3.address(gate.url))
    elif store == "gcs":
        gate = store_in_gcs(shop, s3, serve)
    else:
        azurite = request.getfixturevalue("azurite")
        gate = serve(forward(azurite.url))
        store_in_azure(shop, azurite, {"adls.endpoint": f"{gate.url}/{ACCOUNT}", "adls.account-key": azurite.key})
    noise = random.Random(0)
    values = [noise.randbytes(64 << 10).hex() for _ in range(400)]
    dump = shop.frazil.directory / "large.jsonl"
    with dump.open("w") as file:
        for offset, value in enumerate(values):
            record = {"topic": "large.blobs", "partition": 0, "offset": offset, "payload": json.dumps({"blob": value})}
            print(json.dumps(record), file=file)
    shop.frazil.configure(commit={"interval": "10min", "size": "128MiB"}, memory={"limit": "2GiB"})
    shop.frazil.run("--from-file", dump)

    assert sorted(shop.catalog.load_table("large.blobs").scan().to_arrow()["blob"].to_pylist()) == sorted(values)
    assert sum(bool({"partNumber", "blockid"} & sent.query.keys()) for sent in gate.requests()) > 1
