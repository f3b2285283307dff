"""How `frazil sql` takes statements and prints their rows, and its limits."""

import os
import pty
import select
import signal
import subprocess
from collections import Counter

import pyarrow as pa
import pytest

from bed import readers
from bed.jobs.sink import ITEMS, assert_mentions
from bed.process import Process, wait_until
from bed.usage import MIB, cpu_seconds, peak_bytes_at_exit

ENDLESS = "SELECT sum(value % 7) FROM generate_series(1, 1000000000000)"


@pytest.fixture
def filled(sink, source):
    sink.feed(source.insert(id=1, v='a "quoted", word'), source.insert(id=2, v=""), source.insert(id=3, v=None))


@pytest.mark.parametrize("format", ["table", "jsonl", "csv"])
def test_rows_are_printed_as_scan_prints_them(frazil, filled, format):
    printed = frazil.call("sql", f"SELECT * FROM {ITEMS} ORDER BY id", "--format", format).stdout
    assert printed == frazil.call("scan", ITEMS, "--format", format).stdout


def test_any_type_of_result_is_printed(sql):
    statement = """SELECT 1::tinyint AS small, row_number() OVER () AS rank, 0.1 + 0.2 AS exact, NULL AS nothing,
        interval '1 day' AS span, [1, 2] AS list, {'a': 'b'} AS struct, map(['k'], [1]) AS map,
        timestamp '2026-01-31 12:00:00' AS time, 'a' || 'b' AS text"""
    [row] = sql.json(statement)
    assert row.pop("time").startswith("2026-01-31T12:00:00")
    assert row == {
        **{"small": 1, "rank": 1, "exact": "0.3", "nothing": None, "span": "1 days", "list": [1, 2]},
        **{"struct": {"a": "b"}, "map": {"k": 1}, "text": "ab"},
    }
    assert sql.arrow(statement).num_rows == 1


def test_a_number_is_exact_beside_a_decimal_and_a_float_beside_a_float(sql):
    values = "SELECT 8.7::decimal(9, 2) AS d, 0.1::real AS f, pow(10::double, -20) AS tiny, 'NaN'::double AS nan"
    assert sql.rows(f"SELECT d IN (8.7, 1.5), f = 0.1, tiny > 0.0, nan < 0.5 FROM ({values})") == [
        (True, True, True, False)
    ]


@pytest.mark.parametrize("large", ["7.25", "9" * 20 + ".25"])
def test_decimal_arithmetic_is_exact(sql, duckdb, large):
    statement = f"""SELECT a * b AS product, 1 - a AS rest, a + a AS twice, a + b AS total, a * 3 AS triple,
        (CASE WHEN a < 0 THEN a ELSE b END) * a AS mixed
        FROM (SELECT a::decimal(22, 2) AS a, b::decimal(5, 3) AS b
            FROM (VALUES ('{large}', '1.005'), ('-0.01', '-2'), (NULL, '3')) t(a, b))"""
    assert sql.rows(statement) == duckdb.execute(statement).fetchall()
    assert_mentions(sql.refusal(f"SELECT a * a FROM (VALUES ({'9' * 25}.0)) t(a)", 1), "overflow")


NUMBERS = """CREATE TABLE t AS SELECT id, i::int AS i, d::decimal(9, 2) AS d, f::double AS f, r::real AS r, p,
    until::timestamptz AS until FROM (VALUES (1, 1, '0.50', '-0.0', '0.1', 'a', '9999-12-31'),
    (2, 2, '9.50', '1e-20', '0.5', 'a', '2026-01-31'), (3, NULL, '0', '-1', NULL, 'b', NULL))
    own(id, i, d, f, r, p, until)"""


@pytest.fixture
def numbers(catalog):
    with readers.connect_duckdb() as engine:
        rows = engine.execute(f"{NUMBERS}; FROM t").to_arrow_table()
        catalog.create_table("lake.t", rows.schema).append(rows)
        yield engine


