"""What the tests of dead letters share."""

from bed.jobs.sink import DEAD_LETTERS
from bed.stream.dump import Record

JUNK = Record("shop.public.items", None, b"junk")


def replay(sink, *arguments, lost=0, status=0):
    """From a topic whose first `lost` records are gone."""
    retained = sink.dump.with_name("retained.jsonl")
    retained.write_bytes(b"".join(sink.dump.read_bytes().splitlines(keepends=True)[lost:]))
    return sink.frazil.call("dead-letters", "replay", *arguments, "--from-file", retained, status=status).stdout


def trim(sink):
    """Empties the changelog. Returns the name of the keys table."""
    sink.configure(changelog={"retention": "0s"})
    sink.frazil.call("maintain")
    [keys] = (name for name in sink.locations() if name.endswith("_keys"))
    return keys


def letters(sink):
    return sorted(sink.arrow(DEAD_LETTERS)["offset"].to_pylist())
