"""Keeps the loaded broker up for a profiler, and prints the commands that the benchmark would measure."""

import argparse
import os
import shlex
import signal
from collections.abc import Sequence

from suite import native, plan
from suite.stage import Stage


def hold(stage: Stage, cases: Sequence[plan.Case], options: argparse.Namespace) -> None:
    warehouse = shlex.quote(str(stage.warehouse))
    for case in cases:
        if case.contender in plan.PEERS or case.workload == "trickle":
            continue
        workload = plan.workload(case.workload, options.events, options.rows)
        command = native.command(stage, case, workload, options.set)
        if case.contender == "duckdb":
            command = ["env", f"PYTHONPATH={os.environ['PYTHONPATH']}", *command]
        fill = f"mkdir {warehouse}"
        if workload.base and case.contender not in plan.FLOORS:
            fill = f"cp -a {shlex.quote(str(stage.template(workload.base)))} {warehouse}"
        print(f"# {case.workload} {case.encoding} {case.contender}: {len(workload.events):,} events")
        print(f"rm -rf {warehouse} && {fill}\n{shlex.join(command)}\n", flush=True)
    print(f"# Ready. To remove it all, press Ctrl-C or run: kill {os.getpid()}", flush=True)
    signal.pause()
