import pytest

from bed.fixtures import glue, glue_server, no_cloud, rest, s3  # noqa: F401
from bed.jobs.sink import ITEMS
from bed.tables.lake import Lake


@pytest.fixture
def orders(shop):
    return Lake(shop.frazil, shop.table)


@pytest.fixture
def items(frazil):
    return Lake(frazil, ITEMS)
