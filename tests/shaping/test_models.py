"""Filters, routes and history tables equal a plain model, through replays, kills and any commit boundaries.

STREAM_SEEDS=17 replays one seed, but not the timing of its kills, and STREAM_SEEDS=100-499 tries a range.
"""

import functools
import glob
import os
import random
from collections import Counter

import pytest

from bed.frazil import FORMATS
from bed.jobs.feed import kill_after_progress
from bed.process import wait_until
from bed.sources.model import Topic, canonical, seeds
from shaping.checks import MASKING_SECRET, TOPIC, hashed, stored_rows
from shaping.live import Live
from shaping.model import (
    REGIONS,
    RegionalDatabase,
    appended_rows,
    current_rows,
    history_rows,
    softly_deleted_rows,
    work,
)

RUNS = 6
KINDS = {"keyed": current_rows, "keyless": current_rows, "soft deletes": softly_deleted_rows, "append": appended_rows}
EUROPE = "region IN ('EU', 'UK')"
# Each table has only some of these. The others compare as null.
ADDED_COLUMNS = ("twice", "loud", "_deleted", "_op", "_source_ts", "_valid_from", "_valid_to", "_is_current")


def tiers(default, full):
    if "STREAM_SEEDS" in os.environ:
        return seeds()
    return [*range(default), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(default, full))]


def everywhere(row):
    return True


def within(*regions):
    return lambda row: row["region"] in regions


in_europe = within("EU", "UK")


class Trial:
    """A random source and its topic. `tables` has, by table name, a function that gives the model's rows."""

    def __init__(self, sink, request, seed, kind, regions=(*REGIONS, None), drops_columns=True, first_format=0):
        self.sink, self.tables = sink, {}
        self.rng = rng = random.Random(f"{request.function.__name__} {request.node.callspec.id}")
        encoding = rng.choice(["json", "json", "schemaless", "schemaless", "avro"])
        if encoding == "avro":
            request.getfixturevalue("avro")
        connector = rng.choice(["postgresql", "postgresql", "mysql"])
        # An append table needs whole old rows and no placeholders, which is what the source without a key sends.
        keyed = kind in ("keyed", "soft deletes")
        # A late update loses to a soft delete, so the deleted row's values would depend on the order of arrival.
        keys_move = kind != "soft deletes"
        # Without a key, a delete that waits for its row cannot find it once a column is dropped, and the table waits.
        drops_columns &= kind != "keyless"
        database = RegionalDatabase(rng, keyed, connector, encoding != "schemaless", regions, drops_columns, keys_move)
        self.topic = Topic(rng, database, partitions=rng.choice([1, 2, 3]))
        self.most_partitions = 5 if keys_move else self.topic.partitions
        self.model = functools.partial(KINDS[kind], self.topic)
        self.about = f"{connector} as {encoding}"

        defaults = {"partition_by": rng.choice([[], [], ["bucket(3, n)"]])}
        if kind == "append":
            defaults["mode"] = "append"
        else:
            deletes = FORMATS[(first_format + seed + list(KINDS).index(kind)) % len(FORMATS)]
            defaults |= {"deletes": deletes, "resnapshot": "replace"}
        if kind == "soft deletes":
            defaults["soft_deletes"] = True
        sink.configure(kafka={"topics": [TOPIC]}, defaults=defaults)
        if rng.random() < 0.4:
            sink.configure(commit={"size": "2KiB"})

    def add(self, name, rows, **settings):
        self.sink.set(name, topics=[TOPIC], **settings)
        self.tables[name] = rows

    def run(self, counts=everywhere):
        """Only rows for which `counts` holds are compared."""
        rng, sink, topic = self.rng, self.sink, self.topic
        lagging = rng.choice([None, 0])
        topic.database.snapshot()
        for run in range(RUNS):
            work(rng, topic.database, topic, self.most_partitions)
            caught_up = run == RUNS - 1 or rng.random() < 0.25
            sink.partition_order = rng.choice([None, lambda partition: partition, lambda partition: -partition])
            sink.write(topic.deliver(run, caught_up, lagging))
            if not sink.log.lines:
                continue
            killed = rng.random() < 0.5
            if killed:
                run_and_kill(sink, commits=rng.randint(1, 2 * len(self.tables)))
            if caught_up or not killed:
                # A partition that the dump does not show yet may hold what decides a row.
                sink.feed(status=0 if caught_up else None)
            if rng.random() < 0.4:
                sink.drop_caches()
            if caught_up:
                when = f"after run {run} of {self.about} with {sink.frazil.settings}"
                for name, rows in self.tables.items():
                    compare(topic, filter(counts, stored_rows(sink, name)), filter(counts, rows()), f"{name} {when}")
        assert sink.names() <= self.tables.keys()
        for name in sink.names():
            sink.frazil.call("verify", name)