def test_numbers_and_subqueries_mean_what_they_do_in_duckdb(sql, numbers):
    for statement in [
        "SELECT power(1.5, 2) AS a, power(d, 2) AS b, ceil(d) AS c, floor(-9.5) AS e, round(9.5) AS g FROM t",
        "SELECT CASE r WHEN 0.1 THEN 1234567.89 END AS a, CASE WHEN id = 2 THEN f ELSE 0.5 END AS b FROM t",
        "SELECT f = 0 AS a, f < 0.0 AS b, 0 <= f AS c, f <> 0 AS e FROM t",
        "SELECT id FROM t WHERE f = 0",
        "SELECT id FROM t a WHERE d > (SELECT 0.2 * max(d) + 1 FROM t b WHERE b.p = a.p)",
        "SELECT d * 2 AS a, d + d AS b, count(*) AS n FROM t GROUP BY ROLLUP (d * 2, d + d)",
        "SELECT id FROM t WHERE id NOT IN (SELECT i FROM t)",
        "SELECT id FROM t WHERE id IN (SELECT i FROM t WHERE id > 1) OR id = 3",
        "SELECT id FROM t WHERE until = '9999-12-31' AND until BETWEEN timestamp '2026-01-01' AND '9999-12-31'",
        "SELECT f::decimal(9, 2) AS a FROM t WHERE id = 3",
    ]:
        assert Counter(sql.rows(statement)) == Counter(numbers.execute(statement).fetchall()), statement


def test_what_would_give_wrong_rows_is_refused(sql, numbers):
    for statement, advice in {
        "SELECT id FROM t WHERE i > ALL (SELECT i FROM t)": "EXISTS",
        "SELECT id FROM t WHERE id NOT IN (SELECT i FROM t) OR id = 1": "EXISTS",
        "SELECT id FROM t WHERE NOT (id IN (SELECT i FROM t) OR id = 1)": "EXISTS",
        "SELECT i FROM t EXCEPT ALL SELECT 1": "leave ALL out",
        "SELECT f FROM t UNION ALL SELECT 0.5": "DOUBLE",
        "SELECT id FROM t WHERE d IN (SELECT f FROM t)": "DOUBLE",
    }.items():
        assert_mentions(sql.refusal(statement), advice)


def test_not_in_fails_rather_than_forget_a_null_in_a_merge_join(frazil):
    many = "SELECT nullif(value, 7) AS k FROM generate_series(1, 3000000)"
    statement = f"SELECT count(*) AS n FROM ({many}) a WHERE k + 9 NOT IN ({many})"
    assert_mentions(frazil.call("sql", statement, "--set", "memory.limit=64MiB", status=1).stderr, "memory.limit")


