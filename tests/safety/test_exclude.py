"""`exclude` is obeyed or refused."""

import dataclasses
import uuid

import pytest

from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions
from bed.sources import corpus
from bed.stream.debezium import Table
from bed.stream.dump import Record, flatten, wire
from bed.stream.schemas import INT, STRING
from bed.tables.files import SECRET, holders

TOPIC = "shop.public.items"
OTHER = "shop_public.other"
PLACES = {"default": lambda rule: {"defaults": rule}, "own": lambda rule: {"tables": {ITEMS: rule}}}


def assert_refused(sink, records, *words):
    done = sink.frazil.run("--from-file", sink.write(records), status=None)
    assert not holders(sink.frazil)
    assert done.returncode == 2, done.stderr
    assert_mentions(done.stderr, *words)
    assert SECRET not in done.stderr


def by_email():
    return Table({"id": INT, "email": STRING, "v": STRING}, key=("email",))


def live(sink, kafka):
    """A topic on the broker, its table, and a way to send to it."""
    prefix = f"t{uuid.uuid4().hex[:8]}"
    topic = kafka.create_topic(f"{prefix}.public.items")
    sink.configure(kafka={"brokers": kafka.brokers, "topics": [topic]}, commit={"interval": "200ms"})

    def send(*records, **options):
        kafka.send(topic, [(wire(record.key), wire(record.value)) for record in flatten(records)], **options)

    return f"{prefix}_public.items", send


@pytest.mark.parametrize("exclude", [[], ["email"]], ids=["stored", "excluded"])
def test_the_search_finds_the_value_wherever_it_is_stored(sink, people, items, exclude):
    sink.set(exclude=exclude, publish=["delta", "hudi"])
    sink.feed([people.insert(id=id, email=SECRET, v="a") for id in (1, 2)])
    sink.feed(people.update({"id": 1, "email": SECRET}, id=1, email=SECRET, v="b"), people.delete(id=2, email=SECRET))
    found = holders(sink.frazil)
    if exclude:
        assert not found
        assert sink.rows() == [{"id": 1, "v": "b"}]
    else:
        assert {path.suffix for path in found & items.named()} >= {".parquet", ".avro"}
        assert found & items.changelog().paths()
        assert {path.parent.name for path in found} >= {"_delta_log", "hudi"}


def test_the_default_list_and_a_tables_own_add_up(sink):
    sink.configure(defaults={"exclude": ["email"]})
    sink.set(exclude=["note"])
    row = {"email": SECRET, "note": "n", "v": "a"}
    sink.feed(Table(dict.fromkeys(row, STRING), name=name).insert(id=1, **row) for name in ("items", "other"))
    assert not holders(sink.frazil)
    assert (sink.rows(), sink.rows(OTHER)) == ([{"id": 1, "v": "a"}], [{"id": 1, "note": "n", "v": "a"}])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", ["emial", "Email", "after.email"])
def test_a_misspelt_column_is_refused(sink, people, place, name):
    sink.configure(**PLACES[place]({"exclude": [name]}))
    assert_refused(sink, people.insert(id=1, email=SECRET), "exclude", name, "email")
    sink.configure(**PLACES[place]({"exclude": ["email"]}))
    sink.feed()
    assert sink.rows() == [{"id": 1, "v": None}]


@pytest.mark.parametrize("encoding", ["schemaless", "plain", "avro"])
def test_a_misspelt_column_is_refused_in_each_kind_of_record(sink, people, request, encoding):
    if encoding == "avro":
        request.getfixturevalue("avro")
    people.schemas = encoding == "avro"
    row = {"id": 1, "email": SECRET}
    sink.set(exclude=["emial"])
    assert_refused(sink, Record(TOPIC, None, row) if encoding == "plain" else people.insert(**row), "exclude", "email")


def test_a_nested_field_is_refused(sink):
    sink.set(exclude=["email"])
    assert_refused(sink, Record(TOPIC, None, {"id": 1, "contact": {"email": SECRET}}), "exclude", "email")


def test_a_misspelt_column_is_refused_on_a_table_that_exists(sink, source, people):
    sink.feed(source.insert(id=1))
    sink.set(exclude=["emial"])
    assert_refused(sink, people.insert(id=2, email=SECRET), "exclude", "emial")


def test_check_finds_a_misspelt_column(sink, people):
    sink.set(exclude=["emial"])
    done = sink.frazil.call("check", "--from-file", sink.write(people.insert(id=1, email=SECRET)), status=None)
    assert done.returncode in (1, 2)
    assert_mentions(done.stdout + done.stderr, "exclude", "emial")


