"""A backlog is decoded on several threads, with the result of decoding it in order."""

from bed.jobs.sink import DEAD_LETTERS, ITEMS
from bed.stream.debezium import Table
from bed.stream.dump import Record
from bed.stream.schemas import DOUBLE, INT, STRING

EVENTS, KEYS, BAD_AT = 60_000, 25_000, 50_001


def backlog():
    """Some 45 MB in three partitions. A column widens, another is added, and one record is bad."""
    table, rows, events = Table({"v": STRING, "n": INT}, schemas=False), {}, []
    for number in range(EVENTS):
        if number == 30_000:
            table.columns["added"] = DOUBLE
        row = {"id": number % KEYS, "v": f"{number:0>400}", "n": number + 0.5 if number == 20_000 else number}
        row |= {"added": 0.5} if "added" in table.columns else {}
        partition = row["id"] % 3
        events.append(table.update(partition=partition, **row))
        rows[row["id"]] = row
        if number == BAD_AT:
            events.append(Record(table.topic, None, b"junk", partition=partition))
    return events, [rows[id] for id in range(KEYS)]


def test_a_backlog_stops_at_its_bad_record_and_then_gives_every_row(sink):
    events, rows = backlog()
    partition = events[BAD_AT + 1].partition
    offset = sum(event.partition == partition for event in events[: BAD_AT + 1])
    assert f"partition {partition} offset {offset}" in sink.feed(events, status=1)
    assert sink.offsets()[partition] == offset
    sink.configure(errors={"tolerance": "all"})
    sink.feed()
    assert sink.rows() == rows
    assert len(sink.arrow(DEAD_LETTERS)) == 1
    sink.frazil.call("verify", ITEMS)
