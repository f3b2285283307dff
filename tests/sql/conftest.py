import pytest
from pyiceberg.catalog.sql import SqlCatalog

from bed.fixtures import no_cloud, s3  # noqa: F401
from sql.shell import Shell


@pytest.fixture
def sql(frazil):
    return Shell(frazil)


@pytest.fixture
def catalog(frazil):
    """PyIceberg as another writer in the embedded catalog, with the namespace `lake`."""
    frazil.warehouse.mkdir()
    own = SqlCatalog("frazil", uri=f"sqlite:///{frazil.warehouse}/catalog.db", warehouse=frazil.warehouse.as_uri())
    own.create_namespace("lake")
    return own
