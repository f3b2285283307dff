"""What is kept of a table's past: its snapshots, their files, and its changelog."""

import time

import pytest

from bed.readers import read_pyiceberg
from bed.tables.stored import DAY, HOUR, cut

NO_CHANGELOG = "--set=changelog.retention=0s"


@pytest.fixture
def commit(sink, source, items):
    """Makes snapshots that each replace the one row, and so the one file, of the last. Returns all the ids."""
    sink.configure(defaults={"deletes": "rewrite"}, maintenance={"compact": False})

    def commit(count):
        for _ in range(count):
            sink.feed(source.update(id=1, v=str(sum(sink.log.ends.values()))))
        return items.ids()

    return commit


def value_in(items, snapshot):
    [value] = read_pyiceberg(items.location(), snapshot)["v"].to_pylist()
    return int(value)


def logged(changelog):
    return sorted(read_pyiceberg(changelog.location())["_frazil_offset"].to_pylist())


def test_by_default_five_days_are_kept_and_what_only_older_snapshots_used_is_deleted(items, commit):
    ids = commit(4)
    items.set_ages(9 * DAY, 6 * DAY, 4 * DAY, 0)
    before = items.on_disk()
    items.maintain("--dry-run")
    items.maintain("--set=maintenance.expire=false")
    assert items.on_disk() == before

    items.maintain()
    assert items.ids() == ids[2:]
    assert items.on_disk() == items.named()
    assert [value_in(items, id) for id in ids[2:]] == [2, 3]


def test_the_last_hour_is_kept_however_many_snapshots_it_has(items, commit):
    ids = commit(5)
    items.set_ages(4 * HOUR, 3 * HOUR, 2 * HOUR, 0.9 * HOUR, 0)
    items.maintain("--set=history.max_snapshots=4")
    assert items.ids() == ids[1:]
    items.maintain("--set=history.max_snapshots=1")
    # The first of these was still the current one an hour ago.
    assert items.ids() == ids[2:]


def test_the_current_snapshot_of_a_quiet_table_never_expires(sink, items, commit):
    ids = commit(2)
    items.set_ages(90 * DAY, 80 * DAY)
    items.maintain()
    assert items.ids() == ids[1:]
    commit(1)
    assert sink.column("v") == {1: "2"}


def test_a_run_expires_snapshots_of_the_table_and_of_its_changelog(sink, items, commit):
    sink.configure(history={"min_age": "0s", "max_snapshots": 2}, changelog={"retention": "0s"})
    commit(8)
    for table in (items, items.changelog()):
        assert len(table.ids()) <= 4
        assert table.on_disk() == table.named()
    assert len([path for path in items.changelog().on_disk() if path.suffix == ".parquet"]) <= 4


@pytest.mark.parametrize(
    ("properties", "kept"),
    [
        ({"history.expire.max-snapshot-age-ms": 8 * DAY * 1000}, 3),
        ({"history.expire.max-snapshot-age-ms": DAY * 1000}, 1),
        ({"history.expire.min-snapshots-to-keep": 3}, 3),
        ({"gc.enabled": "false"}, 4),
    ],
    ids=["longer", "shorter", "count", "no-gc"],
)
def test_the_tables_own_retention_is_honoured(items, commit, properties, kept):
    ids = commit(4)
    items.set_ages(9 * DAY, 7 * DAY, 2 * DAY, 0)
    items.set_properties(properties)
    items.maintain()
    assert items.ids() == ids[-kept:]


def test_other_peoples_tags_and_branches_keep_their_snapshots(items, commit):
    ids = commit(6)
    items.set_ages(*[9 * DAY] * 5, DAY)
    items.set_ref("audit", "tag", ids[0])
    items.set_ref("trial", "branch", ids[3], {"min-snapshots-to-keep": 2})
    refs = items.metadata()["refs"]
    items.maintain()
    assert items.metadata()["refs"] == refs
    assert {id: value_in(items, id) for id in items.ids()} == {ids[number]: number for number in (0, 2, 3, 5)}
    assert items.on_disk() == items.named()


def test_tags_and_branches_go_at_the_age_that_they_or_the_table_state(items, commit):
    ids = commit(5)
    items.set_ages(*[9 * DAY] * 5)
    items.set_properties({"history.expire.max-ref-age-ms": 8 * DAY * 1000})
    items.set_ref("by-the-table", "tag", ids[0])
    items.set_ref("by-itself", "branch", ids[1], {"max-ref-age-ms": DAY * 1000})
    items.set_ref("longer", "tag", ids[2], {"max-ref-age-ms": 10 * DAY * 1000})
    items.set_ref("frazil-daily-2026-01-31", "tag", ids[3])
    refs = items.metadata()["refs"]
    assert "would remove 2 outlived" in items.maintain("--dry-run").stdout
    items.maintain("--set=maintenance.expire=false")
    assert items.metadata()["refs"] == refs

    items.maintain()
    assert set(items.metadata()["refs"]) == {"main", "longer", "frazil-daily-2026-01-31"}
    assert items.ids() == ids[2:]
    assert items.on_disk() == items.named()


def test_daily_tags_keep_one_snapshot_a_day_for_so_many_days(items, commit):
    ids = commit(6)
    noon = time.time() % DAY - DAY / 2
    items.set_ages(*(noon + days * DAY for days in (20.1, 20, 10.1, 10, 8)), 0)
    days = dict(zip(ids, (20, 20, 10, 10, 8, 0), strict=True))

    def tagged():
        return {ref["snapshot-id"] for ref in items.metadata()["refs"].values() if ref["type"] == "tag"}

    items.maintain("--set=history.daily_tags=60")
    assert [days[id] for id in items.ids()] == [20, 10, 8, 0]
    assert tagged() >= set(items.ids()[:-1])
    assert [value_in(items, id) for id in items.ids()] == [ids.index(id) for id in items.ids()]
    items.maintain("--set=history.daily_tags=2")
    assert 20 not in {days[id] for id in items.ids()}


def test_old_metadata_files_are_bounded(sink, items, commit):
    sink.set(properties={"write.metadata.previous-versions-max": "2"})
    commit(6)
    assert len(list(items.root().rglob("*.metadata.json"))) == 3


def test_the_changelog_is_trimmed_after_its_retention(sink, items, commit):
    commit(3)
    changelog, before = items.changelog(), cut(items.current())
    items.maintain()
    items.maintain(NO_CHANGELOG, "--dry-run")
    items.maintain(NO_CHANGELOG, "--set=maintenance.trim=false")
    assert logged(changelog) == [0, 1, 2]

    items.maintain(NO_CHANGELOG)
    assert logged(changelog) == []
    assert cut(changelog.current()) == before
    commit(1)
    assert logged(changelog) == [3]
    assert sink.column("v") == {1: "3"}


def test_the_changelog_is_never_trimmed_past_the_main_tables_cut(sink, items, commit):
    ids = commit(4)
    items.roll_back(ids[1])
    items.maintain(NO_CHANGELOG)
    assert logged(items.changelog())[-2:] == [2, 3]
    sink.feed()
    assert sink.column("v") == {1: "3"}
