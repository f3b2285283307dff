"""Runs the frazil binary as a user would."""

import itertools
import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from bed.process import Process

FORMATS = ("position", "vector", "equality", "rewrite")


def binary() -> str:
    if path := os.environ.get("FRAZIL_BIN"):
        return path
    raise RuntimeError("FRAZIL_BIN is not set; tests/run builds the binary and sets it")


def toml(value: object) -> str:
    """A TOML value. For strings, numbers and booleans the syntax is JSON's."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)


class Frazil:
    """One installation in a directory of its own: a configuration file, a warehouse and a state directory.

    Each command gets the three as flags unless it names its own. Set `warehouse` to None to leave that flag out.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.warehouse: Path | None = directory / "warehouse"
        self.state_dir = directory / "state"
        self.settings: dict[str, Any] = {}
        self.env: dict[str, str] = {}
        self._started: list[Process] = []
        self._numbers = itertools.count(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            process.kill()
        for process in self._started:
            assert "panicked at" not in process.output(), process.output()

    def local_warehouse(self) -> Path:
        assert self.warehouse, "this installation has no warehouse directory"
        return self.warehouse

    def configure(self, **sections: Any) -> Self:
        """Merges settings into the configuration file, as in `configure(commit={"interval": "1s"})`."""
        self.settings = _merged(self.settings, sections)
        text = "".join(f"{name} = {toml(value)}\n" for name, value in self.settings.items())
        (self.directory / "frazil.toml").write_text(text)
        return self

    def command(self, *arguments: object) -> list[str]:
        words = [str(argument) for argument in arguments]
        config = self.directory / "frazil.toml" if self.settings else None
        for flag, path in (("--config", config), ("--warehouse", self.warehouse), ("--state-dir", self.state_dir)):
            if path and flag not in words:
                words += [flag, str(path)]
        return [binary(), *words]

    def call(
        self, *arguments: object, status: int | None = 0, timeout: float = 300
    ) -> subprocess.CompletedProcess[str]:
        """Runs any command to its end. It must not panic, and must exit with `status` unless that is None."""
        command = self.command(*arguments)
        done = subprocess.run(
            command, cwd=self.directory, env=os.environ | self.env, capture_output=True, text=True, timeout=timeout
        )
        report = f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr[-3000:]}"
        assert "panicked at" not in done.stderr, report
        assert status in (None, done.returncode), report
        return done

    def run(self, *arguments: object, status: int | None = 0, timeout: float = 300) -> subprocess.CompletedProcess[str]:
        """`frazil run`, to its end."""
        return self.call("run", *arguments, status=status, timeout=timeout)

    def start(self, *arguments: object) -> Process:
        """`frazil run` in the background, killed at the latest when this installation closes."""
        log = self.directory / f"run-{next(self._numbers)}.log"
        self._started.append(Process(self.command("run", *arguments), log, self.env, cwd=self.directory))
        return self._started[-1]

    def tables(self) -> dict[str, dict[str, Any]]:
        """The entries of `status --json`, by table name. The command may fail only because a table has stopped."""
        done = self.call("status", "--json", status=None)
        printed = json.loads(done.stdout or "{}")
        states = [entry["state"] for part in ("tables", "not_created") for entry in printed.get(part, [])]
        assert done.returncode == 0 or (done.returncode == 1 and "stopped" in states), done.stdout + done.stderr
        return {table["name"]: table for table in printed["tables"]}

    def location(self, table: str) -> str:
        """The table's current metadata file, which is what the readers take."""
        return str(self.tables()[table]["metadata_location"])

    def offsets(self, table: str, topic: str) -> dict[int, int]:
        """The next offset to apply, for each partition that the table has taken something from."""
        stored = self.tables().get(table, {}).get("offsets", {}).get(topic, {})
        return {int(partition): offset for partition, offset in stored.items() if offset}

    def scan(self, table: str) -> list[dict[str, Any]]:
        # Not splitlines(), which also splits at separators that JSON strings may hold.
        return [json.loads(line) for line in self.call("scan", table, "--format", "jsonl").stdout.split("\n") if line]


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    return new
