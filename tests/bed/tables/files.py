"""What an installation has on disk."""

from pathlib import Path

from bed.frazil import Frazil
from bed.jobs.sink import Sink
from bed.tables.decode import Value, decoded, spellings
from bed.tables.stored import Stored

# Short enough to stand whole in a manifest's bounds.
SECRET = "ann@hidden.org"


def contents(directory: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def table_files(frazil: Frazil) -> dict[Path, bytes]:
    """The contents of the warehouse, apart from the catalog's database."""
    return {
        path: data
        for path, data in contents(frazil.local_warehouse()).items()
        if path.parent != frazil.local_warehouse()
    }


def holders(frazil: Frazil, *values: Value) -> set[Path]:
    """The files of the warehouse and the state directory that hold any of the values, by default SECRET.

    It looks at their names, their bytes and what those decode to. A file that does not decode fails the test.
    """
    files = contents(frazil.local_warehouse()) | contents(frazil.state_dir)
    texts = {path: b"%b\n%b" % (bytes(path), decoded(path, data)) for path, data in files.items()}
    wanted = [spelling for value in values or [SECRET] for spelling in spellings(value)]
    return {path for path, text in texts.items() if any(spelling in text for spelling in wanted)}


def make_legacy(sink: Sink) -> None:
    """Leaves the tables as the releases before owner files and stored rules did."""
    for name in sink.locations():
        with Stored(sink.frazil, name).editing() as metadata:
            for key in ("frazil.rules", "frazil.since-ms", "frazil.excluded"):
                metadata["properties"].pop(key, None)
    remove_owner_files(sink)


def remove_owner_files(sink: Sink) -> None:
    for path in sink.frazil.local_warehouse().rglob("*.owner"):
        path.unlink()
