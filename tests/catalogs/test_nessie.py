"""Nessie through its REST endpoint. It has no format version 3, and shows only a table's current snapshot."""

import pytest

from bed.jobs.sink import assert_mentions
from bed.readers import current_format
from bed.servers.nessie import Nessie
from bed.servers.rest import current_snapshot_only
from bed.servers.rest_dialects import announces_nessie, nessie_version_2

WANTS_VECTORS = {"deletes": "vector", "readers": ["databricks"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory, s3):
    with Nessie(tmp_path_factory.mktemp("nessie"), s3) as started:
        yield started


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.full)])
def nessie(request, shop, s3):
    if request.param == "real":
        real = request.getfixturevalue("server")
        shop.use(real.client(), type="rest", uri=real.url, properties=s3.properties())
    else:
        request.getfixturevalue("front")(announces_nessie, nessie_version_2, current_snapshot_only)


def refusal(shop, command):
    done = shop.frazil.call(command, "--from-file", shop.dump, status=None, timeout=20)
    assert done.returncode in (1, 2), done.stdout
    return done.stdout + done.stderr


def test_position_deletes(shop, nessie):
    shop.change()
    shop.frazil.call("check", "--from-file", shop.dump)
    shop.sync(3)
    shop.frazil.call("check", "--from-file", shop.dump)
    shop.assert_exact()
    assert current_format(shop.load()) == "position"


def test_a_new_column(shop, nessie):
    shop.sync()
    shop.frazil.configure(defaults={"metadata_columns": ["offset"]})
    shop.sync()
    assert "_offset" in shop.load().schema().column_names


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize("setting", WANTS_VECTORS)
def test_vectors_are_refused_before_a_table_is_made(shop, nessie, setting, command):
    shop.frazil.configure(defaults={setting: WANTS_VECTORS[setting]})
    shop.change()
    assert_mentions(refusal(shop, command), "version 3", setting)
    assert not shop.catalog.table_exists(shop.table)


@pytest.mark.parametrize("command", ["check", "run"])
def test_a_change_to_vectors_is_refused_and_can_be_taken_back(shop, nessie, command):
    shop.sync()
    shop.frazil.configure(defaults={"deletes": "vector"})
    shop.change()
    assert_mentions(refusal(shop, command), "version 3", "deletes")

    shop.frazil.configure(defaults={"deletes": "position"})
    shop.run()
    shop.assert_exact()


def test_an_upgrade_that_an_unrecognised_server_cannot_make_is_not_retried(shop, front):
    front(nessie_version_2)
    shop.frazil.configure(defaults={"deletes": "vector"})
    shop.change()
    assert_mentions(refusal(shop, "run"), "format version")


@pytest.mark.full
def test_a_client_without_keys_has_nessie_sign_its_requests(shop, server, s3):
    shop.use(server.client(), type="rest", uri=server.url, properties=s3.address())
    shop.sync(2)
    shop.assert_exact()
