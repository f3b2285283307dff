"""Configuration files and dumps work as people write them, or the message says what is wrong."""

import base64
import json

import pytest

from bed.jobs.sink import ITEMS, assert_mentions
from bed.stream.debezium import Table
from bed.stream.dump import line
from bed.stream.schemas import STRING

CONFIG = """\
[commit]
interval = "10s"
[memory]
limit = "1GiB"
[errors]
tolerance = "none"
[tables."shop_public.items"]
deletes = "vector"
mode = "upsert"
exclude = ["a", "b"]
column_types = { id = "decimal(9,0)" }
"""


def run_with(sink, config, *flags, status=0):
    path = sink.frazil.directory / "written.toml"
    path.write_bytes(config.encode())
    dump = sink.write(Table(dict.fromkeys("abv", STRING)).insert(id=1, v="x"))
    return sink.frazil.run("--config", path, "--from-file", dump, *flags, status=status).stderr


@pytest.mark.parametrize(
    "changes",
    [
        {"[commit]": "\ufeff[commit]", "\n": "\r\n"},
        {"vector": "Vector", "none": "NONE", "upsert": "UPSERT", "decimal(9,0)": "DECIMAL(9, 0)"},
        {"10s": "10 seconds", "1GiB": "1GB", '["a", "b"]': '"a, b"'},
        {"10s": "1.5 min", "1GiB": "512 mib", '["a", "b"]': '"a,b,"'},
    ],
    ids=["windows", "letter case", "words", "fractions"],
)
def test_configuration_in_other_spellings(sink, changes):
    config = CONFIG
    for old, new in changes.items():
        config = config.replace(old, new)
    run_with(sink, config)
    assert sink.rows() == [{"id": 1, "v": "x"}]
    assert (sink.table().format_version, sink.types()["id"]) == (3, "decimal(9, 0)")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("interval", "intervall", ["intervall", "interval"]),
        ("[memory]", "[memroy]", ["memroy", "memory"]),
        ("exclude", "exlcude", ["exlcude", "exclude", "shop_public.items"]),
        ("vector", "vectors!", ["deletes", "position", "equality", "rewrite"]),
        ("10s", "soon", ["interval", "soon"]),
        ("1GiB", "-1GiB", ["limit"]),
        ("decimal(9,0)", "decimal(39,0)", ["column_types", "38"]),
        ('"none"', '"none', ["written.toml", "line 6"]),
        ('mode = "upsert"', 'partition_by = ["week(v)"]', ["partition_by", "week"]),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_written(sink, old, new, words):
    log = run_with(sink, CONFIG.replace(old, new), status=2)
    # The suggestion must be there apart from the mistake, which may contain it.
    assert_mentions(log, words[0])
    assert_mentions(log.replace(words[0], ""), *words[1:])
    assert not sink.frazil.warehouse.exists()


@pytest.mark.parametrize(
    ("flags", "want"),
    [([], "equality"), (["--deletes", "rewrite"], "rewrite"), (["--set", "defaults.deletes=position"], "position")],
)
def test_flags_override_the_environment_which_overrides_the_file(sink, flags, want):
    sink.frazil.env["FRAZIL_DELETES"] = "equality"
    run_with(sink, '[defaults]\ndeletes = "vector"\n', *flags)
    assert sink.frazil.tables()[ITEMS]["deletes"] == want


def test_set_reaches_one_tables_settings(sink):
    run_with(sink, "", "--set", 'tables."shop_public.items".exclude=a,b')
    assert sink.rows() == [{"id": 1, "v": "x"}]


def lines():
    table = Table()
    records = [table.insert(id=1, v="é"), table.insert(id=2, v="b"), *table.delete(id=2), table.insert(id=3, v="c")]
    return [line(record, offset) for offset, record in enumerate(records)]


def each_line(change):
    return lambda texts: b"".join(json.dumps(change(json.loads(text))).encode() + b"\n" for text in texts)


def as_objects(fields):
    return fields | {name: json.loads(fields[name] or "null") for name in ("key", "payload")}


def as_base64(fields):
    parts = {name: fields.pop(name) for name in ("key", "payload")}
    return fields | {
        f"{name}_base64": part and base64.b64encode(part.encode()).decode() for name, part in parts.items()
    }


def run_dump(sink, content, status=0):
    sink.dump.write_bytes(content)
    return sink.frazil.run("--from-file", sink.dump, status=status).stderr


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(lambda texts: b"\xef\xbb\xbf" + b"".join(texts).replace(b"\n", b"\r\n"), id="windows"),
        pytest.param(lambda texts: b"\n" + b" \t\n\n".join(texts) + b"\n", id="blank lines"),
        pytest.param(lambda texts: b"".join(texts).rstrip(), id="no last line break"),
        pytest.param(lambda texts: b"".join(texts[:3] + texts), id="overlapping dumps joined"),
        pytest.param(each_line(as_objects), id="payloads as objects"),
        pytest.param(each_line(as_base64), id="base64"),
        pytest.param(each_line(lambda fields: dict(reversed(fields.items()))), id="escapes and another order"),
    ],
)
def test_dumps_in_other_spellings(sink, write):
    run_dump(sink, write(lines()))
    assert sink.column("v") == {1: "é", 3: "c"}
    assert sink.offsets() == {0: 5}


def test_a_half_written_last_line_is_called_that(sink):
    whole = b"".join(lines())
    log = run_dump(sink, whole[:-40], status=1)
    assert_mentions(log, "dump.jsonl", "line 5")
    assert any(word in log for word in ("half", "incomplete", "cut ", "truncated")), log
    run_dump(sink, whole)
    assert sink.column("v") == {1: "é", 3: "c"}


@pytest.mark.parametrize(
    ("bad", "word"),
    [
        (b"% Reached end of topic\n", "JSON"),
        (b'{"partition": 0, "offset": 1, "payload": "{}"}\n', "topic"),
        (b'{"topic": "t", "partition": 0, "offset": -4, "payload": "{}"}\n', "offset"),
    ],
    ids=["not JSON", "no topic", "negative offset"],
)
def test_a_bad_line_is_named(sink, bad, word):
    first, *rest = lines()
    assert_mentions(run_dump(sink, b"".join([first, bad, *rest]), status=1), "line 2", word)


def test_an_empty_dump_makes_no_table(sink):
    run_dump(sink, b"")
    assert sink.frazil.tables() == {}


def test_a_missing_dump_is_named(sink):
    done = sink.frazil.run("--from-file", "nowhere.jsonl", status=None)
    assert done.returncode != 0
    assert_mentions(done.stderr, "nowhere.jsonl")


def test_a_line_that_only_starts_like_a_record_is_no_tombstone(sink):
    head = b'{"topic":"shop.public.items","partition":0,"offset":99,"tstype":"create","ts":1,"broker":1,'
    log = run_dump(sink, b"".join([*lines(), head + b'"key":"{\\"id\\":1}"}\n']), status=1)
    assert_mentions(log, "offset 99", "payload")
    assert 1 in sink.column("v")
