"""The contenders that start, do one job and exit: Frazil, the floor and DuckDB."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from bed.frazil import FORMATS, binary
from suite import shaping
from suite.events import appended, folded
from suite.plan import FLOORS, GROUPED, PINNED, SHAPED, TWO_TABLES, VARIANTS, Case, Workload
from suite.stage import NAMESPACE, Stage, snapshots, transaction_topic

Figures = dict[str, float]
MEASURE = Path(__file__).parents[1] / "measure.py"
# What JSON without schemas does not say.
COLUMN_TYPES = {"price": "decimal_base64(12,2)", "due": "date", "created_at": "timestamp", "updated_at": "timestamptz"}


def run(stage: Stage, case: Case, workload: Workload, settings: Sequence[str]) -> Figures:
    words = command(stage, case, workload, settings)
    stage.reset(None if case.contender in FLOORS else workload.base)
    done = subprocess.run([sys.executable, MEASURE, *words], capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr[-3000:]}")
    figures: Figures = json.loads(done.stdout)
    if case.contender == "floor":
        stage.check.file(stage.warehouse / "floor.parquet", appended(workload.events))
    elif case.contender == "parse":
        if (parsed := int((stage.warehouse / "parsed.txt").read_text())) != len(workload.events):
            raise RuntimeError(f"{parsed} of {len(workload.events)} values were parsed")
    elif case.contender == "duckdb":
        stage.check.file(stage.warehouse / "rows.parquet", folded(None, workload.events))
    else:
        rows = folded(workload.base, workload.events)
        stage.check.table(stage.location(), shaping.shaped(rows) if case.contender == SHAPED else rows)
        if case.contender == TWO_TABLES:
            stage.check.table(stage.location(shaping.SECOND_TABLE), rows)
        figures["commits"] = sum("frazil.state" in summary for summary in snapshots(stage.location()))
    return figures


def command(stage: Stage, case: Case, workload: Workload, settings: Sequence[str]) -> list[str]:
    """Loads the topic or the dump that the command reads."""
    if case.workload == "dump":
        dump = str(stage.dump(workload.events, case.encoding))
        if case.contender == "duckdb":
            return [sys.executable, "-m", "suite.dedupe", dump, case.encoding, str(stage.warehouse / "rows.parquet")]
        return [*frazil(stage, case, workload, settings), "--from-file", dump]
    topic = stage.topic(workload.events, case.encoding)
    source = kafka_flags(stage, topic)
    if case.contender == GROUPED:
        source += [f"--set=transactions.topics={transaction_topic(topic)}"]
    if case.contender == TWO_TABLES:
        source += [f"--set={setting}" for setting in shaping.two_tables(topic)]
    if case.contender in FLOORS:
        only = ["--parse-only"] if case.contender == "parse" else []
        return [os.environ["FRAZIL_FLOOR_BIN"], *only, *source, "--warehouse", str(stage.warehouse)]
    return [*frazil(stage, case, workload, settings), *source, "--until-idle"]


def kafka_flags(stage: Stage, topic: str) -> list[str]:
    return ["--brokers", stage.kafka.brokers, "--topics", topic, "--schema-registry", stage.registry.url]


def frazil(stage: Stage, case: Case, workload: Workload, settings: Sequence[str]) -> list[str]:
    """The command without its source."""
    own = [f"naming.table={NAMESPACE}.{{table}}"]
    if workload.base:
        # Another program wrote the table, so these are off unless asked for.
        own += ["defaults.adopt=true", "maintenance.expire=true", "maintenance.orphans=true"]
    if case.contender in VARIANTS:
        own += [VARIANTS[case.contender]]
    if case.contender == SHAPED:
        own += shaping.FILTER_AND_MASK
    if not workload.compact:
        own += ["maintenance.compact=false"]
    if case.encoding == "schemaless":
        own += [f"defaults.column_types.{name}={kind}" for name, kind in COLUMN_TYPES.items()]
    deletes = case.contender if case.contender in FORMATS else "position"
    program = os.environ["FRAZIL_BASELINE_BIN"] if case.contender == "baseline" else binary()
    flags = ["--warehouse", str(stage.warehouse), "--deletes", deletes, *(f"--set={s}" for s in [*own, *settings])]
    return [*_pinning(case.contender), program, "run", *flags]


def _pinning(contender: str) -> list[str]:
    if contender not in PINNED:
        return []
    cores = sorted(os.sched_getaffinity(0))[: PINNED[contender]]
    if len(cores) < PINNED[contender]:
        raise RuntimeError(f"this machine has too few cores for {contender}")
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]