@pytest.mark.parametrize("first", ["items", "other"])
def test_a_default_name_need_not_be_in_every_table(sink, people, first):
    sink.configure(defaults={"exclude": ["email"]})
    records = [people.insert(id=1, email=SECRET), Table(name="other").insert(id=1)]
    sink.feed(records if first == "items" else records[::-1])
    sink.feed(Table(name="later").insert(id=1))
    assert [sink.rows(name) for name in sink.names()] == [[{"id": 1, "v": None}]] * 3
    assert not holders(sink.frazil)


def test_a_tables_own_name_must_be_in_that_table(sink):
    sink.set(exclude=["email"])
    other = Table({"email": STRING}, name="other").insert(id=1)
    assert_refused(sink, [other, Table({"mail": STRING}).insert(id=1, mail=SECRET)], "exclude", "email")


@pytest.mark.parametrize("column", ["Email", "e_mail"])
def test_a_default_name_in_another_spelling_is_refused_for_that_table(sink, people, column):
    sink.configure(defaults={"exclude": ["email"]})
    other = Table({column: STRING}, name="other").insert(id=1, **{column: SECRET})
    assert_refused(sink, [people.insert(id=1, email=SECRET), other], OTHER, "exclude", column)


@pytest.mark.parametrize("place", PLACES)
def test_a_column_that_only_the_newest_records_have_is_found(sink, source, people, place):
    sink.configure(commit={"size": "8KiB"}, **PLACES[place]({"exclude": ["email"]}))
    source.schemas = people.schemas = False
    sink.feed([source.insert(id=id, v="a") for id in range(1200)], people.insert(id=1200, email=SECRET, v="a"))
    assert sink.column("v") == dict.fromkeys(range(1201), "a")
    assert not holders(sink.frazil)


@pytest.mark.parametrize("place", PLACES)
def test_the_source_may_drop_an_excluded_column(sink, source, people, place):
    sink.configure(**PLACES[place]({"exclude": ["email"]}))
    sink.feed(people.insert(id=1, email=SECRET, v="a"))
    sink.drop_caches()
    # Retention has taken the only record with the column.
    dump = sink.write(source.insert(id=2, v="b"))
    dump.write_bytes(dump.read_bytes().splitlines(keepends=True)[-1])
    sink.frazil.run("--from-file", dump)
    assert sink.rows() == [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}]


@pytest.mark.parametrize("place", PLACES)
def test_exclude_if_present_waits_for_no_column(sink, source, people, place):
    sink.configure(**PLACES[place]({"exclude_if_present": ["email"]}))
    sink.feed(source.insert(id=1, v="a"))
    sink.feed(people.insert(id=2, email=SECRET, v="b"))
    assert sink.rows() == [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}]
    assert not holders(sink.frazil)


def test_a_running_sink_goes_on_once_the_column_turns_up(sink, source, people, kafka):
    table, send = live(sink, kafka)
    sink.set(table, exclude=["email"])
    send(source.insert(id=1, v="a"))
    worker = sink.frazil.start()

    def is_stuck():
        return '"stuck"' in sink.frazil.call("status", "--json", status=None).stdout

    worker.wait_until(lambda: "exclude" in worker.output() and is_stuck(), "the table to be stuck", 30)
    assert not list(sink.frazil.warehouse.rglob("*.parquet"))
    send(people.insert(id=2, email=SECRET, v="b"))
    worker.wait_until(lambda: table in sink.names() and len(sink.rows(table)) == 2, "both rows")
    assert worker.stop() == 0
    assert not holders(sink.frazil)


@pytest.mark.parametrize("settings", [{"key": ["id"]}, {"mode": "append"}], ids=["another key", "append"])
@pytest.mark.usefixtures("each_encoding")
def test_a_field_of_the_kafka_key_is_not_stored(sink, settings):
    sink.set(exclude=["email"], **settings)
    table, gone = by_email(), {"id": 2, "email": f"2{SECRET}", "v": "gone"}
    sink.feed(table.insert(id=1, email=SECRET, v="a"), table.insert(**gone))
    sink.feed(table.delete(**gone))
    assert not holders(sink.frazil)
    assert "email" not in sink.types()
    assert sink.arrow()["id"].to_pylist().count(2) == (2 if "mode" in settings else 0)


@pytest.mark.parametrize("setting", ["exclude", "exclude_if_present"])
def test_a_field_of_the_tables_key_is_refused(sink, setting):
    sink.set(**{setting: ["email"]})
    assert_refused(sink, by_email().insert(id=1, email=SECRET), "exclude", "email", "key")


