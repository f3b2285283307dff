"""While a service is away, `frazil status` shows the table as stuck, and why. Afterwards it recovers by itself."""

import time

import pytest

from bed.servers.faults import always
from bed.servers.rest import rest_error
from bed.servers.s3 import s3_error
from bed.servers.web import HANG_UP
from bed.sources.orders import Encoder

lasting = pytest.mark.parametrize("seconds", [0, pytest.param(130, marks=pytest.mark.full)], ids=["brief", "minutes"])


def assert_stuck(site, worker, source, cause, seconds=0):
    """`cause` is text that the last error must hold, now and for `seconds` more."""
    site.wait_until(lambda: worker.health(source)[0] == "stuck", "the table to show as stuck")
    end = time.monotonic() + seconds
    while True:
        state, error = worker.health(source)
        assert state == "stuck"
        assert cause in error
        if time.monotonic() > end:
            return
        site.keep_changing(5)


def assert_recovers(site, worker, source):
    site.advance()
    site.wait_until(lambda: worker.health(source) == ("running", ""), "the table to show as running", load=False)
    site.finish()


def test_the_catalog_refuses_commits_and_the_retries_back_off(site):
    source, worker = site.add_source(), site.add_worker()
    site.advance()
    worker.gate.layers.append(always(lambda sent: sent.method == "POST", rest_error(503, "Down", "back at noon")))
    assert_stuck(site, worker, source, "back at noon")
    start, before = time.monotonic(), len(worker.gate.requests(503))
    site.keep_changing(5)
    # Ingestion, materialization and maintenance each retry, at first after a fifth of a second.
    assert len(worker.gate.requests(503)) - before < 15 + time.monotonic() - start
    worker.gate.layers.clear()
    assert_recovers(site, worker, source)


def test_endless_conflicts_show_as_stuck(site):
    source, worker = site.add_source(), site.add_worker()
    site.advance()
    conflict = rest_error(409, "CommitFailedException", "someone was faster")
    worker.gate.layers.append(always(lambda sent: sent.method == "POST", conflict))
    assert_stuck(site, worker, source, "keep meeting conflicts")
    worker.gate.layers.clear()
    assert_recovers(site, worker, source)


@lasting
def test_the_catalog_is_away(site, seconds):
    source, worker = site.add_source(), site.add_worker()
    site.advance()
    worker.gate.layers.append(always(lambda _: True, HANG_UP))
    assert_stuck(site, worker, source, worker.gate.url, seconds)
    worker.gate.layers.clear()
    assert_recovers(site, worker, source)


@lasting
def test_the_store_is_away(site, seconds):
    store = site.gate_the_store()
    source, worker = site.add_source(), site.add_worker()
    site.advance()
    store.layers.append(always(lambda _: True, s3_error(503, "ServiceUnavailable")))
    assert_stuck(site, worker, source, "503", seconds)
    store.layers.clear()
    assert_recovers(site, worker, source)


@lasting
def test_the_registry_is_away_and_other_tables_go_on(site, registry, seconds):
    site.frazil.configure(schema_registry={"url": registry.url})
    source, other, worker = site.add_source(), site.add_source("other"), site.add_worker()
    site.advance()
    registry.outage = 503
    source.encoder = Encoder("avro", registry)
    assert_stuck(site, worker, source, registry.url, seconds)
    site.advance([other])
    assert worker.health(other) == ("running", "")
    registry.outage = None
    assert_recovers(site, worker, source)


@lasting
def test_the_broker_is_away(site, seconds):
    source, worker = site.add_source(), site.add_worker()
    site.advance()
    site.kafka.process.stop()
    assert_stuck(site, worker, source, site.kafka.brokers, seconds)
    site.kafka.start()
    assert_recovers(site, worker, source)
