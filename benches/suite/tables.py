"""A report as Markdown."""

from collections.abc import Sequence

from output import print_row
from suite.plan import Case
from suite.report import ENCODING_TITLES, Report, Result
from suite.targets import Outcome, outcomes

CASE = ["Workload", "Encoding", "Contender"]


def print_report(report: Report) -> None:
    print("{version}; {hardware}; `{command}`".format(**report.about))
    results = report.measured().values()
    headings = ["Events a CPU-second", "CPU s", "Spread", "CPU s to exit", "Wall s", "Peak MiB", "Commits", "Runs"]
    _print_table(CASE, headings, [_backlog(result) for result in results if result.case.workload != "trickle"])
    headings = ["Events a second", "Sent a second", "p50 s", "p99 s", "Slowest s", "Commits", "Runs"]
    _print_table(CASE, headings, [_trickle(result) for result in results if result.case.workload == "trickle"])
    _print_table(["Target", "Bound", "Verdict", "Worst case"], ["Worst", "Best"], list(map(_target, outcomes(report))))
    for result in report.results:
        if result.error:
            print(f"\nFailed: {', '.join(_names(result.case))}: {result.error.splitlines()[0]}")


def _print_table(texts: Sequence[str], numbers: Sequence[str], rows: Sequence[list[str]]) -> None:
    if rows:
        print()
        for row in [[*texts, *numbers], ["---"] * len(texts) + ["---:"] * len(numbers), *rows]:
            print_row(row)


def _names(case: Case) -> list[str]:
    return [case.workload, ENCODING_TITLES[case.encoding], f"`{case.contender}`"]


def _backlog(result: Result) -> list[str]:
    cpu, each = result.median("cpu_seconds"), [run["cpu_seconds"] for run in result.runs]
    return [
        *_names(result.case),
        "" if result.case.workload.endswith("start") else f"{result.per_cpu_second():,.0f}",
        f"{cpu:.2f}",
        f"{(max(each) - min(each)) / cpu:.0%}" if len(each) > 1 else "",
        f"{result.median('cpu_seconds_to_exit'):.2f}" if "cpu_seconds_to_exit" in result.runs[0] else "",
        f"{result.median('wall_seconds'):.1f}",
        f"{result.median('peak_bytes') / 2**20:,.0f}",
        f"{result.median('commits'):.0f}" if "commits" in result.runs[0] else "",
        str(len(each)),
    ]


def _trickle(result: Result) -> list[str]:
    rates = [f"{result.median(name):,.0f}" for name in ("rate", "sent_rate")]
    delays = [f"{result.median(f'{name}_seconds'):.2f}" for name in ("p50", "p99", "max")]
    return [*_names(result.case), *rates, *delays, f"{result.median('commits'):.0f}", str(len(result.runs))]


def _target(outcome: Outcome) -> list[str]:
    bound = f"{'≥' if outcome.at_least else '≤'} {outcome.bound:g}x"
    if not outcome.values:
        return [outcome.target, bound, "not measured", "", "", ""]
    verdict = f"**missed** in {outcome.misses()} of {len(outcome.values)}" if outcome.misses() else "met"
    (case, worst), (_, best) = outcome.values[0], outcome.values[-1]
    return [outcome.target, bound, verdict, ", ".join(_names(case)), *(f"{v:.2f}x" for v in (worst, best))]
