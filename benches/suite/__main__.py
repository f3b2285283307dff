"""Measures Frazil, its peers and the floor on the same topics, and checks every result."""

import argparse
import contextlib
import datetime
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bed.cache import CACHE
from bed.frazil import binary
from bed.servers.kafka import Kafka
from bed.servers.registry import Registry
from bed.stream.encoding import ENCODINGS
from output import hardware
from suite import chart, peers, plan
from suite.hold import hold
from suite.report import Report
from suite.runner import Runner
from suite.stage import Stage
from suite.tables import print_report

FULL = {"events": 1_000_000, "rows": 10_000_000, "repetitions": 3, "seconds": 20}
QUICK = {"events": 100_000, "rows": 1_000_000, "repetitions": 1, "seconds": 5}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    matrix = parser.add_argument_group(
        "matrix", "One or two of the lists narrow the default matrix. With all three, every combination runs."
    )
    matrix.add_argument("--workloads", nargs="+", choices=plan.WORKLOADS)
    matrix.add_argument("--encodings", nargs="+", choices=ENCODINGS)
    matrix.add_argument("--contenders", nargs="+", choices=plan.CONTENDERS)
    matrix.add_argument("--all", action="store_true", help="start from the whole matrix, which takes hours")
    sizes = parser.add_argument_group("sizes")
    sizes.add_argument("--quick", action="store_true", help="use the second of each pair of defaults")
    meanings = {
        "events": "in a topic",
        "rows": "in the large table",
        "repetitions": "of a case",
        "seconds": "of trickle",
    }
    for name, meaning in meanings.items():
        sizes.add_argument(f"--{name}", type=positive, help=f"{meaning} ({FULL[name]:,} or {QUICK[name]:,})")
    sizes.add_argument("--rate", type=positive, help="the trickle's events a second (half of what one core takes)")
    parser.add_argument("--compression", choices=("none", "lz4", "zstd"), default="lz4", help="of the topics (lz4)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for Frazil")
    parser.add_argument("--output", type=Path, metavar="JSON", help="the report (by default in the cache)")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="the chart (by default beside the report)")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--hold", action="store_true", help="load topics and dumps, print the commands, and wait")
    instead.add_argument("--show", type=Path, metavar="JSON", help="print a report's tables and draw its chart")
    options = parser.parse_args()
    for name, value in (QUICK if options.quick else FULL).items():
        setattr(options, name, getattr(options, name) or value)
    if min(options.events, options.rows) < 100:
        parser.error("--events and --rows must be at least 100")
    options.cases = plan.cases(options.workloads, options.encodings, options.contenders, options.all)
    if not options.cases:
        parser.error("no case fits these choices; --all starts from the whole matrix")
    options.output = options.output or CACHE / "benchmarks" / f"{datetime.datetime.now():%Y-%m-%dT%H%M%S}.json"
    return options


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def measure(options: argparse.Namespace) -> Report:
    about = {
        "version": subprocess.check_output([binary(), "--version"], text=True).strip(),
        "hardware": hardware(),
        "command": shlex.join(["benches/run", *sys.argv[1:]]),
        "peers": peers.VERSIONS,
    }
    report = Report(about)
    with staged(options) as stage:
        print(f"Writing {options.output}", file=sys.stderr)
        Runner(stage, report, options).run()
    return report


@contextlib.contextmanager
def staged(options: argparse.Namespace) -> Iterator[Stage]:
    # Not the system's temporary directory, which may live in memory.
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=CACHE) as name,
        Kafka(Path(name) / "kafka") as kafka,
        Registry() as registry,
    ):
        yield Stage(Path(name), kafka, registry, options.compression)


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.hold:
        with contextlib.suppress(KeyboardInterrupt), staged(options) as stage:
            hold(stage, options.cases, options)
        return 0
    try:
        report = Report.load(options.show) if options.show else measure(options)
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. To see what was measured: benches/run --show {options.output}")
    print_report(report)
    if svg := chart.draw(report):
        path = options.chart or (options.show or options.output).with_suffix(".svg")
        path.write_text(svg)
        print(f"\nDrew {path}", file=sys.stderr)
    return 1 if any(result.error for result in report.results) else 0


if __name__ == "__main__":
    sys.exit(main())
