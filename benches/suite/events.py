"""The source table and its changes, as SQL over a seeded hash.

A row follows from its id and its version, so one set of formulas gives the events, the table that they are applied to,
and the table that must result.
"""

import dataclasses
from typing import Literal

from bed.sources.orders import START_MS, STATUSES

SEED = 7
PARTITIONS = 4
# A snapshot's rows have their ids as versions, and the changes count on from here.
FIRST_CHANGE = 2**30
WORDS = (
    "please leave at the front back side door gate porch desk garage with neighbour reception ring bell twice do not "
    "knock call before after noon delivery fragile keep upright dry cold gift wrap no invoice inside second third "
    "floor flat lift broken dog in garden weekdays only signature needed replace damaged item urgent thanks office"
)

MACROS = f"""
CREATE MACRO noise(number, salt) AS (hash({SEED << 48} + number * 16 + salt) >> 1)::BIGINT;
CREATE MACRO fraction(number, salt) AS noise(number, salt) / pow(2, 63);
CREATE MACRO word(bits) AS {WORDS.split()}[1 + bits % {len(WORDS.split())}];
CREATE MACRO sentence(bits) AS concat_ws(' ', word(bits), word(bits >> 8), word(bits >> 16),
    CASE WHEN bits >> 24 & 1 THEN word(bits >> 25) END, 'ref', lower(hex(bits >> 33)));
CREATE MACRO micros(version) AS {START_MS * 1000} + version * 200 + noise(version, 0) % 200;
"""

# From `id` and `version`.
ROW = f"""
    id,
    (1 + noise(id, 1) % 2000000)::INTEGER AS customer_id,
    {list(STATUSES)}[1 + noise(version, 2) % {len(STATUSES)}] AS status,
    'SKU-' || (100000 + noise(id, 3) % 50000) AS sku,
    (1 + noise(version, 4) % 19)::INTEGER AS quantity,
    ((noise(version, 5) % 500000)::DECIMAL(10, 0) * 0.01)::DECIMAL(12, 2) AS price,
    noise(version, 6) % 100000 / 100 AS weight,
    noise(id, 7) % 7 = 0 AS gift,
    CASE WHEN noise(version, 8) % 3 > 0 THEN sentence(noise(version, 9)) END AS note,
    DATE '2025-01-01' + (noise(version, 10) % 365)::INTEGER AS due,
    make_timestamp({START_MS * 1000} - 10000000000000 + id * 100000 + noise(id, 11) % 100000) AS created_at,
    make_timestamptz(micros(version)) AS updated_at
"""


@dataclasses.dataclass(frozen=True)
class Events:
    """A snapshot of the ids 1 to `snapshot`, then `changes` to the first `keys` multiples of `stride`."""

    snapshot: int = 0
    changes: int = 0
    keys: int = 1
    stride: int = 1
    choice: Literal["uniform", "skewed"] = "uniform"
    deletes: bool = False
    # The changes in each transaction, for a connector that sends transaction metadata.
    transaction: int = 0

    def __len__(self) -> int:
        """Tombstones are not counted."""
        return self.snapshot + self.changes

    def sql(self) -> str:
        """The `version`, `id` and `op` of each event. Versions give their order."""
        rank = {
            "uniform": f"noise(version, 12) % {self.keys}",
            # Zipf's law with an exponent of one. The prime scatters the hot rows over the table.
            "skewed": f"floor(pow({self.keys}, fraction(version, 12)))::BIGINT * 2147483647 % {self.keys}",
        }[self.choice]
        changes = f"""SELECT version, (1 + {rank}) * {self.stride} AS id, 'u' AS op
            FROM range({FIRST_CHANGE}, {FIRST_CHANGE + self.changes}) AS _(version)"""
        if self.deletes:
            # A deleted row's next event inserts it again.
            changes = f"""SELECT version, id, CASE
                    WHEN lag(doomed, 1, false) OVER same AND NOT lag(doomed, 2, false) OVER same THEN 'c'
                    WHEN doomed AND NOT lag(doomed, 1, false) OVER same THEN 'd' ELSE 'u' END
                FROM (SELECT *, noise(version, 13) % 10 = 0 AS doomed FROM ({changes}))
                WINDOW same AS (PARTITION BY id ORDER BY version)"""
        return f"{_snapshot(self.snapshot, 1)} UNION ALL ({changes})"


@dataclasses.dataclass(frozen=True)
class Base:
    """A table that exists before the events. Its ids are the first `rows` multiples of `stride`."""

    rows: int
    stride: int = 1

    def sql(self) -> str:
        return f"SELECT {ROW} FROM ({_snapshot(self.rows, self.stride)})"


def folded(base: Base | None, events: Events) -> str:
    """The rows that a sink of upserts must end with."""
    every = f"{_snapshot(base.rows, base.stride)} UNION ALL {events.sql()}" if base else events.sql()
    last = f"SELECT id, max(version) AS version FROM ({every}) GROUP BY id HAVING arg_max(op, version) <> 'd'"
    return f"SELECT {ROW} FROM ({last})"


def appended(events: Events) -> str:
    """A row for each event. That of a delete has only its key."""
    return f"""SELECT {ROW} FROM ({events.sql()}) WHERE op <> 'd'
        UNION ALL BY NAME SELECT id FROM ({events.sql()}) WHERE op = 'd'"""


def _snapshot(rows: int, stride: int) -> str:
    return f"SELECT id AS version, id, 'r' AS op FROM range({stride}, {rows * stride + 1}, {stride}) AS _(id)"
