"""A source whose rows move between regions, and what each kind of table must hold after its changes."""

from dataclasses import dataclass

from bed.sources.model import Database
from bed.stream.debezium import PLACEHOLDER
from bed.stream.schemas import INT, LONG, STRING, Row
from shaping.checks import instant

REGIONS = ("EU", "UK", "US", "EUR")
# What the filters and routes read. These are never TOAST values.
DECIDING = ("region", "tier")


@dataclass(frozen=True)
class Change:
    """`row` is the new row as the database has it, with no placeholder; for a delete it is the old one as sent."""

    op: str
    row: Row | None
    ms: int


class RegionalDatabase(Database):
    """Remembers its changes in their true order. Updates keep some columns, and at times all of them."""

    def __init__(self, rng, keyed, connector, schemas, regions, drops_columns=True, keys_move=True):
        self.regions, self.drops_columns, self.keys_move = regions, drops_columns, keys_move
        self.changes = []
        super().__init__(rng, "items", keyed, connector, schemas)
        self.table.columns = {"id": INT, "region": STRING, "tier": INT, "n": INT, "body": STRING}

    def snapshot(self):
        if self.keyed:
            # Changes made while the connector was away.
            self.rows = [self._rewritten(row, row["id"])[0] if self.rng.random() < 0.3 else row for row in self.rows]
        super().snapshot()

    def alter(self):
        columns = self.table.columns
        added = [name for name in columns if name.startswith("extra")]
        change = self.rng.choice(["add", "drop", "widen"])
        if change == "widen":
            # A wider key has another hash, and so moves to another partition.
            columns[self.rng.choice(["id", "n"]) if self.keys_move else "n"] = LONG
        elif change == "drop" and added and self.drops_columns:
            del columns[self.rng.choice(added)]
        else:
            self._serial += 1
            columns[f"extra{self._serial}"] = STRING

    def _values(self):
        return super()._values() | {"region": self.rng.choice(self.regions), "tier": self.rng.randrange(3)}

    def _rewritten(self, old, new_id):
        kept = {name: old[name] for name in self.table.columns if name in old and self.rng.random() < 0.6}
        new = self._values() | kept | {"id": new_id}
        # A row that enters a table has no earlier version there, from which a placeholder could be filled.
        stays = all(new[name] == old[name] for name in DECIDING)
        if not (stays and self.keyed and self.table.connector == "postgresql"):
            return new, new
        return new, new | {name: PLACEHOLDER for name, v in kept.items() if isinstance(v, str) and name not in DECIDING}

    def _emit(self, op, before=None, after=None, *more, **named):
        super()._emit(op, before, after, *more, **named)
        row = self.rows[-1] if after and PLACEHOLDER in after.values() else after or before
        self.changes.append(Change(op, row and {name: row.get(name) for name in self.table.columns}, self._ts_ms))


def work(rng, database, topic, most_partitions):
    """Some transactions, with schema changes, snapshots, new partitions and the connector's crashes among them."""
    for _ in range(rng.randint(2, 8)):
        chance = rng.random()
        if chance < 0.1:
            database.alter()
        elif chance < 0.16:
            database.snapshot()
        elif chance < 0.3 and topic.partitions < most_partitions:
            topic.partitions += 1
        database.transaction()
        topic.produce(crash=rng.random() < 0.15)


def current_rows(topic, passes):
    return [row for row in topic.database.rows if passes(row)]


def softly_deleted_rows(topic, passes):
    rows = {}
    for change in topic.database.changes:
        if change.op == "t":
            rows.clear()
        elif change.op == "d":
            rows[change.row["id"]]["_deleted"] = True
        else:
            rows[change.row["id"]] = change.row | {"_deleted": False}
    return [row for row in rows.values() if passes(row)]


def appended_rows(topic, passes):
    """A row for each record that passes, so also for each one that the connector sent again."""
    rows = []
    for value in (message.record.value for message in topic.messages if message.record.value):
        event = value.get("payload", value)
        row = event["after"] or event["before"] or {}
        if event["op"] == "t" or passes(row):
            rows.append(row | {"_op": event["op"], "_source_ts": instant(event["source"]["ts_ms"])})
    return rows


def history_rows(topic, passes, track=None):
    closed, current = [], {}

    def close(id, ms):
        if id in current:
            closed.append(current.pop(id) | {"_valid_to": instant(ms), "_is_current": False})

    for change in topic.database.changes:
        if change.op == "t":
            for id in list(current):
                close(id, change.ms)
            continue
        id = change.row["id"]
        if change.op == "d" or not passes(change.row):
            close(id, change.ms)
        elif id in current and all(current[id].get(name) == change.row[name] for name in track or change.row):
            current[id] |= change.row
        else:
            close(id, change.ms)
            current[id] = change.row | {"_valid_from": instant(change.ms), "_valid_to": None, "_is_current": True}
    return closed + list(current.values())
