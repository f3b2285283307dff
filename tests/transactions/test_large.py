"""A transaction, and a backlog of them, that are far larger than `memory.limit`."""

import pytest

from bed.stream.dump import Record, line
from bed.stream.transactions import TOPIC, boundary
from bed.tables.stored import Stored
from bed.usage import MIB, peak_bytes_at_exit
from transactions.shop import LINES, ORDERS, Shop, whole

PARTITIONS, LIMIT_MIB = 4, 128
SOURCE = {"connector": "postgresql", "name": "shop", "schema": "public", "table": "lines", "ts_ms": 1, "lsn": "%d"}
BLOCK = {"id": "900:1", "data_collection_order": "%d"}


@pytest.mark.parametrize("rows", [500_000, pytest.param(5_000_000, marks=pytest.mark.full)])
def test_it_appears_all_at_once_within_the_limit(sink, duckdb, rows):
    shop = Shop(sink, schemas=False)
    sink.configure(memory={"limit": f"{LIMIT_MIB}MiB"})
    sink.feed(shop.order(1))
    begin, order, _ = shop.commit(shop.table(shop.orders).insert(id=2, v="large"))
    order.value["transaction"]["id"] = begin.value["id"] = "900:0"
    ends = [sink.log.ends[shop.lines.topic, partition] for partition in range(PARTITIONS)]
    sink.write(begin, order, Record(TOPIC, None, boundary("900:2", 1, {"public.orders": 1, "public.lines": rows})))
    source = SOURCE | {"ts_ms": shop.orders.position.ts_ms}
    change = {"op": "c", "after": {"id": "%d", "v": "line %d"}, "source": source, "transaction": BLOCK}
    template = line(Record(shop.lines.topic, {"id": "%d"}, change, 77), 88).replace(b'\\"%d\\"', b"%d")
    template = template.replace(b": 77,", b": %d,").replace(b": 88,", b": %d,")
    with sink.dump.open("ab") as dump:
        for n in range(rows):
            offset, partition = divmod(n, PARTITIONS)
            dump.write(template % (partition, ends[partition] + offset, 100 + n, 100 + n, n, 10_000 + n, n + 1))

    peak = peak_bytes_at_exit(sink.frazil.start("--from-file", sink.dump))
    print(f"peak: {peak // MIB} MiB")
    assert peak <= 1.25 * LIMIT_MIB * MIB
    assert {int(own["summary"]["total-records"]) for own in Stored(sink.frazil, LINES).snapshots()} == {2, rows + 2}
    assert duckdb.execute("SELECT count(DISTINCT id) FROM iceberg_scan(?)", [sink.locations()[LINES]]).fetchone() == (
        rows + 2,
    )
    assert (list(sink.column("v", ORDERS)), shop.status()["point"]) == ([1, 2], 2)


@pytest.mark.full
def test_more_transactions_than_a_group_has_room_for(sink):
    shop = Shop(sink, schemas=False)
    sink.configure(memory={"limit": "16MiB"})
    sink.feed([shop.order(id) for id in range(1, 6000)], shop.order(6000)[:-1])
    assert shop.ids() == whole(*range(1, 6000))
