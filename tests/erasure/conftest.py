import pytest

from erasure.people import people_table
from erasure.traces import Logged


@pytest.fixture
def frazil(tmp_path):
    with Logged(tmp_path) as installation:
        yield installation


@pytest.fixture
def people():
    return people_table()
