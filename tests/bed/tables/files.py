"""What an installation has on disk."""

from pathlib import Path

import pyarrow.parquet as pq

from bed.frazil import Frazil
from bed.jobs.sink import Sink
from bed.tables.stored import Stored, read_avro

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


def decoded(path: Path, data: bytes) -> str:
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        file = pq.ParquetFile(path)
        return repr((file.read().to_pylist(), file.metadata.to_dict()))
    return repr(read_avro(str(path))) if data.startswith(b"Obj\x01") else ""


def holders(frazil: Frazil, value: str = SECRET) -> set[Path]:
    """The files of the warehouse and the state directory that hold a text, in their bytes or once decoded."""
    files = contents(frazil.local_warehouse()) | contents(frazil.state_dir)
    return {path for path, data in files.items() if value.encode() in data or value in decoded(path, data)}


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
