"""Finds a value in all that an installation has stored or logged."""

import re
from pathlib import Path

from bed.frazil import Frazil
from bed.tables.decode import Value, spellings
from bed.tables.files import holders

# Their results are rows, or may repeat the filter that they were given.
PRINT_VALUES = ("scan", "changes", "erase")


class Logged(Frazil):
    """Logs at the level `debug`, and keeps what each command said in a file beside the workers' logs."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.env["FRAZIL_LOG"] = "debug"
        # Compaction would remove the delete files and the dead rows that the tests are about.
        self.configure(maintenance={"compact": False})

    def call(self, *arguments, **options):
        done = super().call(*arguments, **options)
        with (self.directory / "commands.log").open("a") as log:
            log.write(done.stderr if arguments[0] in PRINT_VALUES else done.stderr + done.stdout)
        # A test that looks for a word in a message must not find it in one of these lines.
        done.stderr = re.sub(r"(?m)^.*\bDEBUG\b.*\n", "", done.stderr)
        return done


def logs_with(frazil: Frazil, *values: Value) -> set[Path]:
    wanted = [spelling for value in values for spelling in spellings(value)]
    logs = {path: path.read_bytes() for path in frazil.directory.glob("*.log")}
    return {path for path, text in logs.items() if any(spelling in text for spelling in wanted)}


def traces(frazil: Frazil, *values: Value) -> set[Path]:
    return holders(frazil, *values) | logs_with(frazil, *values)


def assert_nowhere(frazil: Frazil, *values: Value) -> None:
    if found := traces(frazil, *values):
        held = [value for value in values if traces(frazil, value)]
        raise AssertionError("\n".join([f"{held} can be found in:", *sorted(map(str, found))]))


def assert_stored(frazil: Frazil, *values: Value) -> None:
    """Shows that the search would find each of the values."""
    missing = [value for value in values if not holders(frazil, value)]
    assert not missing, f"no file holds {missing}"
