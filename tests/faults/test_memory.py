"""The process's peak stays within 1.25 times `memory.limit`, on backlogs of several times that size."""

import time

import pytest

from bed.readers import read_pyiceberg
from bed.sources.accounts import Accounts, new_group
from bed.tables.watch import Watch
from bed.usage import MIB, open_bytes, peak_bytes, peak_bytes_at_exit

pytestmark = pytest.mark.parametrize("limit", [128, pytest.param(256, marks=pytest.mark.full)], ids="{}MiB".format)


def fill(kafka, topic, mib, text_bytes, partitions=1):
    """Two thirds are inserts, and the rest updates."""
    accounts, count = Accounts(kafka, topic, text_bytes, partitions), int(mib * MIB / text_bytes)
    accounts.insert(count * 2 // 3)
    accounts.update(count // 3)
    return accounts


def configure(frazil, kafka, group, limit):
    source = {"brokers": kafka.brokers, "topics_regex": rf"{group}\..*"}
    return frazil.configure(name=group, kafka=source, memory={"limit": f"{limit}MiB"})


def assert_within(peak, limit):
    print(f"peak: {peak // MIB} MiB")
    assert 0 < peak // MIB <= 1.25 * limit


def drain(frazil, kafka, group, limit, *tables):
    peak = peak_bytes_at_exit(configure(frazil, kafka, group, limit).start("--until-idle"))
    stored = frazil.tables()
    for accounts in tables:
        accounts.assert_equal(read_pyiceberg(stored[accounts.table]["metadata_location"]))
    assert_within(peak, limit)


@pytest.mark.parametrize("deletes", ["position", pytest.param("rewrite", marks=pytest.mark.full)])
def test_a_large_backlog(kafka, frazil, limit, deletes):
    group = new_group()
    accounts = fill(kafka, f"{group}.public.accounts", 2.5 * limit, 1000, partitions=24)
    drain(frazil.configure(defaults={"deletes": deletes}), kafka, group, limit, accounts)


def test_large_records(kafka, frazil, limit):
    group = new_group()
    drain(frazil, kafka, group, limit, fill(kafka, f"{group}.public.accounts", 2.5 * limit, 2 * MIB, partitions=6))


@pytest.mark.full
def test_many_tables(kafka, frazil, limit):
    group, count = new_group(), limit * 3 // 4
    tables = [fill(kafka, f"{group}.public.t{number}", 2.5 * limit / count, 2000) for number in range(count)]
    drain(frazil, kafka, group, limit, *tables)


def test_a_slow_store(kafka, site, limit):
    def slowly(request, onward):
        if request.method == "PUT":
            time.sleep(0.05 + len(request.body) / (8 * MIB))
        # The gate's log would keep every upload.
        store.log.clear()
        return onward(request)

    store = site.gate_the_store(slowly)
    tables = [fill(kafka, f"{site.name}.public.t{number}", limit / 2, 4000, partitions=2) for number in range(4)]
    site.frazil.configure(memory={"limit": f"{limit}MiB"}, commit={"interval": "10s"})
    peak = peak_bytes_at_exit(site.frazil.start("--until-idle"))
    for accounts in tables:
        accounts.assert_equal(site.catalog.load_table(accounts.table).scan().to_arrow())
    assert_within(peak, limit)


def test_an_index_that_spills_and_outlasts_a_restart(kafka, frazil, limit):
    group, watch, peaks = new_group(), Watch(frazil), []
    configure(frazil, kafka, group, limit).configure(commit={"interval": "1s"})
    accounts = Accounts(kafka, f"{group}.public.accounts")
    accounts.insert(limit * 12_000)
    for _ in range(2):
        accounts.update(limit * 500)
        worker = frazil.start()
        worker.wait_until(lambda: watch.reached({accounts.table: accounts.events}), "the updates", 600)
        assert open_bytes(worker, frazil.state_dir) > 0, "the index has not spilled"
        peaks.append(peak_bytes(worker))
        assert worker.stop() == 0, worker.output()
    accounts.assert_equal(read_pyiceberg(frazil.location(accounts.table)))
    assert_within(max(peaks), limit)
