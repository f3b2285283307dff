"""The key index is saved in the state directory. It spares reading the table's keys, and never changes a result."""

import contextlib
import os
import shutil
import stat

import pytest

from bed.readers import read_duckdb
from bed.stream.debezium import Table
from bed.stream.dump import Record
from bed.stream.schemas import INT, STRING
from bed.tables.stored import COMPACT, DATA, local

FILES, FILE_ROWS = 5, 14_000


class Large:
    """A table with enough keys to be saved, most of which another engine wrote."""

    def __init__(self, sink, source, items):
        self.sink, self.source, self.items = sink, source, items
        self.model = {-1: "first"}
        sink.frazil.configure(maintenance={"compact": False})
        sink.feed([source.update(id=-1, v="first")])
        for file in range(FILES):
            added = dict.fromkeys(range(file * FILE_ROWS, (file + 1) * FILE_ROWS), "old")
            items.write([{"id": id, "v": v} for id, v in added.items()])
            self.model |= added
        self.update(0)

    def update(self, first):
        """Changes rows all over the table, in a process of its own."""
        changed = dict.fromkeys(range(first, FILES * FILE_ROWS, 500), f"new {first}")
        self.sink.feed([self.source.update(id=id, v=v) for id, v in changed.items()])
        self.model |= changed

    def runs(self):
        return sorted(self.sink.frazil.state_dir.glob("index/*/*"))

    @contextlib.contextmanager
    def unreadable(self):
        """The few keys of small commits are not saved."""
        hidden = [local(file["file_path"]) for file in self.items.files(DATA) if file["record_count"] >= FILE_ROWS]
        assert hidden
        for path in hidden:
            path.rename(path.with_suffix(".hidden"))
        yield
        for path in hidden:
            path.with_suffix(".hidden").rename(path)

    def assert_exact(self):
        table = read_duckdb(self.items.location())
        assert sorted(zip(table["id"].to_pylist(), table["v"].to_pylist(), strict=True)) == sorted(self.model.items())


@pytest.fixture
def large(sink, source, items):
    return Large(sink, source, items)


def test_a_restart_reads_no_large_file(large):
    with large.unreadable():
        large.update(1)
    large.update(0)
    large.assert_exact()
    [run] = large.runs()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (run, run.parent, run.parent.parent)] == [0o600, 0o700, 0o700]


def test_compacted_files_need_no_reading_and_the_runs_of_the_old_ones_go(large):
    [old] = large.runs()
    large.items.maintain(COMPACT)
    assert len(large.items.files(DATA)) == 1
    os.utime(old, (0, 0))
    with large.unreadable():
        large.update(1)
    large.assert_exact()
    assert old not in large.runs()


def cut_short(run):
    os.truncate(run, run.stat().st_size // 2)


def zero_some_blocks(run):
    with run.open("r+b") as file:
        file.seek(run.stat().st_size // 4)
        file.write(bytes(run.stat().st_size // 2))


def rename(run):
    run.rename(run.with_name(f"{0:016}.arrow"))


@pytest.mark.parametrize("damage", [cut_short, zero_some_blocks, rename, os.unlink])
def test_a_damaged_run_is_replaced(large, damage):
    [run] = large.runs()
    damage(run)
    large.update(1)
    large.assert_exact()
    assert len(large.runs()) == 1
    with large.unreadable():
        large.update(2)
    large.assert_exact()


def test_a_run_from_before_another_engine_moved_the_rows_gives_no_wrong_row(large, tmp_path):
    shutil.copytree(large.sink.frazil.state_dir / "index", tmp_path / "old")
    large.items.maintain(COMPACT, "--state-dir", tmp_path / "elsewhere")
    large.items.write([{"id": 7, "v": "other"}], replacing="id < 1000")
    large.model = {id: v for id, v in large.model.items() if id >= 1000} | {7: "other"}
    large.update(1)
    shutil.rmtree(large.sink.frazil.state_dir / "index")
    shutil.copytree(tmp_path / "old", large.sink.frazil.state_dir / "index")
    large.update(1)
    large.update(7)
    large.assert_exact()


def test_a_table_goes_on_where_its_index_cannot_be_saved(large):
    directory = large.sink.frazil.state_dir / "index"
    shutil.rmtree(directory)
    directory.write_text("not a directory")
    large.update(1)
    large.assert_exact()


@pytest.mark.parametrize("kind", [INT, STRING], ids=["numbers", "text"])
def test_without_an_index_only_the_files_whose_bounds_fit_are_read(sink, items, kind):
    def key(number):
        # Longer than a manifest's bounds, which are cut short.
        return number if kind == INT else f"{number:016}é{number}"

    sink.configure(maintenance={"compact": False})
    source, paths = Table({"id": kind, "v": STRING}), []
    for first in (10, 20, 30):
        sink.feed([source.insert(id=key(first + n), v="old") for n in range(3)])
        paths += set(items.paths(DATA)) - set(paths)
    for path in paths[0], paths[2]:
        path.rename(path.with_suffix(".hidden"))
    sink.feed(source.update(id=key(20), v="new"), source.delete(id=key(22)), source.insert(id=key(25), v="new"))
    for path in paths[0], paths[2]:
        path.with_suffix(".hidden").rename(path)
    sink.configure(commit={"size": "1KiB"})
    sink.feed([source.update(id=key(number), v="new") for number in (21, 12, 30)])
    expected = dict.fromkeys((10, 11, 31, 32), "old") | dict.fromkeys((12, 20, 21, 25, 30), "new")
    assert sink.column("v") == {key(number): v for number, v in expected.items()}


def test_a_cut_without_events_needs_no_file(sink, source):
    sink.set(order_by="v")
    sink.feed(source.insert(id=1, v="a"))
    sink.feed(Record(source.topic, None, None))
    assert (sink.column("v"), sink.offsets()) == ({1: "a"}, {0: 2})
