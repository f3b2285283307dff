"""What the examples of this suite read and assert."""

import hmac
import math
from datetime import UTC, datetime, timedelta

from bed.jobs.sink import ITEMS, assert_mentions
from bed.stream.debezium import START_MS

TOPIC = "shop.public.items"
MASKING_SECRET = "a long and random secret, 5f0c2e7b"
MILLISECOND = timedelta(milliseconds=1)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def hashed(value, secret=MASKING_SECRET):
    """The mask `hash` of bytes, text, a whole number or null."""
    if value is None:
        return None
    return hmac.new(secret.encode(), value if isinstance(value, bytes) else str(value).encode(), "sha256").hexdigest()


def instant(ms):
    return None if ms is None else EPOCH + ms * MILLISECOND


def stored_rows(sink, name=ITEMS):
    """A table to which no row has gone need not exist."""
    return sink.arrow(name).to_pylist() if name in sink.names() else []


def ids(sink, name=ITEMS):
    return sorted(row["id"] for row in stored_rows(sink, name))


def versions(sink, name=ITEMS, columns="v"):
    """Each version's id, `columns`, start and end. Times count from START_MS, so a `Table`'s third event is at 3."""

    def tick(time):
        return time and (time - instant(START_MS)) / MILLISECOND

    rows = stored_rows(sink, name)
    assert all(row["_is_current"] is (row["_valid_to"] is None) for row in rows), rows
    found = [
        (row["id"], *(row[column] for column in columns.split()), tick(row["_valid_from"]), tick(row["_valid_to"]))
        for row in rows
    ]
    return sorted(found, key=lambda own: (own[0], own[-2], math.inf if own[-1] is None else own[-1], repr(own)))


def rebuild_past_rows(sink, name=ITEMS):
    """A dump does not say which topic it is of, nor whether that was compacted, hence the flag."""
    sink.frazil.call("rebuild", name, "--from-file", sink.dump, "--accept-loss")


def assert_verifies(sink, *names):
    """Against the changelog, and against the topic."""
    for name in names:
        sink.frazil.call("verify", name)
        sink.frazil.call("verify", name, "--from-file", sink.dump)


def assert_refused(sink, records, *words, statuses=(2,)):
    """`check` fails, and a run ends with one of `statuses` and stores nothing. Both say the words."""
    dump = sink.write(records)
    for command, allowed in (("check", (1, 2)), ("run", statuses)):
        done = sink.frazil.call(command, "--from-file", dump, status=None)
        assert done.returncode in allowed, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        assert_mentions(done.stdout + done.stderr, *words)
    assert not list(sink.frazil.warehouse.rglob("*.parquet"))
