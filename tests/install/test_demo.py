"""The first command that a new user runs, from a build and from each way to install."""

import contextlib
import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest
from pyiceberg.catalog.sql import SqlCatalog

from bed import readers
from bed.cache import CACHE, CHECKOUT
from bed.frazil import binary


def output(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stderr[-3000:]}"
    return done.stdout


def check_demo(program, directory):
    printed = output(program, "demo", cwd=directory)
    assert "--brokers" in printed
    tables = json.loads(output(program, "status", "--json", cwd=directory))["tables"]
    assert tables
    with contextlib.closing(SqlCatalog("frazil", uri=f"sqlite:///{directory}/warehouse/catalog.db")) as catalog:
        for table in tables:
            assert table["name"] in printed
            scanned = output(program, "scan", table["name"], "--format", "jsonl", cwd=directory).count("\n")
            assert len(readers.read_duckdb(catalog.load_table(table["name"]).metadata_location)) == scanned > 0


def test_the_demo_runs_twice(tmp_path):
    for _ in range(2):
        check_demo(binary(), tmp_path)


def test_the_binary_brings_its_allocators_settings(frazil):
    frazil.env = {"MALLOC_CONF": "stats_print:true"}
    settings = frazil.call("status").stderr
    assert "opt.narenas: 1\n" in settings
    assert "opt.dirty_decay_ms: 500 " in settings


@pytest.mark.parametrize(("limit", "kept_ms"), [("512MiB", 500), ("1GiB", 5000)])
def test_a_run_keeps_freed_pages_for_longer_where_its_limit_leaves_room(sink, source, limit, kept_ms):
    sink.configure(memory={"limit": limit})
    log = sink.frazil.run("--from-file", sink.write(source.insert(id=1)), "--log=debug").stderr
    assert f"keeps freed pages for {kept_ms} ms" in log


def from_checkout(_scratch, _target):
    return ["--path", CHECKOUT]


def from_package(scratch, target):
    output("cargo", "package", "--locked", "--allow-dirty", "--no-verify", "--target-dir", target, cwd=CHECKOUT)
    with tarfile.open(max(target.glob("package/frazil-*.crate"), key=os.path.getmtime)) as crate:
        crate.extractall(scratch / "crate", filter="data")
    return ["--path", *(scratch / "crate").iterdir()]


def from_git(_scratch, _target):
    return ["--git", CHECKOUT.as_uri(), "frazil"]


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", [from_checkout, from_package, from_git])
def test_an_installed_binary_runs_the_demo(tmp_path, source):
    target = Path(os.environ.get("CARGO_TARGET_DIR", CACHE / "target"))
    options = ["--locked", "--debug", "--root", tmp_path / "root", "--target-dir", target]
    output("cargo", "install", *options, *source(tmp_path, target), cwd=tmp_path)
    check_demo(tmp_path / "root" / "bin" / "frazil", tmp_path)
