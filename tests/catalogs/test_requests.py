"""How many requests a commit makes to an object store, and which of them wait for each other."""

import threading

import pytest

from bed.jobs.stores import store_in_s3
from bed.servers.s3 import s3_error
from bed.servers.web import forward

PARTITIONS = 8
COMMITS = 6


@pytest.fixture
def gate(shop, s3, serve):
    server = serve(forward(s3.url))
    store_in_s3(shop, s3, s3.properties() | s3.address(server.url))
    shop.frazil.configure(defaults={"partition_by": [f"bucket({PARTITIONS}, id)"]})
    return server


def is_for_a_data_file(request, method):
    is_main = "frazil_internal" not in request.path and not request.path.endswith("-deletes.parquet")
    return request.method == method and request.path.endswith(".parquet") and is_main


def together(method):
    """Lets requests for data files pass only once there is one for each partition."""
    barrier = threading.Barrier(PARTITIONS, timeout=20)

    def layer(request, onward):
        if is_for_a_data_file(request, method):
            barrier.wait()
        return onward(request)

    return layer


def test_commits_do_not_fetch_the_metadata_that_the_process_has_written(shop, broker, gate):
    shop.publish_to(broker)
    shop.change()
    with shop.frazil.start() as worker:
        for _ in range(COMMITS):
            shop.wait_for(worker)
            shop.change()
    # The test's own reader uses the same address.
    own = [request for request in gate.requests(200) if request.headers["user-agent"].startswith("object_store")]
    assert own
    fetched = [request.path for request in own if request.method == "GET"]
    # Without the cache each commit fetches several.
    assert sum(path.endswith((".avro", ".metadata.json")) for path in fetched) < COMMITS


def test_the_files_of_several_partitions_are_written_together_and_indexed_together(shop, gate):
    gate.layers = [together("PUT")]
    shop.sync()
    gate.layers = [together("GET")]
    shop.sync()
    shop.assert_exact()
    assert sum(is_for_a_data_file(request, "GET") for request in gate.requests()) == PARTITIONS


def test_the_equality_deletes_of_several_partitions_are_written_together(shop, gate):
    shop.frazil.configure(defaults={"deletes": "equality"})
    shop.send(shop.orders.snapshot(200))
    shop.run()
    barrier = threading.Barrier(PARTITIONS, timeout=20)

    def layer(request, onward):
        if request.method == "PUT" and request.path.endswith("-deletes.parquet"):
            barrier.wait()
        return onward(request)

    gate.layers = [layer]
    shop.change(200)
    shop.run()
    assert sum(request.path.endswith("-deletes.parquet") for request in gate.requests()) == PARTITIONS


@pytest.mark.parametrize("suffix", [".parquet", "-m0.avro"])
def test_one_refused_file_among_those_written_together_fails_the_commit(shop, gate, suffix):
    shop.sync()
    before, first = shop.load().metadata_location, threading.Semaphore()

    def refuse(request, onward):
        is_main = request.method == "PUT" and "frazil_internal" not in request.path
        if is_main and request.path.endswith(suffix) and first.acquire(blocking=False):
            return s3_error(400, "InvalidArgument")
        return onward(request)

    gate.layers = [refuse]
    shop.sync(status=1)
    assert shop.load().metadata_location == before
    shop.run()
    shop.assert_exact()
