"""The servers of this suite stop when it ends, so that they do not slow the others."""

import pytest

from bed.fixtures import glue, glue_server, no_cloud, rest, s3, spark  # noqa: F401
from bed.servers.azurite import Azurite
from bed.servers.pki import Authority
from bed.servers.secure_kafka import SecureKafka
from bed.servers.web import forward


@pytest.fixture(scope="package")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="package")
def azurite(tmp_path_factory):
    with Azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(scope="package")
def broker(tmp_path_factory, authority):
    with SecureKafka(tmp_path_factory.mktemp("secure-kafka"), authority) as server:
        yield server


@pytest.fixture
def front(serve, shop, rest, s3):  # noqa: F811
    """Points Frazil at a proxy for a REST catalog of the test's own. The test reads from the catalog itself."""

    def start(*layers, properties=None, storage=None, tls=None):
        proxy = serve(forward(rest.url), *layers, tls=tls)
        properties = (s3.properties() if storage is None else storage) | (properties or {})
        shop.use(rest.client(shop.name), type="rest", uri=proxy.url, warehouse=shop.name, properties=properties)
        return proxy

    return start
