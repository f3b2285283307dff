"""`rebuild` and `verify` in shards, each of which folds only its own keys."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from bed.frazil import FORMATS
from bed.jobs.load import under_load
from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions, rebuild
from bed.process import Process, wait_until
from bed.sources import corpus
from bed.stream.debezium import PLACEHOLDER, Table, snapshot
from bed.stream.dump import Record
from bed.stream.schemas import LONG, STRING
from bed.tables.stored import DATA

CASES = [path.parent for path in sorted((Path(__file__).parents[1] / "cases").glob("*/case.json"))]
RIGHT = dict.fromkeys(range(40), "right")


def shard(sink, which, *arguments, status=0):
    return sink.frazil.call("rebuild", ITEMS, "--from-file", sink.dump, "--shard", which, *arguments, status=status)


def finish(sink, *arguments, status=0):
    return sink.frazil.call("rebuild", ITEMS, "--finish", *arguments, status=status).stderr


def in_shards(frazil, command, table, count, *arguments, status=0):
    """Runs all at once."""

    def run(index):
        return frazil.call(command, table, f"--shard={index}/{count}", *arguments, status=status)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.fixture
def spoilt(sink, source, items):
    sink.feed(snapshot(source, RIGHT))
    items.write([{"id": id, "v": "wrong"} for id in (1, 2, 500)], replacing="id < 5")
    return sink.column("v")


def test_the_rows_change_only_when_all_shards_have_finished(sink, spoilt):
    assert_mentions(finish(sink, status=1), "no rebuild in shards")
    shard(sink, "0/3")
    shard(sink, "2/3")
    assert_mentions(finish(sink, status=1), "unchanged", "1/3")
    assert_mentions(shard(sink, "2/3").stdout, "already")
    shard(sink, "1/3")
    assert sink.column("v") == spoilt
    finish(sink)
    assert_mentions(finish(sink, status=1), "no rebuild in shards")
    assert sink.column("v") == RIGHT
    sink.frazil.call("verify", ITEMS, "--from-file", sink.dump)


@pytest.mark.usefixtures("spoilt")
def test_a_later_shard_stops_at_the_first_ones_cut_and_the_sink_goes_on_from_there(sink, source):
    shard(sink, "0/2")
    sink.write(source.update(id=id, v="later") for id in RIGHT)
    shard(sink, "1/2")
    finish(sink)
    assert (sink.column("v"), sink.offsets()) == (RIGHT, {0: len(RIGHT)})
    sink.feed()
    assert sink.column("v") == dict.fromkeys(RIGHT, "later")


def test_a_killed_shard_costs_only_its_own_work(sink, items, spoilt):
    shard(sink, "0/2")
    before, command = items.on_disk(), sink.frazil.command("rebuild", ITEMS, "--from-file", sink.dump, "--shard=1/2")
    with items.locked_catalog(), Process(command, sink.frazil.directory / "shard.log") as process:
        process.wait_until(lambda: items.on_disk() - before, "a new file")
        process.stop(signal.SIGKILL)
    assert_mentions(finish(sink, status=1), "1/2")
    assert sink.column("v") == spoilt
    shard(sink, "1/2")
    finish(sink)
    assert sink.column("v") == RIGHT


def other_count(sink, _):
    shard(sink, "0/3")
    return "1/3, 2/3"


def whole_rebuild(sink, _):
    rebuild(sink)
    return "was rebuilt"


def other_rules(sink, _):
    sink.set(metadata_columns=["op"])
    return "other table settings"


def lost_file(_, new_files):
    next(path for path in new_files if path.suffix == ".parquet").unlink()
    return "is missing"


@pytest.mark.usefixtures("spoilt")
@pytest.mark.parametrize("disturb", [other_count, whole_rebuild, other_rules, lost_file])
def test_shards_that_no_longer_fit_are_refused_and_can_run_again(sink, items, disturb):
    before = items.on_disk()
    in_shards(sink.frazil, "rebuild", ITEMS, 2, "--from-file", sink.dump)
    cause = disturb(sink, items.on_disk() - before)
    assert_mentions(finish(sink, status=1), "unchanged", cause)
    in_shards(sink.frazil, "rebuild", ITEMS, 2, "--from-file", sink.dump)
    finish(sink)
    assert sink.column("v") == RIGHT


@pytest.mark.parametrize("deletes", FORMATS)
def test_shards_make_the_first_load_of_a_table(shop, deletes):
    shop.frazil.configure(defaults={"deletes": deletes, "partition_by": ["bucket(3, id)"]})
    shop.send(shop.orders.snapshot(300))
    shop.change(200)
    written = in_shards(shop.frazil, "rebuild", shop.table, 4, "--from-file", shop.dump)
    rows = [int(re.search(r"written (\d+) rows", done.stdout)[1]) for done in written]
    assert max(rows) < sum(rows) / 3
    shop.frazil.call("rebuild", shop.table, "--finish")
    shop.assert_exact()
    shop.sync()
    assert shop.frazil.call("scan", shop.table, "--format=jsonl").stdout.count("\n") == len(shop.orders.table())
    shop.frazil.call("verify", shop.table, "--from-file", shop.dump)


def test_shards_rebuild_and_verify_beside_a_running_sink(shop, orders, kafka):
    with under_load(shop, kafka) as load:
        load.wait_for_more()
        in_shards(shop.frazil, "rebuild", shop.table, 2)
        shop.frazil.call("rebuild", shop.table, "--finish")
        load.worker.wait_until(lambda: len(orders.files(DATA)) > 4, "later commits", 60)
        in_shards(shop.frazil, "verify", shop.table, 2, "--against-kafka", f"--snapshot={orders.ids()[-1]}")
    shop.run()
    shop.assert_exact()


def test_an_append_table_is_split_by_its_rows_and_a_bad_record_is_one_dead_letter(sink):
    sink.configure(errors={"tolerance": "all"})
    topic = "shop.public.items"
    sink.write(Record(topic, None, b"junk"), [Record(topic, None, {"id": n % 20}) for n in range(50)])
    in_shards(sink.frazil, "rebuild", ITEMS, 3, "--from-file", sink.dump)
    finish(sink)
    assert [row["id"] for row in sink.rows()] == sorted(n % 20 for n in range(50))
    assert len(sink.arrow(DEAD_LETTERS)) == 1
    in_shards(sink.frazil, "verify", ITEMS, 3, "--from-file", sink.dump)


@pytest.mark.parametrize("lacking", [1, 2, 3, 4])
def test_a_row_that_a_snapshot_has_removed_stays_gone_whichever_shard_had_it(sink, source, lacking):
    sink.set(resnapshot="replace")
    first, late = snapshot(source, dict.fromkeys(range(1, 5), "a")), source.update(id=lacking, v="old", partition=1)
    left = {id: "b" for id in range(1, 5) if id != lacking}
    sink.write(first, source.read_all(*({"id": id, "v": v} for id, v in left.items())))
    in_shards(sink.frazil, "rebuild", ITEMS, 2, "--from-file", sink.dump)
    finish(sink)
    sink.feed(late)
    assert sink.column("v") == left


def test_after_a_refusal_the_shards_take_a_new_cut(sink, source):
    sink.write(source.update(id=1, v=PLACEHOLDER))
    failed = in_shards(sink.frazil, "rebuild", ITEMS, 2, "--from-file", sink.dump, status=None)
    assert_mentions("".join(done.stderr for done in failed), "unavailable_value", "all shards must run again")
    sink.write(source.read_all({"id": 1, "v": "a"}))
    for index in range(2):
        shard(sink, f"{index}/2", "--set=defaults.resnapshot=replace")
    finish(sink)
    assert sink.column("v") == {1: "a"}


@pytest.mark.parametrize("widens", ["a key", "an appended column"])
def test_a_first_load_follows_a_type_that_widens_after_its_first_records(sink, widens):
    if widens == "a key":
        source, last = Table(), 2**40
        records = [source.insert(id=id) for id in range(150)]
        source.columns["id"] = LONG
        records.append(source.insert(id=last))
    else:
        last = 150.5
        records = [Record("shop.public.items", None, {"id": id}) for id in [*range(150), last]]
    sink.write(records)
    in_shards(sink.frazil, "rebuild", ITEMS, 2, "--from-file", sink.dump)
    # A shard that wrote its rows before the other widened the column to another type writes them again.
    in_shards(sink.frazil, "rebuild", ITEMS, 2, "--from-file", sink.dump)
    finish(sink)
    assert [row["id"] for row in sink.rows()] == [*range(150), last]


def test_a_purge_reaches_the_files_of_a_first_load(sink, items):
    source = Table({"v": STRING, "secret": STRING})
    sink.write(source.insert(id=id, v="a", secret="hidden") for id in range(9))
    in_shards(sink.frazil, "rebuild", ITEMS, 2, "--from-file", sink.dump)
    assert any(path.suffix == ".parquet" for path in items.on_disk())
    sink.set(exclude=["secret"])
    sink.frazil.call("purge", ITEMS)
    assert not any(b"hidden" in path.read_bytes() or path.suffix == ".parquet" for path in items.on_disk())
    assert_mentions(finish(sink, status=1), "other table settings")


@pytest.mark.parametrize("flags", [["--shard=0/2"], []])
def test_a_rebuild_that_a_purge_overtakes_does_not_bring_the_column_back(sink, items, flags):
    source = Table({"v": STRING, "secret": STRING}, schemas=False)
    sink.feed(source.read_all({"id": 0, "secret": "hidden"}))
    source.columns["added"] = STRING
    sink.write(source.insert(id=id, secret="hidden", added="new") for id in range(1, 100_000))
    command = sink.frazil.command("rebuild", ITEMS, "--from-file", sink.dump, *flags)
    with Process(command, sink.frazil.directory / "shard.log") as process:
        wait_until(lambda: list(sink.frazil.state_dir.glob("refold-*/catalog.db")), "its copy", 30, pause=0.001)
        process.popen.send_signal(signal.SIGSTOP)
        sink.set(exclude=["secret"])
        sink.frazil.call("purge", ITEMS)
        process.popen.send_signal(signal.SIGCONT)
        assert process.wait() == 1
        assert_mentions(process.output(), "settings have changed")
    assert "secret" in items.metadata()["properties"]["frazil.rules"]
    assert "secret" not in sink.types()
    assert not any("secret" in pq.read_schema(path).names for path in items.on_disk() if path.suffix == ".parquet")


def test_changes_that_span_shards_are_refused(sink, source):
    sink.feed(source.read_all({"id": 1, "v": "large"}), source.change_key({"id": 1}, id=2, v=PLACEHOLDER))
    for command in "rebuild", "verify":
        failed = [
            done
            for done in in_shards(sink.frazil, command, ITEMS, 2, "--from-file", sink.dump, status=None)
            if done.returncode
        ]
        assert_mentions(failed[0].stderr, "TOAST", "without --shard")
    finish(sink, status=1)
    assert sink.column("v") == {2: "large"}


def test_a_table_without_a_key_is_refused(sink):
    sink.feed(Table(key=()).read_all({"v": "a"}))
    assert_mentions(shard(sink, "0/2", status=2).stderr, "no key", "without --shard")


def test_each_wrong_key_is_named_by_one_shard(sink, items):
    sink.feed(snapshot(Table(), RIGHT))
    right = items.ids()[-1]
    items.write([{"id": id, "v": "wrong"} for id in (1, 2, 500)], replacing="id < 5")
    found = "".join(done.stdout for done in in_shards(sink.frazil, "verify", ITEMS, 3, status=None))
    assert sorted(map(int, re.findall(r"id=(\d+):", found))) == [0, 1, 2, 3, 4, 500]
    in_shards(sink.frazil, "verify", ITEMS, 3, f"--snapshot={right}")


def assert_shards_agree(sink, dump, arguments):
    """Three shards give what one process gives, or say that they cannot."""

    def outcome(name):
        status, rows = sink.frazil.tables()[name], sink.frazil.call("scan", name, "--format=jsonl").stdout
        return sorted(rows.splitlines()), status["offsets"], status["losses"].keys()

    sink.frazil.run(*arguments, "--from-file", dump, status=None)
    options = [*arguments, "--from-file", dump, "--accept-loss"]
    for name in sink.names():
        whole = sink.frazil.call("rebuild", name, *options, status=None)
        expected = outcome(name)
        failed = [done for done in in_shards(sink.frazil, "rebuild", name, 3, *options, status=None) if done.returncode]
        if failed:
            assert whole.returncode or "without --shard" in failed[0].stderr, failed[0].stderr
        else:
            sink.frazil.call("rebuild", name, "--finish", *arguments)
            assert outcome(name) == expected


@pytest.mark.parametrize("name", corpus.NAMES)
def test_shards_agree_with_one_process_on_recorded_streams(sink, name):
    case = corpus.Case(name)
    assert_shards_agree(sink, case.directory / "events.jsonl", case.arguments)


@pytest.mark.parametrize(
    "folder", [own for own in CASES if not (own / "registry.json").exists()], ids=lambda own: own.name
)
def test_shards_agree_with_one_process_on_awkward_streams(sink, folder):
    assert_shards_agree(sink, folder / "events.jsonl", json.loads((folder / "case.json").read_text()).get("args", []))