def run_and_kill(sink, commits):
    """Sends SIGKILL once a run has written so many metadata files, each of which it is about to commit."""

    def metadata_files():
        return set(glob.glob("*/*/metadata/*.metadata.json", root_dir=sink.frazil.warehouse))

    before = metadata_files()
    with sink.frazil.start("--from-file", sink.dump) as process:
        wait_until(lambda: not process.running() or len(metadata_files() - before) >= commits, "commits", pause=0.002)


def compare(topic, got, want, when):
    columns = [*topic.database.table.columns, *ADDED_COLUMNS]
    got, want = (Counter(canonical(row, columns) for row in rows) for rows in (got, want))
    extra, missing = list((got - want).elements()), list((want - got).elements())
    if extra or missing:
        history = topic.history({row[0] for row in extra + missing})
        pytest.fail(f"{when}\ncolumns {columns}\nextra {extra}\nmissing {missing}\n{history}", pytrace=False)


@pytest.mark.parametrize("seed", tiers(2, 24))
@pytest.mark.parametrize("kind", KINDS)
def test_filtered_tables_equal_the_model(sink, request, kind, seed):
    trial = Trial(sink, request, seed, kind)
    sink.configure(masking={"secret": MASKING_SECRET})

    def computed():
        rows = trial.model(lambda row: row["region"] not in ("US", None) and row["tier"] > 0)
        return [row | {"twice": row.get("n") and row["n"] * 2, "loud": upper(row.get("body"))} for row in rows]

    def upper(text):
        return text and text.upper()

    def masked():
        return [row | {name: hashed(row.get(name)) for name in ("id", "body")} for row in trial.model(in_europe)]

    trial.add("shop.whole", lambda: trial.model(everywhere))
    compute = {"twice": "n * 2", "loud": "upper(body)"}
    trial.add("shop.computed", computed, where="region <> 'US' AND tier > 0", compute=compute)
    trial.add("shop.masked", masked, where=EUROPE, mask={"id": "hash", "body": "hash"})
    trial.run()


@pytest.mark.parametrize("seed", tiers(1, 24))
@pytest.mark.parametrize("kind", KINDS)
def test_listed_tables_equal_the_model(sink, request, kind, seed):
    trial = Trial(sink, request, seed, kind, first_format=2)
    routes = {"shop.europe": ("EU", "UK"), "shop.english": ("UK", "US")}
    sink.configure(routing={"field": "region", "tables": {name: "|".join(own) for name, own in routes.items()}})
    trial.tables = {name: functools.partial(trial.model, within(*own)) for name, own in routes.items()}
    trial.run()


@pytest.mark.parametrize("seed", tiers(1, 24))
@pytest.mark.parametrize("kind", KINDS)
def test_tables_made_on_demand_equal_the_model(sink, request, kind, seed):
    regions = REGIONS[:3]
    trial = Trial(sink, request, seed, kind, regions, first_format=3)
    sink.configure(routing={"field": "region", "table": "shop.in_{value}"})
    trial.tables = {f"shop.in_{region.lower()}": functools.partial(trial.model, within(region)) for region in regions}
    # Which of the truncates before its first row an append table has read is left open.
    trial.run(counts=lambda row: row.get("_op") != "t")


@pytest.mark.parametrize("seed", tiers(4, 48))
@pytest.mark.parametrize("track", [None, ["region", "body"]], ids=["every column", "track"])
def test_history_tables_equal_the_model(sink, request, track, seed):
    trial = Trial(sink, request, seed, "keyed", drops_columns=False)
    history = {"mode": "scd2"} | ({"track": track} if track else {})
    trial.add("shop.current", lambda: trial.model(everywhere))
    trial.add("shop.history", lambda: history_rows(trial.topic, everywhere, track), **history)
    trial.add("shop.in_europe", lambda: history_rows(trial.topic, in_europe, track), where=EUROPE, **history)
    trial.run()


@pytest.mark.full
@pytest.mark.parametrize("seed", range(4))
def test_tables_on_a_broker_equal_the_model_after_kills(sink, kafka, seed):
    rng = random.Random(f"broker {seed}")
    database = RegionalDatabase(rng, True, "postgresql", True, (*REGIONS, None), drops_columns=False)
    topic, live = Topic(rng, database, partitions=3), Live(sink.frazil, kafka, partitions=3)
    sink.configure(defaults={"deletes": FORMATS[seed], "resnapshot": "replace"})
    tables = {
        "shop.whole": ({}, current_rows, everywhere),
        "shop.europe": ({"where": EUROPE}, current_rows, in_europe),
        "shop.history": ({"mode": "scd2"}, history_rows, everywhere),
    }
    for name, (settings, _, _) in tables.items():
        sink.set(name, topics=[live.topic], **settings)

    def change():
        work(rng, database, topic, most_partitions=3)
        live.send(topic.deliver(0, everything=True, lagging=None))

    database.snapshot()
    for _ in range(3):
        change()
        kill_after_progress(sink.frazil)
    change()
    sink.frazil.run("--until-idle")
    for name, (_, model, passes) in tables.items():
        compare(topic, stored_rows(sink, name), model(topic, passes), name)