def test_a_field_that_only_the_kafka_key_has_is_refused(sink):
    sink.set(mode="upsert", exclude=["email"])
    assert_refused(sink, Record(TOPIC, {"email": SECRET}, {"v": "a"}), "exclude", "email")


def test_a_single_kafka_key_that_equals_an_excluded_value_is_refused(sink):
    sink.set(mode="upsert", exclude=["email"])
    assert_refused(sink, Record(TOPIC, SECRET.encode(), {"email": SECRET, "v": "a"}), "exclude", "_key")


def test_any_other_single_kafka_key_is_stored(sink):
    sink.set(mode="upsert", exclude=["email"])
    sink.feed(Record(TOPIC, b"user-1", {"email": SECRET, "v": "a"}))
    assert sink.rows(by="_key") == [{"_key": "user-1", "v": "a"}]


@pytest.mark.parametrize("setting", ["exclude", "exclude_if_present"])
def test_a_field_of_a_mongodb_document_is_refused(sink, setting):
    sink.configure(defaults={setting: ["price"]})
    records = [record for record in corpus.Case("mongo-basic").records if record.topic == "cdc.shop.products"]
    assert_refused(sink, records, "exclude", "price")
    assert not holders(sink.frazil, "$numberDecimal")


@pytest.mark.parametrize("value", ["key_text", "field:after.email"])
def test_an_added_column_with_an_excluded_value_is_refused(sink, value):
    sink.set(mode="append", exclude=["email"], layout={"rows": "unwrapped", "added": [f"copy = {value}"]})
    assert_refused(sink, by_email().insert(id=1, email=SECRET), "exclude", "copy")


def test_an_added_copy_of_the_key_lacks_the_excluded_field(sink):
    sink.set(mode="append", exclude=["email"], layout={"rows": "unwrapped", "added": ["copy = key"]})
    sink.feed(Table({"email": STRING}, key=("id", "email")).insert(id=1, email=SECRET))
    assert sink.rows() == [{"id": 1, "copy": {"id": 1}}]
    assert not holders(sink.frazil)


@pytest.mark.parametrize("name", ["email", "address"])
def test_both_names_of_a_renamed_column_are_excluded(sink, people, name):
    sink.set(exclude=[name], renamed={"email": "address"})
    renamed = Table({"address": STRING, "v": STRING})
    sink.feed(people.insert(id=1, email=SECRET, v="a"), renamed.insert(id=2, address=SECRET, v="b"))
    assert not holders(sink.frazil)
    assert sink.rows() == [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}]


def bad_records(table):
    """The value is in their keys, values and headers."""
    bad = table.insert(id="many", email=SECRET)
    bad.headers = [("user", SECRET)]
    return [bad, dataclasses.replace(bad, value=wire(bad.value)[:-20])]


@pytest.mark.parametrize(
    "rule", [{"exclude": ["email"]}, {"exclude_if_present": ["email"]}, {"include": ["id", "v"]}], ids=str
)
def test_dead_letters_keep_only_the_position_and_the_cause(sink, rule):
    sink.configure(errors={"tolerance": "all"})
    sink.set(key=["id"], **rule)
    table, other = by_email(), Record("shop.public.other", b"key", b"{broken", headers=[("trace", "1")])
    bad = bad_records(table)
    log = sink.feed(table.insert(id=1, email=SECRET), bad, Table(name="other").insert(id=1), other)
    assert not holders(sink.frazil)
    assert SECRET not in log

    *blank, whole = sink.rows(DEAD_LETTERS, by="topic offset")
    assert [(row["topic"], row["partition"], row["offset"]) for row in blank] == [(TOPIC, 0, 1), (TOPIC, 0, 2)]
    for row in blank:
        assert (row["key"], row["value"], row["headers"] or None) == (None, None, None)
        assert row["timestamp"].timestamp() == bad[0].timestamp / 1000
        assert row["cause"]
    assert (whole["key"], whole["value"], len(whole["headers"])) == (other.key, other.value, 1)


def test_dead_letters_follow_the_stored_rules(sink, people):
    sink.set(exclude=["email"])
    sink.feed(people.insert(id=1, email=SECRET))
    sink.frazil.settings = {}
    sink.configure(errors={"tolerance": "all"})
    sink.feed(bad_records(people))
    assert len(sink.arrow(DEAD_LETTERS)) == 2
    assert not holders(sink.frazil)


