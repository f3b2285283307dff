"""`frazil sql`, with its rows read back from Parquet so that their types survive."""

import json
import os
import re
import subprocess
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq


class Shell:
    def __init__(self, frazil):
        self.frazil = frazil

    def arrow(self, statement):
        command = self.frazil.command("sql", statement, "--format", "parquet")
        done = subprocess.run(command, capture_output=True, env=os.environ | self.frazil.env, timeout=300)
        assert done.returncode == 0, f"{statement}\n{done.stderr.decode()}"
        return pq.read_table(pa.BufferReader(done.stdout))

    def rows(self, statement):
        return [tuple(row.values()) for row in self.arrow(statement).to_pylist()]

    def value(self, statement):
        [(value,)] = self.rows(statement)
        return value

    def json(self, statement):
        printed = self.frazil.call("sql", statement, "--format", "jsonl").stdout
        return [json.loads(line) for line in printed.split("\n") if line]

    def refusal(self, statement, status=2):
        return self.frazil.call("sql", statement, status=status).stderr

    def planned(self, statement, what):
        """A figure of the one scan in the statement's plan, such as `files`."""
        [figure] = re.findall(rf"\b{what}=(\d+)", self.frazil.call("sql", f"EXPLAIN {statement}").stdout)
        return int(figure)


def bag(table):
    """The rows, whatever their order and that of their columns."""
    names = sorted(table.column_names)
    return Counter(json.dumps(row, default=_text) for row in table.select(names).to_pylist())


def _text(value):
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def assert_same(got, expected, about=""):
    assert sorted(got.column_names) == sorted(expected.column_names), about
    got, expected = bag(got), bag(expected)
    assert got == expected, f"{about}\nonly got: {list(got - expected)[:2]}\nonly expected: {list(expected - got)[:2]}"
