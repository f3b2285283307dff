"""Files become text in one way, references are filled in once, and nothing is guessed or falls back in silence."""

import base64
import codecs
import json

import pytest

from bed.jobs.feed import follow
from bed.jobs.sink import ITEMS, assert_mentions
from bed.servers.apache_sink import connector
from bed.sources.accounts import Accounts, new_group
from bed.stream.debezium import Table
from bed.stream.dump import Record
from bed.stream.encoding import Converter
from bed.usage import open_bytes

TOPIC = "shop.public.items"
OWNER = "Zoë"
FILES = ("toml", "json", "properties", "worker", "secret", "secret properties")


def run_with_owner(sink, kind, encode, owner=OWNER, status=0):
    """Runs with one file of the given kind, which sets the table's property `owner`. Returns the log."""
    directory = sink.frazil.directory
    keys = connector("items", sink.frazil.warehouse, TOPIC, {"iceberg.catalog": "frazil", "iceberg.tables": ITEMS})
    keys["iceberg.tables.auto-create-props.owner"] = owner
    name, text, flags = {
        "toml": ("given.toml", f'[defaults.properties]\nowner = "{owner}"\n', ["--config", "given.toml"]),
        "json": ("given.json", json.dumps(keys, ensure_ascii=False), ["given.json"]),
        "properties": ("given.properties", "".join(f"{k}={v}\n" for k, v in keys.items()), ["given.properties"]),
        "worker": ("given", f"# {owner}\ngroup.id=connect\n", ["plain.json", "--worker", "given"]),
        "secret": ("given", f"{owner}\r\n", ["--set=defaults.properties.owner=${file:given}"]),
        "secret properties": ("given", f"k={owner}\n", ["--set=defaults.properties.owner=${properties:given:k}"]),
    }[kind]
    (directory / "plain.json").write_text(json.dumps(keys))
    (directory / name).write_bytes(encode(text))
    return sink.frazil.run(*flags, "--from-file", sink.write(Record(TOPIC, None, {"id": 1})), status=status).stderr


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16le"), (codecs.BOM_UTF16_BE, "utf-16be")],
    ids=["UTF-8", "marked UTF-8", "UTF-16LE", "UTF-16BE"],
)
def test_a_file_is_utf8_unless_its_byte_order_mark_says_otherwise(sink, kind, mark, encoding):
    run_with_owner(sink, kind, lambda text: mark + text.encode(encoding))
    assert sink.table().properties["owner"] == OWNER


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    "encode",
    [lambda text: text.encode("latin-1"), lambda text: text.encode("utf-16") + b"x"],
    ids=["Latin-1", "cut UTF-16"],
)
def test_any_other_encoding_is_refused(sink, kind, encode):
    assert_mentions(run_with_owner(sink, kind, encode, status=2), "given", "save it as UTF-8")
    assert not list(sink.frazil.directory.rglob("catalog.db"))


def test_a_file_is_json_only_by_its_name(frazil):
    keys = json.dumps(connector("items", frazil.warehouse, TOPIC, {}))
    for name, status in (("items.json", 0), ("items.properties", 2)):
        (frazil.directory / name).write_text(keys)
        frazil.call("convert", name, status=status)


@pytest.mark.parametrize("kind", ["toml", "json"])
def test_references_are_filled_in_once_and_other_braces_stay(sink, kind):
    sink.frazil.env |= {"FIRST": "${env:SECOND}", "SECOND": "2"}
    run_with_owner(sink, kind, str.encode, owner="${plain} ${env:FIRST} ${env:SECOND} ${open")
    assert sink.table().properties["owner"] == "${plain} ${env:SECOND} 2 ${open"


@pytest.mark.parametrize("part", ["key", "payload"])
def test_avro_in_a_dump_is_raw_or_base64_and_never_escaped(sink, registry, part):
    sink.configure(schema_registry={"url": registry.url})
    record = Converter(registry)(Table().insert(id=100, v="é"))
    parts = {"key": record.key, "payload": record.value}
    line = {"topic": TOPIC, "partition": 0, "offset": 0}
    line |= {f"{name}_base64": base64.b64encode(data).decode() for name, data in parts.items() if name != part}
    sink.dump.write_text(json.dumps(line | {part: parts[part].decode("latin-1")}) + "\n")
    assert "payload_base64" in sink.frazil.run("--from-file", sink.dump, status=1).stderr
    assert sink.frazil.tables() == {}

    sink.feed(record)
    assert sink.column("v") == {100: "é"}


def test_an_index_that_cannot_spill_waits_and_stays_out_of_the_temporary_directory(kafka, frazil):
    group, temporary = new_group(), frazil.directory / "tmp"
    accounts = Accounts(kafka, f"{group}.public.accounts")
    follow(frazil, kafka, group, topics=[accounts.topic])
    frazil.configure(memory={"limit": "16MiB"}).env["TMPDIR"] = str(temporary)
    temporary.mkdir()
    frazil.state_dir.write_text("not a directory")
    accounts.insert(150_000)
    accounts.update(1000)
    worker = frazil.start()

    def caught_up():
        return frazil.offsets(accounts.table, accounts.topic) == {0: accounts.events}

    worker.wait_until(lambda: "the key index cannot spill" in worker.output() or caught_up(), "the index to grow")
    assert open_bytes(worker, temporary) == 0
    assert_mentions(worker.output(), "stuck", "the key index cannot spill", frazil.state_dir)
    frazil.state_dir.unlink()
    worker.wait_until(caught_up, "the table to catch up")
    assert frazil.tables()[accounts.table]["rows"] == 150_000