def test_a_topic_of_dead_letters_gets_only_the_position_and_the_cause(sink, kafka):
    table, send = live(sink, kafka)
    letters = kafka.create_topic(f"letters-{uuid.uuid4().hex[:8]}")
    sink.configure(errors={"tolerance": "all", "topic": letters})
    sink.set(table, key=["id"], exclude=["email"])
    source = by_email()
    send(source.insert(id=1, email=SECRET), bad_records(source), headers=[("user", SECRET)])
    sink.frazil.run("--until-idle")
    found = kafka.read(letters)
    assert [(letter.key(), letter.value()) for letter in found] == [(None, None)] * 2
    assert [dict(letter.headers())["__connect.errors.offset"] for letter in found] == [b"1", b"2"]
    assert all(name.startswith("__connect.errors.") for letter in found for name, _ in letter.headers())
    assert SECRET not in repr([letter.headers() for letter in found])


@pytest.mark.parametrize("name", [TOPIC, "shop_public.itmes", "shop.items"])
def test_settings_of_a_table_that_no_topic_feeds_are_refused(sink, people, name):
    sink.set(name, exclude=["email"])
    assert_refused(sink, people.insert(id=1, email=SECRET), name)
    done = sink.frazil.call("check", "--from-file", sink.dump, status=None)
    assert done.returncode in (1, 2)
    assert_mentions(done.stdout + done.stderr, name)


@pytest.mark.parametrize("topics", [{"topics": [TOPIC]}, {"topics_regex": r"shop\..*"}], ids=["list", "pattern"])
def test_any_setting_of_a_table_that_no_topic_can_feed_is_refused(sink, people, topics):
    sink.configure(kafka=topics)
    sink.set("billing_public.invoices", deletes="vector")
    assert_refused(sink, people.insert(id=1, email=SECRET), "billing_public.invoices")


def test_a_topics_name_is_refused_with_the_tables(sink, people):
    sink.configure(kafka={"topics_regex": ".*"})
    sink.set(TOPIC, exclude=["email"])
    assert_refused(sink, people.insert(id=1, email=SECRET), TOPIC, ITEMS)


@pytest.mark.parametrize("command", ["rebuild", "purge", "maintain", "verify"])
def test_each_command_refuses_settings_under_the_topics_name(sink, people, command):
    sink.feed(people.insert(id=1))
    sink.set(TOPIC, exclude=["email"])
    before = sink.locations()
    more = ["--from-file", sink.dump, "--accept-loss"] * (command == "rebuild")
    assert_mentions(sink.frazil.call(command, ITEMS, *more, status=2).stderr, TOPIC, ITEMS)
    assert sink.locations() == before


def test_a_table_that_exists_may_have_settings_while_its_topic_is_not_read(sink, source):
    sink.set(OTHER, deletes="vector")
    sink.feed(Table(name="other").insert(id=1))
    sink.configure(kafka={"topics": [TOPIC]})
    sink.feed(source.insert(id=1, v="a"))
    assert sink.column("v") == {1: "a"}


@pytest.mark.parametrize(
    ("awaited", "settings"),
    [("itmes", {"soft_deletes": True}), ("customers", {"exclude": ["email"]})],
    ids=["a near name", "an excluded column"],
)
def test_a_table_waits_while_settings_may_be_meant_for_it(sink, people, kafka, awaited, settings):
    table, send = live(sink, kafka)
    namespace = table.partition(".")[0]
    prefix, name = namespace.removesuffix("_public"), f"{namespace}.{awaited}"
    del sink.frazil.settings["kafka"]["topics"]
    sink.configure(kafka={"topics_regex": rf"{prefix}\..*"})
    sink.set(name, **settings)
    send(people.insert(id=1, email=SECRET))
    done = sink.frazil.run("--until-idle", status=None)
    assert not holders(sink.frazil)
    assert done.returncode == 2, done.stderr
    assert_mentions(done.stderr, table, name)

    sink.set(name, topics=[kafka.create_topic(f"{prefix}.public.{awaited}")])
    sink.frazil.run("--until-idle")
    assert sink.column("email", table) == {1: SECRET}


def test_settings_may_await_a_topic_that_the_pattern_can_bring(sink, source, kafka):
    table, send = live(sink, kafka)
    namespace = table.partition(".")[0]
    del sink.frazil.settings["kafka"]["topics"]
    sink.configure(kafka={"topics_regex": rf"{namespace.removesuffix('_public')}\..*"})
    sink.set(f"{namespace}.customers", exclude=["email"])
    send(source.insert(id=1, v="a"))
    sink.frazil.run("--until-idle")
    assert sink.column("v", table) == {1: "a"}
