"""The main job on each kind of catalog, read back through PyIceberg's client for that catalog."""

import json
import re

import pytest
from pyiceberg.catalog.glue import GlueCatalog
from pyiceberg.catalog.sql import SqlCatalog

from bed.frazil import FORMATS
from bed.readers import connect_duckdb, current_format
from bed.servers.faults import Rival, first_attempts
from bed.servers.glue import glue_error, operation
from bed.servers.s3 import BUCKET
from bed.servers.sigv4 import REGION
from bed.servers.web import forward
from bed.sources.orders import assert_same_rows


@pytest.mark.parametrize("deletes", FORMATS)
def test_rest_catalog_with_s3(shop, rest, s3, broker, deletes):
    shop.use(rest.client(shop.name), type="rest", uri=rest.url, warehouse=shop.name, properties=s3.properties())
    shop.publish_to(broker)
    shop.frazil.configure(defaults={"deletes": deletes})
    shop.sync(3)

    table = shop.load()
    assert current_format(table) == deletes
    with connect_duckdb("httpfs") as duckdb:
        duckdb.execute(
            f"CREATE SECRET (TYPE s3, KEY_ID '{s3.keys.key_id}', SECRET '{s3.keys.secret}', REGION '{REGION}',"
            f" ENDPOINT '{s3.url.removeprefix('http://')}', URL_STYLE 'path', USE_SSL false)"
        )
        rows = duckdb.execute("SELECT * FROM iceberg_scan(?)", [table.metadata_location]).to_arrow_table()
    assert_same_rows(rows, shop.orders.table())
    assert shop.frazil.location(shop.table) == table.metadata_location
    assert len(shop.frazil.scan(shop.table)) == len(rows)


def test_rest_catalog_accepts_each_kind_of_table_change(shop, front):
    front()
    shop.frazil.configure(defaults={"exclude": ["note"], "partition_by": ["status"]})
    shop.sync(2)
    changes = {"exclude": [], "partition_by": ["day(created_at)", "bucket(2, id)"], "deletes": "vector"}
    shop.frazil.configure(defaults=changes)
    shop.sync(2)

    table = shop.load()
    assert table.format_version == 3
    assert [str(field.transform) for field in table.spec().fields] == ["day", "bucket[2]"]
    assert table.schema().column_names[-1] == "note"
    assert_same_rows(table.scan().to_arrow().drop_columns("note"), shop.orders.table().drop_columns("note"))


def test_nested_columns_take_the_field_ids_that_the_rest_catalog_assigns(shop, front):
    front()
    first = {"to": {"city": "Oslo", "codes": [1, 2]}, "lines": [{"sku": "a"}], "total": 3}
    second = {"to": {"city": "Bergen", "codes": [], "floor": 4}, "lines": [{"sku": "b", "gift": True}], "total": 5}
    with shop.dump.open("w", buffering=1) as dump:
        for offset, row in enumerate([first, second]):
            record = {"topic": shop.topic, "partition": 0, "offset": offset, "payload": json.dumps(row)}
            print(json.dumps(record), file=dump)
            shop.run()
    widened = first | {"to": first["to"] | {"floor": None}, "lines": [{"sku": "a", "gift": None}]}
    assert shop.load().scan().to_arrow().sort_by("total").to_pylist() == [widened, second]


@pytest.fixture
def on_postgres(shop, postgres):
    uri = postgres.uri(postgres.create_database(shop.name))
    warehouse = shop.frazil.warehouse.as_uri()
    shop.use(None, type="sql", uri=uri, name="lake", warehouse=warehouse)
    # PyIceberg sets the database up when it connects, so it must come second.
    return lambda: SqlCatalog("lake", uri=uri.replace("postgres:", "postgresql+psycopg:"), warehouse=warehouse)


def test_sql_catalog_on_postgres(shop, on_postgres):
    shop.sync(3)
    shop.catalog = on_postgres()
    shop.assert_exact()
    assert shop.frazil.location(shop.table) == shop.load().metadata_location


@pytest.mark.full
@pytest.mark.parametrize("lock", ["LOCK TABLE iceberg_tables", "SELECT 1 FROM iceberg_tables FOR UPDATE"])
def test_a_lock_in_a_postgres_catalog_is_named_and_outlasted(shop, on_postgres, postgres, kafka, lock):
    """The second lock holds up only commits. One that was given up lands when the lock ends."""
    shop.publish_to(kafka)
    shop.sync()
    shop.catalog = on_postgres()
    with shop.frazil.start() as worker:
        shop.change()
        shop.wait_for(worker)
        with postgres.connect(shop.name) as connection, connection.transaction():
            connection.execute(lock)
            shop.change()
            worker.wait_until(lambda: "SQL catalog has not answered" in worker.output(), "the cause", 120)
            assert "is stuck" in worker.output()
        shop.change()
        shop.wait_for(worker)
    shop.assert_exact()
    shop.assert_logged_once()


