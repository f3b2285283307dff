"""Tables in stored format 1 go on whole, and move to format 2 by themselves."""

import itertools
import signal

import pytest

from bed.servers.web import Server
from upgrade.format_1 import APPLIED, KINDS, LOGGED, ROUNDS, contents, name_of, records_of, restore, rounds, state


@pytest.fixture
def sink(frazil, s3):
    return restore(frazil, s3)


def assert_at_round(sink, number):
    for kind in KINDS:
        assert contents(sink, kind) == rounds(kind)[number][1], kind


def assert_goes_on(sink):
    """Checks the first round after the upgrade, and runs the rest."""
    assert_at_round(sink, LOGGED)
    for number in range(LOGGED + 1, ROUNDS):
        sink.drop_caches()
        sink.feed(records_of(number))
        assert_at_round(sink, number)
    sink.assert_every_file_exists()
    for kind in KINDS:
        assert state(sink.table(name_of(kind)))["version"] == 2, kind


def test_the_archive_has_unapplied_changes_and_early_deletes(sink):
    tables = {name: sink.table(name) for name in sink.locations()}
    assert {state(table)["version"] for table in tables.values()} == {1}
    changelogs = [table for table in tables.values() if "frazil.changelog-of" in table.properties]
    assert len(changelogs) == len(KINDS) - 1
    for changelog in changelogs:
        assert state(changelog)["offsets"] != state(tables[changelog.properties["frazil.changelog-of"]])["offsets"]
    [fold] = state(tables[name_of("keyless")])["fold"].values()
    assert len(fold["early-deletes"]) > 100


def test_tables_go_on_and_earlier_snapshots_stay_readable(sink):
    earlier = {kind: [entry.snapshot_id for entry in sink.table(name_of(kind)).history()] for kind in KINDS}
    sink.feed(records_of(LOGGED))
    assert_goes_on(sink)
    for kind, snapshots in earlier.items():
        assert len(snapshots) >= APPLIED
        for snapshot, (_, rows) in zip(snapshots, rounds(kind), strict=False):
            assert contents(sink, kind, snapshot) == rows, kind


def test_maintenance_may_come_first(sink):
    sink.frazil.call(
        "maintain", "--set=changelog.retention=0s", "--set=history.min_age=0s", "--set=history.max_snapshots=1"
    )
    sink.feed(records_of(LOGGED))
    assert_goes_on(sink)


@pytest.mark.parametrize("step", [3, pytest.param(1, marks=pytest.mark.full)], ids="every {}".format)
def test_the_first_run_is_killed_again_and_again(sink, s3, step):
    """Each run gets a few more uploads than the one before, until one ends."""
    dump = sink.write(records_of(LOGGED))
    for allowed in itertools.count(1, step):
        uploads, started = itertools.count(1), []

        def kill(request, onward, allowed=allowed, uploads=uploads, started=started):
            response = onward(request)
            if request.method == "PUT" and next(uploads) >= allowed:
                started[0].popen.kill()
            return response

        with Server(s3.as_owner, kill) as gate:
            endpoint = f'--set=catalog.properties."s3.endpoint"={gate.url}'
            started.append(sink.frazil.start("--from-file", dump, endpoint))
            status = started[0].wait()
        if status == 0:
            break
        assert status == -signal.SIGKILL, started[0].output()
    assert allowed > 1
    assert_goes_on(sink)
