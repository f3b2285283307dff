"""Fixtures that the suites with catalogs and stores import. A suite's servers stop when it ends."""

import os
from collections.abc import Iterator
from typing import Any

import pytest

from bed.readers.spark import start_spark
from bed.servers.glue import Glue
from bed.servers.rest import RestCatalog
from bed.servers.s3 import S3
from bed.servers.sigv4 import Keys
from bed.servers.web import Response, Server


@pytest.fixture(scope="package", autouse=True)
def no_cloud() -> Iterator[None]:
    """Hides the developer's cloud accounts. A client that looks for a metadata service finds one that refuses."""
    with pytest.MonkeyPatch.context() as patch, Server(lambda _: Response(403)) as nowhere:
        for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
            patch.delenv(name)
        settings = {
            **Keys.random().environment(),
            "AWS_EC2_METADATA_DISABLED": "true",
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
            **dict.fromkeys(("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"), nowhere.url),
            **dict.fromkeys(("AZURE_MSI_ENDPOINT", "IDENTITY_ENDPOINT"), nowhere.url),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), nowhere.url.removeprefix("http://")),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield
        assert not nowhere.log


@pytest.fixture(scope="package")
def s3(tmp_path_factory: pytest.TempPathFactory) -> Iterator[S3]:
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="package")
def rest(tmp_path_factory: pytest.TempPathFactory, s3: S3) -> Iterator[RestCatalog]:
    with RestCatalog(tmp_path_factory.mktemp("rest"), s3) as server:
        yield server


@pytest.fixture(scope="package")
def glue_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Glue]:
    with Glue(tmp_path_factory.mktemp("glue")) as server:
        yield server


@pytest.fixture
def glue(glue_server: Glue) -> Glue:
    glue_server.empty()
    return glue_server


@pytest.fixture(scope="package")
def spark(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Any]:
    session = start_spark(tmp_path_factory.mktemp("spark"))
    yield session
    session.stop()
