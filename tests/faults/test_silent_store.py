"""A store or a catalog that accepts requests and never answers, and one that is only slow."""

import threading
import time

import pytest

from bed.jobs.troubles import silence

pytestmark = pytest.mark.full


def test_a_silent_store_is_named_within_30_seconds_and_the_table_recovers(site):
    store = site.gate_the_store()
    source, worker = site.add_source(), site.add_worker()
    site.advance()
    with silence(store):
        source.change()
        worker.process.wait_until(lambda: "is stuck" in worker.process.output(), "the table to be stuck", 30)
        state, error = worker.health(source)
        assert state == "stuck"
        assert "the store does not answer" in error
    site.finish()


def test_a_silent_store_does_not_hold_a_shutdown_and_loses_nothing(site):
    store = site.gate_the_store()
    source, worker = site.add_source(), site.add_worker()
    site.advance()
    with silence(store):
        site.keep_changing(2)
        assert worker.process.stop(timeout=45) == 1
    assert "the store does not answer" in worker.process.output()
    worker.start()
    site.finish()
    source.assert_exact()


def test_a_store_that_hangs_only_on_downloads_is_named_too(site):
    store = site.gate_the_store()
    site.add_source()
    worker = site.add_worker()
    site.advance()
    assert worker.process.stop() == 0
    with silence(store, "GET"):
        # A worker that has just started must read the table's files.
        worker.start()
        site.keep_changing(2)
        worker.process.wait_until(lambda: "the store does not answer" in worker.process.output(), "the cause", 40)
    site.finish()


def test_a_silent_catalog_is_named_after_one_timeout_and_the_table_recovers(site):
    source, worker = site.add_source(), site.add_worker()
    site.advance()
    with silence(worker.gate, "GET"):
        source.change()
        worker.process.wait_until(lambda: "is stuck" in worker.process.output(), "the table to be stuck", 100)
        assert "timed out" in worker.process.output()
    site.finish()


def test_a_silent_catalog_does_not_hold_a_shutdown_and_loses_nothing(site):
    site.add_source()
    worker = site.add_worker()
    site.advance()
    with silence(worker.gate):
        site.keep_changing(2)
        assert worker.process.stop(timeout=50) == 1
    assert "the shutdown has not ended within 45 seconds" in worker.process.output()
    worker.start()
    site.finish()


def test_a_slow_large_upload_is_no_fault(site):
    delayed = threading.Event()

    def slow(request, onward):
        if request.method == "PUT" and len(request.body) > 64 << 10 and not delayed.is_set():
            delayed.set()
            time.sleep(35)
        return onward(request)

    site.gate_the_store(slow)
    site.frazil.configure(commit={"interval": "5s"})
    source = site.add_source()
    source.send(source.orders.snapshot(40_000))
    worker = site.add_worker()
    site.finish()
    assert delayed.is_set()
    assert "is stuck" not in worker.process.output()
