"""Rows and filters with which pruning is tried on each format."""

import datetime
import decimal
import random

import duckdb
import pyarrow as pa

START = datetime.datetime(1969, 11, 20, tzinfo=datetime.UTC)
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "n": pa.int32(),
        "name": pa.string(),
        "price": pa.decimal128(9, 2),
        "ratio": pa.float64(),
        "day": pa.date32(),
        "seen": pa.timestamp("us", "UTC"),
    }
)


def batch(number, size=40):
    """Most columns rise with the id, so that files and row groups have narrow bounds."""

    def row(id):
        moment = START + datetime.timedelta(hours=11 * id, microseconds=id)
        return {
            "id": id,
            "n": None if id % 7 == 0 else id // 50 - 2,
            "name": None if number == 2 else f"a long name that is cut short {id:04}",
            "price": decimal.Decimal(id - 100) / 10,
            "ratio": float("nan") if id % 31 == 0 else id / 8,
            "day": moment.date(),
            "seen": moment,
        }

    return pa.Table.from_pylist([row(id) for id in range(number * size, (number + 1) * size)], SCHEMA)


def filters(rows, count):
    rng, values = random.Random(1), rows.to_pylist()

    def literal(column):
        value = rng.choice([row[column] for row in values if row[column] is not None and row[column] == row[column]])
        return f"'{value.isoformat()}'" if column in ("day", "seen") else repr(value) if column == "name" else value

    def comparison():
        column = rng.choice(rows.column_names)
        return rng.choice(
            [
                *(f"{column} {sign} {literal(column)}" for sign in ("=", "<", "<=", ">", ">=", "<>")),
                f"{column} {rng.choice(['IN', 'NOT IN'])} ({', '.join(str(literal(column)) for _ in range(5))})",
                f"{column} IS {rng.choice(['', 'NOT '])}NULL",
            ]
        )

    casts = ["seen::timestamp::time > time '12:00:00'", "n::boolean = false", "seen::date = '1970-01-05'"]
    shapes = ["{}", "{}", "{} AND {}", "{} OR {}", "NOT ({} OR {})"]
    return casts + [rng.choice(shapes).format(comparison(), comparison()) for _ in range(count)]


def assert_filters_agree(sql, table, rows, count=80):
    """DuckDB evaluates the same filters on the rows in memory."""
    engine, chosen = duckdb.connect(), filters(rows, count)
    engine.register("given", rows)
    engine.execute("SET TimeZone = 'UTC'; CREATE TABLE t AS FROM given")
    query = "SELECT count(*) AS n, coalesce(sum(id), 0) AS total FROM {} WHERE {}"
    answers = sql.json(";".join(query.format(table, own) for own in chosen))
    for own, answer in zip(chosen, answers, strict=True):
        assert tuple(answer.values()) == engine.execute(query.format("t", own)).fetchone(), own
