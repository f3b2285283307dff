"""Fixtures for all suites. A server starts when a test first asks for it, and stops when the run ends."""

import contextlib
import os
from pathlib import Path

import pytest

from bed import cache, readers
from bed.frazil import Frazil
from bed.jobs.feed import Feed
from bed.jobs.shop import Shop
from bed.jobs.sink import ITEMS, Sink
from bed.readers import JavaReader
from bed.servers.kafka import Kafka
from bed.servers.registry import Registry
from bed.servers.web import Server
from bed.stream.debezium import Table
from bed.stream.encoding import Converter
from bed.tables.stored import Stored

TESTS = Path(__file__).parent
QUICK_SUITES = [TESTS / name for name in ("install", "maintenance", "streams", "structure")]
# These need more than Python. A quick test that comes to need more in any other way fails: see `refuse_if_quick`.
EXTERNAL_FIXTURES = {"java", "kafka", "postgres", "spark"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that need nothing but Python")
    parser.addoption("--full", action="store_true", help="also run the slow suites")


def pytest_configure(config):
    cache.quick = config.getoption("--quick")
    if cache.quick and config.getoption("--full"):
        raise pytest.UsageError("--quick and --full exclude each other")
    # No client may look for a cloud's metadata service, and no setting of the developer's may reach a test.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for name in [name for name in os.environ if name.startswith("FRAZIL_") and name != "FRAZIL_BIN"]:
        del os.environ[name]


def pytest_ignore_collect(collection_path, config):
    """The other suites import packages that the quick tier does not install."""
    if config.getoption("--quick") and collection_path.parent == TESTS and collection_path not in QUICK_SUITES:
        return True
    return None


def is_quick(item):
    # Most tables with equality deletes can be read only by Java, which `Sink` asks for once it meets one.
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return (
        item.path.parent in QUICK_SUITES
        and EXTERNAL_FIXTURES.isdisjoint(item.fixturenames)
        and not any(isinstance(value, str) and value == "equality" for value in parameters)
        and not item.get_closest_marker("not_quick")
    )


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("full"):
            return config.getoption("--full")
        return not config.getoption("--quick") or is_quick(item)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def frazil(tmp_path):
    with Frazil(tmp_path) as installation:
        yield installation


@pytest.fixture
def registry():
    with Registry() as server:
        yield server


@pytest.fixture(scope="session")
def java(tmp_path_factory):
    with contextlib.closing(JavaReader(tmp_path_factory.mktemp("java"))) as reader:
        yield reader


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    from bed.servers.postgres import Postgres  # The quick tier has no driver for it.

    cache.refuse_if_quick("PostgreSQL")
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def shop(frazil):
    """A table of twelve columns that changes at random. It is not compacted until a test asks for that."""
    return Shop(frazil)


@pytest.fixture
def orders(shop):
    return Stored(shop.frazil, shop.table)


@pytest.fixture
def sink(frazil, request):
    """For tests that spell out each event, with `source`."""
    return Sink(frazil, request.getfixturevalue)


@pytest.fixture
def source():
    return Table()


@pytest.fixture
def items(frazil):
    return Stored(frazil, ITEMS)


@pytest.fixture(scope="session")
def duckdb():
    with contextlib.closing(readers.connect_duckdb()) as connection:
        yield connection


@pytest.fixture
def avro(sink, registry):
    """Makes the sink's records travel as Avro."""
    sink.configure(schema_registry={"url": registry.url})
    sink.convert = Converter(registry)


@pytest.fixture(params=["json", "avro"])
def each_encoding(request):
    if request.param == "avro":
        request.getfixturevalue("avro")


@pytest.fixture(
    params=["position", "equality", *(pytest.param(f, marks=pytest.mark.full) for f in ("vector", "rewrite"))]
)
def each_format(sink, request):
    """The other two find rows as `position` does, and the corpus and the model cover them in every run."""
    sink.configure(defaults={"deletes": request.param})
    return request.param


@pytest.fixture
def feed(kafka, frazil):
    return Feed(kafka, frazil)


@pytest.fixture
def serve():
    """Starts a `Server` that lasts as long as the test."""
    with contextlib.ExitStack() as servers:
        yield lambda *handlers, **options: servers.enter_context(Server(*handlers, **options))
