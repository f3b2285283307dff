"""The first command that a new user runs, from a build and from each way to install."""

import contextlib
import json
import os
import re
import subprocess
import tarfile
import tomllib
import urllib.request
from pathlib import Path

import pytest
from pyiceberg.catalog.sql import SqlCatalog

from bed import readers
from bed.cache import CACHE, CHECKOUT
from bed.frazil import binary
from bed.process import Process

PAGE = CHECKOUT / "src/api/page"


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


def check_page(program, directory):
    """The page's files must be inside the binary, since the checkout is still there for it to read."""
    command = [program, "demo", "--serve", "--listen", "127.0.0.1:0"]
    with Process(command, directory / "demo.log", cwd=directory) as demo:
        demo.wait_until(lambda: "until Ctrl-C" in demo.output(), "the last round")
        [address] = re.findall(r"(http://\S+)/ui", demo.output())

        def get(path):
            with urllib.request.urlopen(address + path, timeout=30) as answer:
                return answer.read()

        def states():
            [connector] = json.loads(get("/status"))["connectors"]
            return {table["name"]: (table["state"], table["lag"]) for table in connector["tables"]}

        well = dict.fromkeys(["frazil_demo.orders", "frazil_demo.products"], ("running", 0))
        demo.wait_until(lambda: states() == well, "the page's data")
        files, content = sorted(PAGE.iterdir()), Path(program).read_bytes()
        assert PAGE / "index.html" in files
        for path in files:
            served = get("/ui" if path.name == "index.html" else f"/ui/{path.name}")
            assert served == path.read_bytes(), path
            assert served in content, path
        assert demo.stop() == 0
        assert "match the shop" in demo.output()


def test_the_package_has_the_files_that_the_build_reads():
    manifest = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())
    included = [CHECKOUT / path.lstrip("/") for path in manifest["package"]["include"]]
    embedded = [
        (source.parent / path).resolve()
        for source in CHECKOUT.glob("src/**/*.rs")
        for path in re.findall(r'include_(?:str|bytes)!\(\s*"([^"]+)"', source.read_text())
    ]
    assert PAGE / "index.html" in embedded
    examples = [CHECKOUT / example["path"] for example in manifest["example"]]
    for path in [*embedded, *examples, CHECKOUT / "build.rs", CHECKOUT / "Cargo.lock"]:
        assert path.is_file()
        assert any(path.is_relative_to(each) for each in included), path


def test_the_demo_runs_twice_and_serves_the_page(tmp_path):
    check_page(binary(), tmp_path)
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
def test_an_installed_binary_runs_the_demo_and_serves_the_page(tmp_path, source):
    # With the build directory and the profile of tests/run, only Frazil's own crate is compiled again.
    target = Path(os.environ.get("CARGO_TARGET_DIR", CACHE / "target"))
    # Cargo would otherwise take the checkout's build for that of any other source, and compile nothing.
    output("cargo", "clean", "--release", "--package", "frazil", "--target-dir", target, cwd=CHECKOUT)
    options = ["--locked", "--root", tmp_path / "root", "--target-dir", target]
    output("cargo", "install", *options, *source(tmp_path, target), cwd=tmp_path)
    program, empty = tmp_path / "root" / "bin" / "frazil", tmp_path / "empty"
    empty.mkdir()
    check_demo(program, empty)
    check_page(program, empty)
