"""What an installation has on disk."""

import pyarrow.parquet as pq

from upkeep.stored import Stored, read_avro

# Short enough to stand whole in a manifest's bounds.
SECRET = "ann@hidden.org"


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def table_files(frazil):
    """The contents of the warehouse, apart from the catalog's database."""
    return {path: data for path, data in contents(frazil.warehouse).items() if path.parent != frazil.warehouse}


def decoded(path, data):
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        file = pq.ParquetFile(path)
        return repr((file.read().to_pylist(), file.metadata.to_dict()))
    return repr(read_avro(str(path))) if data.startswith(b"Obj\x01") else ""


def holders(frazil, value=SECRET):
    """The files of the warehouse and the state directory that hold a text, in their bytes or once decoded."""
    files = contents(frazil.warehouse) | contents(frazil.state_dir)
    return {path for path, data in files.items() if value.encode() in data or value in decoded(path, data)}


def make_legacy(sink):
    """Leaves the tables as the releases before owner files and stored rules did."""
    for name in sink.locations():
        with Stored(sink.frazil, name).editing() as metadata:
            for key in ("frazil.rules", "frazil.since-ms", "frazil.excluded"):
                metadata["properties"].pop(key, None)
    remove_owner_files(sink)


def remove_owner_files(sink):
    for path in sink.frazil.warehouse.rglob("*.owner"):
        path.unlink()
