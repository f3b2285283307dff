"""A small table of people, in which Ann's values are to be masked or erased."""

import dataclasses
import hmac

from bed.jobs.sink import ITEMS, Sink
from bed.stream.debezium import Table
from bed.stream.dump import Record, wire
from bed.stream.schemas import LONG, STRING, Row

# Each of Ann's values is the least or the greatest of its files, and short enough to stand whole in their bounds.
KEY, EMAIL, OLD_EMAIL = 7_301_986_425_117, "ann@hidden.org", "zoe@hidden.org"
EMAILS = (EMAIL, OLD_EMAIL)
ANN, OLD_ANN = {"id": KEY, "email": EMAIL, "v": "b"}, {"id": KEY, "email": OLD_EMAIL, "v": "a"}
BY_KEY, BY_EMAIL = f"id = {KEY}", f"email = '{EMAIL}'"
MASKING_SECRET = "kV3q-9zTw1-only-for-these-tests"
MODES = {
    "upsert": {},
    "append": {"mode": "append"},
    "keyless": {"key": []},
    "scd2": {"mode": "scd2"},
    "soft deletes": {"soft_deletes": True},
}


def other(id: int, v: str = "a") -> Row:
    return {"id": id, "email": f"m{id}@shown.org", "v": v}


# The rows that `fill` leaves beside Ann's, and every address that it sends.
OTHERS = [other(1, "b"), other(2)]
ALL_EMAILS = (*EMAILS, *(other(id)["email"] for id in (1, 2, 3)))


def people_table(**options) -> Table:
    return Table({"id": LONG, "email": STRING, "v": STRING}, **options)


def changes(people: Table) -> list[list[Record]]:
    """Two rounds with whole old rows. Ann's record is the first of each, and shares its files with other rows."""
    inserts = [people.insert(**row) for row in (OLD_ANN, other(1), other(2), other(3))]
    updates = [people.update(OLD_ANN, **ANN), people.update(other(1), **other(1, "b"))]
    return [inserts, [*updates, *people.delete(**other(3))]]


def fill(sink: Sink, people: Table) -> list[Record]:
    """Commits each round of `changes`, and returns Ann's records."""
    rounds = changes(people)
    for records in rounds:
        sink.feed(records)
    return [records[0] for records in rounds]


def bad_records(people: Table) -> list[Record]:
    """One with a value of the wrong type, and one that is cut short. Ann's address is in their values and headers."""
    bad = people.insert(id="many", email=EMAIL)
    bad.headers = [("user", EMAIL)]
    return [bad, dataclasses.replace(bad, value=wire(bad.value)[:-20])]


def every_row(sink: Sink, name: str = ITEMS) -> list[Row]:
    """In an order that needs no key."""
    return sorted(sink.arrow(name).to_pylist(), key=repr)


def use_secret(sink: Sink, secret: str = MASKING_SECRET) -> None:
    sink.frazil.env["MASKING_SECRET"] = secret
    sink.configure(masking={"secret": "${env:MASKING_SECRET}"})


def mask(sink: Sink, table: str = ITEMS, **masks: str) -> None:
    use_secret(sink)
    sink.set(table, mask=masks)


def hashed(value: str | bytes, secret: str = MASKING_SECRET) -> str:
    return hmac.new(secret.encode(), value.encode() if isinstance(value, str) else value, "sha256").hexdigest()


def erase(sink: Sink, where: str = BY_KEY, *arguments: object, table: str = ITEMS, status: int | None = 0) -> str:
    done = sink.frazil.call("erase", table, "--where", where, *arguments, status=status)
    return done.stdout + done.stderr


def verify(sink: Sink) -> None:
    """Against the changelog, and against the topic."""
    sink.frazil.call("verify", ITEMS)
    sink.frazil.call("verify", ITEMS, "--from-file", sink.dump)
