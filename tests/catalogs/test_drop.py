"""`drop`, and the expiry of a changelog whose table is gone, in the catalogs other than SQL."""

import pytest
from pyiceberg.catalog.glue import GlueCatalog

from bed.jobs.sink import assert_mentions
from bed.servers.faults import always
from bed.servers.hive import Hive
from bed.servers.rest import rest_error, signed
from bed.servers.rest_dialects import table_bucket
from bed.servers.s3 import BUCKET, s3_error
from bed.servers.sigv4 import REGION
from bed.servers.web import forward

pytestmark = pytest.mark.full

INTERNAL = "frazil_internal"
AT_ONCE = "--set=changelog.retention=0s"


@pytest.fixture(scope="module")
def hive(tmp_path_factory):
    with Hive(tmp_path_factory.mktemp("hive")) as server:
        yield server


@pytest.fixture(params=["rest", "glue", "hive"])
def files(request, shop, s3):
    """Points Frazil at a catalog, and gives a function that lists the files of its warehouse."""
    if request.param == "hive":
        hive, lake = request.getfixturevalue("hive"), shop.frazil.directory / "lake"
        hive.empty()
        shop.use(hive.client(), type="hive", uri=hive.uri, warehouse=lake.as_uri())
        return lambda: {str(path) for path in lake.rglob("*") if path.is_file()}
    if request.param == "glue":
        glue, warehouse = request.getfixturevalue("glue"), f"s3://{BUCKET}/{shop.name}"
        properties = glue.properties() | s3.properties()
        shop.use(GlueCatalog("glue", **properties), type="glue", warehouse=warehouse, properties=properties)
    else:
        request.getfixturevalue("front")()
    return lambda: set(s3.objects(shop.name))


def tables(shop):
    return [name for namespace in shop.catalog.list_namespaces() for name in shop.catalog.list_tables(namespace)]


def test_nothing_is_left_and_the_table_can_be_made_again(shop, files):
    shop.sync(2)
    assert files()
    shop.frazil.call("drop", shop.table, "--yes")
    assert (tables(shop), files()) == ([], set())
    shop.sync()
    shop.assert_exact()


def test_a_changelog_expires_only_once_its_table_is_gone(shop, files):
    shop.sync(2)
    assert "gone" not in shop.frazil.call("maintain", AT_ONCE).stdout
    shop.catalog.drop_table(shop.table)
    before = files()
    of_changelog = {name for name in before if INTERNAL in name}
    assert of_changelog
    assert_mentions(shop.frazil.call("maintain", AT_ONCE).stdout, "removed this changelog")
    assert (tables(shop), files()) == ([], before - of_changelog)


def test_s3_tables_is_asked_to_purge(shop, front, serve, s3):
    def keeps_files(request):
        return request.method == "DELETE" and request.query.get("purgeRequested") != "true"

    refusal = rest_error(400, "BadRequestException", "S3 Tables only supports dropping tables with purge enabled")
    signing = {"rest.sigv4-enabled": "true", "rest.signing-name": "s3tables", "rest.signing-region": REGION}
    storage = s3.properties() | s3.address(serve(forward(s3.url), table_bucket).url)
    front(signed(s3.keys, "s3tables"), always(keeps_files, refusal), properties=signing, storage=storage)
    shop.frazil.env = s3.keys.environment()
    shop.frazil.configure(maintenance={"expire": False, "orphans": False})
    shop.sync(2)
    shop.frazil.call("drop", shop.table, "--yes")
    assert tables(shop) == []


def test_without_the_right_to_delete_files_the_table_goes_on(shop, front, serve, s3):
    def deletes(request):
        return request.method == "DELETE" or "delete" in request.query

    store = serve(forward(s3.url))
    front(storage=s3.properties() | s3.address(store.url))
    shop.sync()
    store.layers.append(always(deletes, s3_error(403, "AccessDenied")))
    assert "partly dropped" not in shop.frazil.call("drop", shop.table, "--yes", status=1).stderr
    store.layers.clear()
    shop.sync()
    shop.assert_exact()
