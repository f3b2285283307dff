"""The disk under the warehouse or the state directory fills up, and later has room again."""

import contextlib
import warnings

import pytest

from bed.disk import FileSizeLimit, SmallDisk, can_mount
from bed.jobs.feed import Feed, follow
from bed.readers import read_pyiceberg
from bed.sources.accounts import Accounts, new_group
from bed.sources.orders import assert_same_rows
from bed.usage import MIB, open_bytes


@pytest.fixture
def small_disk(frazil, monkeypatch):
    """Within the block, Frazil's commands find `directory` on a disk that the test can fill."""
    if not can_mount():
        warnings.warn("no tmpfs can be mounted here, so a limit on file sizes stands in for a full disk", stacklevel=1)

    @contextlib.contextmanager
    def mounted(directory):
        disk, command = (SmallDisk if can_mount() else FileSizeLimit)(directory), frazil.command
        with contextlib.closing(disk), monkeypatch.context() as patch:
            patch.setattr(frazil, "command", lambda *arguments: [*disk.prefix, *command(*arguments)])
            yield disk

    return mounted


def health(frazil, table):
    entry = frazil.tables()[table]
    return entry["state"], entry["last_error"]


def test_a_full_warehouse(kafka, frazil, small_disk):
    feed = Feed(kafka, frazil)
    feed.send(feed.orders.snapshot(300))
    with small_disk(frazil.warehouse) as disk:
        worker = frazil.start()
        feed.wait_for_table(worker)

        def is_stuck():
            # A failed write gives its space back.
            disk.fill(worker, 4096)
            feed.change(50)
            return health(frazil, feed.table)[0] == "stuck"

        worker.wait_until(is_stuck, "the table to show as stuck")
        assert disk.cause in health(frazil, feed.table)[1]
        disk.free(worker)
        feed.change(50)
        feed.wait_for_table(worker)
        worker.wait_until(lambda: health(frazil, feed.table) == ("running", None), "the table to show as running")
        assert worker.stop() == 0, worker.output()
    assert_same_rows(read_pyiceberg(frazil.location(feed.table)), feed.orders.table())


def test_a_full_state_directory_while_the_index_spills(kafka, frazil, small_disk):
    group = new_group()
    accounts = Accounts(kafka, f"{group}.public.accounts")
    follow(frazil, kafka, group, topics=[accounts.topic])
    frazil.configure(memory={"limit": "16MiB"})

    def caught_up():
        return frazil.offsets(accounts.table, accounts.topic) == {0: accounts.events}

    with small_disk(frazil.state_dir) as disk:
        worker = frazil.start()
        accounts.insert(1000)
        worker.wait_until(caught_up, "the first rows")
        disk.fill(worker, MIB)
        accounts.insert(150_000)
        accounts.update(1000)
        worker.wait_until(lambda: f"cannot spill to {frazil.state_dir}" in worker.output(), "the cause in the log")
        assert disk.cause in worker.output()
        # It may have no room to say that it is stuck, but what it said before must not stand. Until the updates it
        # can go on, since inserts of rising ids need no earlier file's keys.
        worker.wait_until(lambda: health(frazil, accounts.table)[0] != "running", "the table to show trouble")

        disk.free(worker)
        accounts.update(1000)
        worker.wait_until(caught_up, "the table to catch up")
        assert open_bytes(worker, frazil.state_dir) > 0
        worker.wait_until(lambda: health(frazil, accounts.table) == ("running", None), "the table to show as running")
        assert worker.stop() == 0, worker.output()
    accounts.assert_equal(read_pyiceberg(frazil.location(accounts.table)))
