"""What only a running sink can wait for."""

import time

from bed.jobs.feed import follow
from bed.stream.debezium import Table
from bed.stream.dump import wire


def test_a_pause_between_the_tables_of_a_snapshot_is_not_its_end(frazil, kafka):
    orders, lines = (Table(name=name, topic=kafka.create_topic(f"pause.public.{name}")) for name in ("orders", "lines"))
    follow(frazil, kafka, "pause", topics=[orders.topic, lines.topic])
    frazil.configure(transactions={"topics": [kafka.create_topic("pause.transaction")]}, commit={"interval": "100ms"})

    def send(*records):
        kafka.send(records[0].topic, [(wire(record.key), wire(record.value)) for record in records])

    def rows():
        return [table["rows"] for table in frazil.tables().values()]

    send(orders.read("first", id=1), orders.read("last_in_data_collection", id=2))
    with frazil.start() as worker:
        worker.wait_until(lambda: "may go on with another table" in frazil.call("status").stdout, "the first table")
        # Longer than the pause that shows the end after the last row of all.
        time.sleep(8)
        assert rows() == [0]
        send(lines.read("first_in_data_collection", id=10), lines.read("last", id=20))
        worker.wait_until(lambda: rows() == [2, 2], "both tables")