def test_columns_of_one_name_are_both_kept(sql, filled):
    statement = f"SELECT a.id, b.id FROM {ITEMS} a JOIN {ITEMS} b ON a.id = b.id + 2"
    assert sql.json(statement) == [{"id": 3, "id:1": 1}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_statements_come_from_a_file_or_standard_input(frazil, tmp_path, encoding):
    text = "-- two; of them\r\nSELECT 'é;' AS a;\r\nSELECT 2 AS a;\r\n".encode(encoding)
    (tmp_path / "report.sql").write_bytes(text)
    expected = '{"a":"é;"}\n{"a":2}\n'
    assert frazil.call("sql", "--file", "report.sql", "--format", "jsonl").stdout == expected
    piped = subprocess.run(frazil.command("sql", "--format", "jsonl"), input=text, capture_output=True, check=True)
    assert piped.stdout.decode() == expected
    assert not frazil.warehouse.exists()


def test_show_tables_describe_and_explain(sql, filled):
    assert ("shop_public", "items") in sql.rows("SHOW TABLES")
    assert sql.rows(f"DESCRIBE {ITEMS}") == [("id", "int"), ("v", "string")]
    assert sql.rows(f"DESCRIBE SELECT count(*) AS n FROM {ITEMS}") == [("n", "long")]
    assert sql.planned(f"SELECT v FROM {ITEMS}", "files") == 1


def test_a_name_may_leave_open_what_is_not_needed(sql, catalog):
    for name, id in [("lake.Orders", 1), ("lake.files", 2), ("a.b.lines", 3), ("lake.lines", 4)]:
        catalog.create_namespace_if_not_exists(name.rpartition(".")[0])
        catalog.create_table(name, pa.schema({"id": pa.int64()})).append(pa.table({"id": [id]}))
    names = {"lake.Orders": 1, 'lake."Orders"': 1, "orders": 1, "lake.files": 2, "a.b.lines": 3, '"a.b".lines': 3}
    assert {name: sql.value(f"SELECT id FROM {name}") for name in names} == names
    assert sql.value("WITH orders AS (SELECT 9 AS id) SELECT id FROM orders") == 9
    assert_mentions(sql.refusal("SELECT id FROM lines"), "a.b.lines", "lake.lines")
    assert_mentions(sql.refusal("SELECT id FROM lake.linse"), "did you mean lake.lines")


@pytest.mark.parametrize(
    "statement",
    [
        f"DELETE FROM {ITEMS}",
        f"INSERT INTO {ITEMS} VALUES (9, 'x')",
        f"DROP TABLE {ITEMS}",
        f"COPY {ITEMS} TO 'copy.csv'",
        f"EXPLAIN ANALYZE DELETE FROM {ITEMS}",
        f"SELECT * INTO copied FROM {ITEMS}",
        "SET datafusion.execution.batch_size = 1",
    ],
)
def test_it_is_read_only(sql, filled, statement, tmp_path):
    before = set(tmp_path.rglob("*.*"))
    assert_mentions(sql.refusal(statement), "read-only")
    assert set(tmp_path.rglob("*.*")) == before


@pytest.mark.parametrize(
    ("statement", "status", "cause"),
    [
        ("SELEC 1", 2, "SELEC"),
        ("SELECT 'open", 2, "unterminated"),
        (f"SELECT missing FROM {ITEMS}", 2, "missing"),
        (f"SELECT * FROM {ITEMS} FOR VERSION AS OF", 2, "expression"),
        (f"SELECT * FROM {ITEMS} FOR VERSION AS OF 5", 1, "no snapshot"),
        (f"SELECT * FROM {ITEMS} FOR TIMESTAMP AS OF 'teatime'", 2, "not a time"),
        (f"SELECT * FROM {ITEMS} FOR TIMESTAMP AS OF '2001-01-01'", 1, "retains no snapshot"),
        (f"SELECT 1 / (id - 2) FROM {ITEMS}", 1, "zero"),
        ("SELECT * FROM delta_scan()", 2, "needs a table"),
        ("SELECT * FROM delta_scan('a', colour => 1)", 2, "version, time"),
        ("SELECT * FROM lake_scan('./nowhere')", 2, "no Iceberg, Delta or Hudi table"),
        ("SELECT * FROM read_csv('a')", 2, "no table function"),
    ],
)
def test_a_mistake_is_named(sql, filled, statement, status, cause):
    assert_mentions(sql.refusal(statement, status), cause)


def test_a_statement_may_be_long_up_to_its_limits(sql, frazil, filled, tmp_path):
    assert sql.value("SELECT " + "+".join(["id"] * 900) + f" AS n FROM {ITEMS} WHERE id = 1") == 900
    assert sql.value(f"SELECT count(*) FROM {ITEMS} WHERE id IN ({','.join(map(str, range(2, 5000)))})") == 2
    assert_mentions(sql.refusal("SELECT " + "+".join(["1"] * 3000)), "more than 2000")
    assert_mentions(sql.refusal("SELECT " + "(" * 5000 + "1" + ")" * 5000), "recursion")
    (tmp_path / "long.sql").write_text("SELECT 1" + " " * MIB)
    assert_mentions(frazil.call("sql", "--file", "long.sql", status=2).stderr, "1 MiB")


def test_ctrl_c_ends_a_query(frazil, tmp_path):
    with Process(frazil.command("sql", ENDLESS), tmp_path / "sql.log") as process:
        wait_until(lambda: cpu_seconds(process) > 1, "the query to run")
        process.popen.send_signal(signal.SIGINT)
        assert process.wait() == 1
        assert_mentions(process.output(), "interrupted")


def test_the_prompt_outlasts_errors_and_ctrl_c_and_keeps_a_history(frazil, filled, tmp_path):
    def converse(*steps):
        ours, theirs = pty.openpty()
        environment = os.environ | {"HOME": str(tmp_path), "TERM": "xterm"}
        with subprocess.Popen(
            frazil.command("sql"), stdin=theirs, stdout=theirs, stderr=theirs, env=environment
        ) as own:
            try:
                for keys, awaited in [("", "frazil> "), *steps]:
                    if keys is signal.SIGINT:
                        started = cpu_seconds(Running(own))
                        wait_until(lambda started=started: cpu_seconds(Running(own)) > started + 0.5, "the query")
                        own.send_signal(keys)
                    else:
                        os.write(ours, keys.encode())
                    read_until(ours, *filter(None, awaited.split("…")))
                os.write(ours, b"\x04")
                assert own.wait(60) == 0
            finally:
                own.kill()
                os.close(ours)
                os.close(theirs)

    converse(
        ("SELECT nothing;\r", "error…frazil> "),
        (f"{ENDLESS};\r", ""),
        (signal.SIGINT, "interrupted…frazil> "),
        ("SELECT 1111 * count(*)\r", "...> "),
        (f"FROM {ITEMS};\r", "3333…frazil> "),
    )
    converse(("\x1b[A\r", "3333…frazil> "))
    assert (tmp_path / ".frazil_history").stat().st_mode & 0o077 == 0


class Running:
    def __init__(self, popen):
        self.popen = popen


def read_until(terminal, *words):
    """The words must come in this order."""
    text = b""
    for word in map(str.encode, words):
        while word not in text:
            assert select.select([terminal], [], [], 60)[0], f"waited for {word} after {text}"
            text += os.read(terminal, 4096)
        text = text.partition(word)[2]


@pytest.mark.full
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (
            "SELECT count(*), sum(rank * (id % 2)) > 0 FROM (SELECT id, rank() OVER (ORDER BY v) AS rank FROM big)",
            "true",
        ),
        ("SELECT count(*), min(a.v = b.v) FROM big a JOIN big b ON a.id = b.id", "true"),
        ("SELECT count(*), max(n) FROM (SELECT v, count(*) AS n FROM big GROUP BY v)", "1"),
    ],
    ids=["sort", "join", "groups"],
)
def test_large_queries_spill_within_the_memory_limit(frazil, catalog, duckdb, tmp_path, statement, expected):
    rows, limit = 4_000_000, 256 * MIB
    big = duckdb.execute(
        f"SELECT i AS id, sha256(i::text) || md5(i::text) AS v FROM range({rows}) t(i)"
    ).to_arrow_table()
    assert big.nbytes > 1.5 * limit
    properties = {"write.parquet.row-group-limit": "100000"}
    catalog.create_table("lake.big", big.schema, properties=properties).append(big)
    (spills := tmp_path / "spills").mkdir()
    command = frazil.command("sql", statement, "--format", "csv", "--set", f"memory.limit={limit // MIB}MiB")
    with Process(command, tmp_path / "sql.log", {"TMPDIR": str(spills)}) as process:
        assert peak_bytes_at_exit(process) < limit
        assert process.output().splitlines()[-1] == f"{rows},{expected}"
    assert not list(spills.iterdir())