def test_a_copy_of_a_postgres_catalog_does_not_own_the_tables(shop, on_postgres, postgres):
    shop.sync()
    copy = f"{shop.name}_copy"
    with postgres.connect("postgres") as connection:
        connection.execute(f"CREATE DATABASE {copy} TEMPLATE {shop.name}")
    shop.sync()
    flags = [f"--set=catalog.uri={postgres.uri(copy)}", "--set=maintenance.orphan_grace=0s"]
    assert "belongs to" in shop.frazil.call("maintain", *flags, status=1).stderr
    shop.sync()
    shop.catalog = on_postgres()
    shop.assert_exact()


def test_a_catalog_at_another_address_is_a_copy_until_the_user_says_otherwise(shop, rest, s3, serve):
    shop.use(rest.client(shop.name), type="rest", uri=rest.url, warehouse=shop.name, properties=s3.properties())
    shop.sync()
    elsewhere = f"--set=catalog.uri={serve(forward(rest.url)).url}"
    refusal = shop.frazil.call("maintain", shop.table, elsewhere, status=1).stderr
    [name] = set(re.findall(r'catalog.known_as = "([^"]+)"', refusal))
    shop.frazil.call("maintain", shop.table, elsewhere, f"--set=catalog.known_as={name}")
    shop.sync()
    shop.assert_exact()


def test_two_processes_race_on_an_empty_postgres_catalog(shop, on_postgres):
    shop.change()
    shop.change()
    workers = [shop.frazil.start("--from-file", shop.dump, "--state-dir", f"state-{number}") for number in range(2)]
    for worker in workers:
        assert worker.wait() == 0, worker.output()
    shop.catalog = on_postgres()
    shop.assert_exact()


@pytest.fixture
def glue_front(shop, glue, s3, serve):
    proxy = serve(forward(glue.url), glue.strictly)
    warehouse = f"s3://{BUCKET}/{shop.name}"
    client = GlueCatalog("glue", warehouse=warehouse, **glue.properties(), **s3.properties())
    shop.use(client, type="glue", warehouse=warehouse, properties=glue.properties(proxy.url) | s3.properties())
    return proxy


def is_update(request):
    return operation(request) == "UpdateTable"


def test_glue(shop, glue, glue_front):
    shop.sync(3)
    shop.assert_exact()

    entry = glue.table(shop.table)
    assert entry["TableType"] == "EXTERNAL_TABLE"
    assert entry["Parameters"]["table_type"].upper() == "ICEBERG"
    assert entry["Parameters"]["metadata_location"] == shop.frazil.location(shop.table)
    # Athena and Lake Formation take the columns from here.
    columns = {column["Name"]: column["Type"] for column in entry["StorageDescriptor"]["Columns"]}
    assert list(columns) == shop.orders.table().column_names
    assert (columns["id"], columns["price"].replace(" ", "")) == ("bigint", "decimal(12,2)")
    updates = [request.json() for request in glue_front.requests() if is_update(request)]
    assert updates
    assert all("VersionId" in update for update in updates)
    # Glue would keep a version for each commit, and refuses updates once it holds 100,000.
    assert all(update.get("SkipArchive") for update in updates)


def test_glue_refuses_a_stale_version_and_both_commits_survive(shop, glue_front):
    shop.sync()
    rival = Rival(shop, lambda request: is_update(request) and request.json()["TableInput"]["Name"] == "orders")
    glue_front.layers.insert(0, rival)
    shop.sync()

    assert any(b"ConcurrentModification" in response.body for _, response in glue_front.log)
    assert_same_rows(shop.load().scan().to_arrow(), rival.expected())


@pytest.mark.parametrize(
    ("fault", "lands"),
    [
        (glue_error("ThrottlingException"), False),
        (glue_error("OperationTimeoutException"), True),
        (glue_error("InternalServiceException", 500), True),
    ],
    ids=["throttled", "timed out but landed", "failed but landed"],
)
def test_glue_faults_lose_and_repeat_nothing(shop, glue_front, fault, lands):
    glue_front.layers.insert(0, first_attempts(is_update, fault, lands))
    shop.sync(2)

    assert any(response is fault for _, response in glue_front.log)
    shop.assert_exact()
    shop.assert_logged_once()


def test_glue_takes_credentials_and_region_from_the_environment(shop, glue, s3, glue_front):
    shop.frazil.settings["catalog"]["properties"] = {"glue.endpoint": glue_front.url, **s3.properties()}
    shop.frazil.configure().env = glue.keys.environment() | {"AWS_REGION": REGION}
    shop.sync()
    shop.assert_exact()
