"""The API of `frazil run`, its metrics and probes, and what it prints for operators."""

import json
import re
import subprocess

from bed import readers
from bed.api import announced_port
from bed.cache import CHECKOUT
from bed.process import Process
from bed.sources.orders import assert_same_rows


def test_a_pause_ends_the_reading_and_the_lag_shows_it(feed, frazil, kafka, start):
    feed.send(feed.orders.snapshot(50))
    worker, name = start("run"), feed.group
    assert worker.call("GET", "/connectors") == [name]
    worker.wait_for_offsets(name, feed.ends())

    worker.call("PUT", f"/connectors/{name}/pause")
    worker.wait_for_states(name, "PAUSED", "PAUSED")
    worker.process.wait_until(lambda: kafka.assignments(name) == [], "the group to be left")
    feed.send(feed.orders.snapshot(30))
    worker.wait_for_metric("frazil_lag_records", 30, connector=name, table=feed.table)
    worker.process.wait_until(lambda: worker.metric("frazil_lag_seconds") >= 2, "the lag to age")
    assert sum(feed.stored().values()) == 50

    worker.call("PUT", f"/connectors/{name}/resume")
    worker.call("POST", f"/connectors/{name}/restart")
    worker.wait_for_offsets(name, feed.ends())
    worker.wait_for_metric("frazil_lag_seconds", 0)
    assert_same_rows(readers.read_pyiceberg(frazil.location(feed.table)), feed.orders.table())

    assert "frazil serve" in worker.ask("DELETE", f"/connectors/{name}").json()["message"]
    worker.call("PUT", f"/connectors/{name}/pause")
    assert worker.process.stop() == 0


def test_metrics_agree_with_the_topic_and_the_table_and_are_all_documented(feed, frazil, kafka, start):
    frazil.configure(errors={"tolerance": "all"})
    feed.send(feed.orders.snapshot(40))
    kafka.send(feed.topic, [(None, b"{")])
    worker, table = start("run"), {"table": feed.table}
    worker.wait_for_offsets(feed.group, feed.ends())
    worker.wait_for_answer("/readyz")
    worker.process.wait_until(lambda: worker.metric("frazil_materialize_seconds_count", **table), "a timed cut")

    size = sum(len(message.key() or b"") + len(message.value()) for message in kafka.read(feed.topic))
    # A table that starts again reads its first records twice.
    assert worker.metric("frazil_records_total", **table) >= 41
    assert worker.metric("frazil_record_bytes_total", **table) >= size
    assert worker.metric("frazil_dead_letters_total", **table) >= 1
    assert worker.metric("frazil_commit_seconds_count", **table) >= 1
    assert worker.metric("frazil_lag_records", **table) == 0
    assert worker.metric("frazil_table_rows", **table) == 40
    assert worker.metric("frazil_table_state", state="running", **table) == 1
    assert worker.metric("frazil_memory_limit_bytes") == 1 << 30
    assert 1 << 20 < worker.metric("frazil_memory_resident_bytes") < 1 << 30

    # Those of a group have a test of their own.
    documented = re.findall(
        r"^\| `(frazil_(?!point|group)\w+)`", (CHECKOUT / "docs/monitoring.md").read_text(), re.MULTILINE
    )
    assert {re.sub("_(bucket|sum|count)$", "", sample.name) for sample in worker.samples()} == set(documented)


def test_it_is_not_ready_while_kafka_is_away(start, dead_address):
    worker = start("run", "--brokers", dead_address, "--topics", "t")
    assert worker.ask("GET", "/readyz").status == 503
    worker.process.wait_until(lambda: dead_address in worker.ask("GET", "/readyz").body.decode(), "the cause")
    assert worker.ask("GET", "/healthz").status == 200
    assert worker.metric("frazil_ready") == 0


def test_two_runs_get_a_port_each_unless_they_name_the_same(feed, frazil, start):
    assert len({announced_port(run) for run in (frazil.start(), frazil.start())}) == 2
    taken = start("run").url.removeprefix("http://")
    assert f"cannot listen on {taken}" in frazil.run("--listen", taken, status=2).stderr


def test_each_line_of_a_json_log_is_json_up_to_the_last_error(feed, frazil, kafka):
    feed.send(feed.orders.snapshot(5))
    kafka.send(feed.topic, [(None, b'{"\x1b\n')])
    log = frazil.run("--until-idle", "--log-format", "json", status=1).stderr
    lines = [json.loads(line) for line in log.splitlines()]
    assert all(set(line) - {"table", "topic", "partition"} == {"timestamp", "level", "message"} for line in lines)
    assert feed.table in {line.get("table") for line in lines}
    assert (lines[0]["level"], lines[-1]["level"]) == ("INFO", "ERROR")
    assert feed.table in lines[-1]["message"]


def test_status_watch_follows_the_lag(feed, frazil):
    feed.send(feed.orders.snapshot(10))
    frazil.run("--until-idle")
    with Process(frazil.command("status", "--watch"), frazil.directory / "watch.log") as watch:
        watch.wait_until(lambda: "▁ 0" in watch.output(), "no lag")
        feed.send(feed.orders.snapshot(7))
        watch.wait_until(lambda: re.search("▁[▂-▇]*█ 7", watch.output()), "the lag to rise")


def test_without_the_catalog_status_gives_the_workers_reports(feed, frazil, kafka, dead_address):
    kafka.send(feed.topic, [(None, b"{")])
    frazil.run("--until-idle", status=1)
    frazil.configure(catalog={"type": "rest", "uri": f"http://{dead_address}"})
    [report] = json.loads(frazil.call("status", "--json", status=1).stdout)["reports"]
    assert (report["table"], report["state"]) == (feed.table, "stopped")
    assert "offset 0" in report["error"]
    assert f"{feed.table} is stopped" in frazil.call("status", status=1).stdout


def test_bash_completes_a_command(frazil):
    script = frazil.call("completions", "bash").stdout
    typed = 'COMP_WORDS=(frazil ser); COMP_CWORD=1; _frazil frazil ser frazil; echo "${COMPREPLY[@]}"'
    assert subprocess.run(["bash"], input=f"{script}\n{typed}", capture_output=True, text=True).stdout == "serve\n"
