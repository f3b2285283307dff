"""One process follows many topics: through a backlog on each, and then while all of them change at once."""

import time
from typing import Any

from bed.tables.watch import Watch
from bed.usage import MIB, peak_bytes
from scale_stage import PATIENCE_SECONDS, Result, Shops, Stage, stop


def measure(stage: Stage) -> Result:
    options = stage.options
    shops = Shops(stage, "many", options.topics)
    shops.send(lambda orders: orders.snapshot(options.events // 2))
    shops.send(lambda orders: orders.changes(options.events - options.events // 2))
    with stage.install("many") as frazil:
        worker, watch = stage.start(frazil), Watch(frazil)

        def catch_up(phase: str, records: int) -> dict[str, Any]:
            start = time.monotonic()
            worker.wait_until(lambda: watch.reached(shops.sent), "every table", PATIENCE_SECONDS)
            return {
                "Phase": phase,
                "Records": records,
                "Seconds until every table has them": time.monotonic() - start,
                "Peak RSS MiB": peak_bytes(worker) // MIB,
            }

        rows = [catch_up("Backlog, from the start", sum(shops.sent.values()))]
        for number in range(1, options.rounds + 1):
            before = sum(shops.sent.values())
            shops.send(lambda orders: orders.changes(max(options.events // 10, 1)))
            rows.append(catch_up(f"Round {number}", sum(shops.sent.values()) - before))
        stop(worker)
        shops.check(watch)
    return Result(f"{options.topics:,} topics in one process", rows)
