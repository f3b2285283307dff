"""Reads Delta's acceptance tables (github.com/delta-incubator/dat) at each version, and translates them.

    FRAZIL_BIN=… python -m sql.acceptance DIRECTORY

The directory is `reader_tests/generated` of an unpacked release. Run it from tests/.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bed.frazil import Frazil
from sql.shell import Shell, assert_same
from sql.translation import Translation


def outcome(read):
    try:
        read()
    except AssertionError as error:
        message = str(error)
        is_refusal = any(own in message for own in ("cannot carry", "Frazil cannot read", "Unsupported"))
        print(f"    {message.strip().splitlines()[-1] if message else 'other rows'}")
        return "refused" if is_refusal else "WRONG"
    return "right"


def read_expected(directory):
    """Early releases have their timestamps as INT96, which Arrow reads as nanoseconds without a zone."""
    rows = pq.read_table(directory / "table_content")
    zoned = [own.with_type(pa.timestamp("us", "UTC")) if own.type == pa.timestamp("ns") else own for own in rows.schema]
    return rows.cast(pa.schema(zoned))


def check(case, frazil):
    """Yields what became of each version in SQL, and of the translation."""
    for expected in sorted(case.glob("expected/*")):
        version = json.loads((expected / "table_version_metadata.json").read_text())["version"]
        rows = read_expected(expected)
        query = f"SELECT * FROM delta_scan('{case}/delta') FOR VERSION AS OF {version}"
        yield "versions", outcome(lambda query=query, rows=rows: assert_same(Shell(frazil).arrow(query), rows))
    translation, rows = Translation(frazil, case / "delta"), read_expected(case / "expected/latest")
    yield "translations", outcome(lambda: (translation.run(), translation.assert_rows(rows)))


if __name__ == "__main__":
    counts = Counter()
    for info in sorted(Path(sys.argv[1]).resolve().glob("*/test_case_info.json")):
        print(info.parent.name)
        with tempfile.TemporaryDirectory() as directory, Frazil(Path(directory)) as installation:
            counts.update(check(info.parent, installation))
    print(*(f"{count} {what} {result}" for (what, result), count in sorted(counts.items())), sep="\n")
    sys.exit(not counts or any(result == "WRONG" for _, result in counts))
