"""Which topics are read, in which encodings, and what becomes of a bad record."""

import shlex

import pytest
from confluent_kafka.admin import NewPartitions

from bed import readers
from bed.cache import CHECKOUT
from bed.jobs.feed import Feed, follow
from bed.sources.orders import SCHEMALESS_COLUMNS, Encoder, assert_same_rows
from bed.stream.encoding import ENCODINGS


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_flags_alone_suffice_and_the_encoding_is_recognised(kafka, feed, frazil, registry, encoding):
    frazil.settings.clear()
    feed.encoder = Encoder(encoding, registry)
    feed.change(500)
    frazil.run("--brokers", kafka.brokers, "--topics", feed.topic, "--schema-registry", registry.url, "--until-idle")

    got, expected = readers.read_pyiceberg(frazil.location(feed.table)), feed.orders.table()
    columns = SCHEMALESS_COLUMNS if encoding == "schemaless" else expected.column_names
    assert_same_rows(got.select(columns), expected.select(columns))


def test_the_readmes_commands_for_real_brokers(kafka, frazil):
    # Other tests have topics that begin with `shop`.
    text = (CHECKOUT / "README.md").read_text().replace("shop", "readme")
    lines = [line for line in text.splitlines() if line.startswith("frazil ")]
    commands = [shlex.split(line.replace("localhost:9092", kafka.brokers), comments=True)[1:] for line in lines]
    check, run, status, scan = commands
    kafka.send(kafka.create_topic("readme.public.orders"), [(None, b'{"item": "oats"}')])
    frazil.warehouse = frazil.state_dir = None

    assert "readme_public.orders" in frazil.call(*check).stdout
    worker = frazil.start(*run[1:])
    worker.wait_until(lambda: frazil.offsets("readme_public.orders", "readme.public.orders"), "a commit")
    assert "running" in frazil.call(*status).stdout
    assert "oats" in frazil.call(*scan).stdout
    assert worker.stop() == 0, worker.output()


def test_a_regex_matches_whole_names_and_topics_made_later(kafka, frazil):
    def topic(name):
        kafka.send(kafka.create_topic(name), [(None, b'{"n": 1}')])
        return name

    follow(frazil, kafka, "regex", topics_regex=r"regex\.t\d+|regex\.other")
    names = {topic("regex.t1"), topic("regex.other")}
    for near_miss in ("regex.t1x", "xregex.t1", "xregex.other"):
        topic(near_miss)
    frazil.run("--until-idle")
    assert set(frazil.tables()) == names

    worker = frazil.start()
    worker.wait_until(lambda: any(kafka.assignments("regex")), "partitions")
    late = topic("regex.t22")
    worker.wait_until(lambda: frazil.offsets(late, late), "the new topic's table")
    assert worker.stop() == 0, worker.output()
    assert {name: table["rows"] for name, table in frazil.tables().items()} == dict.fromkeys({*names, late}, 1)


def test_partitions_added_while_running_are_read(kafka, feed, frazil):
    feed.send(feed.orders.snapshot(200))
    worker = frazil.start()
    feed.wait_for_table(worker)
    feed.change(200)
    kafka.admin.create_partitions([NewPartitions(feed.topic, 5)])[feed.topic].result()
    worker.wait_until(lambda: len(kafka.partitions(feed.topic)) == 5, "the new partitions")
    # A new producer knows all five, so most keys move.
    feed.send(feed.orders.changes(400), producer=kafka.producer())
    feed.wait_for_table(worker)

    assert len(feed.stored()) == 5
    assert_same_rows(readers.read_pyiceberg(frazil.location(feed.table)), feed.orders.table())


def test_until_idle_names_a_topic_that_does_not_exist(kafka, frazil):
    follow(frazil, kafka, "misspelt", topics=["misspelt.public.orders"])
    done = frazil.run("--until-idle", status=None)
    assert done.returncode in (1, 2)
    assert "misspelt.public.orders" in done.stderr


@pytest.fixture
def spoiled(kafka, frazil):
    """A feed with a bad record at offset 123, between good ones."""
    feed = Feed(kafka, frazil, partitions=1)
    feed.send(feed.orders.snapshot(123))
    kafka.send(feed.topic, [(b"its key", b'{"schema": \xff')], headers=[("trace", b"abc")])
    feed.change(50)
    return feed


def test_no_offset_passes_a_bad_record(kafka, spoiled, frazil):
    message = frazil.run("--until-idle", status=1).stderr
    for part in (spoiled.topic, "123", "tolerance"):
        assert part in message
    assert spoiled.stored().get(0, 0) <= 123
    assert kafka.group_offsets(spoiled.group, spoiled.topic).get(0, 0) <= 123


def test_dead_letters_go_to_a_topic(kafka, spoiled, frazil):
    letters = kafka.create_topic(f"{spoiled.group}.letters")
    frazil.configure(errors={"tolerance": "all", "topic": letters})
    for _ in range(2):
        frazil.run("--until-idle")

    assert_same_rows(readers.read_pyiceberg(frazil.location(spoiled.table)), spoiled.orders.table())
    [letter] = kafka.read(letters)
    assert (letter.key(), letter.value()) == (b"its key", b'{"schema": \xff')
    headers = dict(letter.headers())
    assert headers["trace"] == b"abc"
    place = [headers[f"__connect.errors.{name}"].decode() for name in ("topic", "partition", "offset")]
    assert place == [spoiled.topic, "0", "123"]
    assert headers["__connect.errors.exception.message"]


def test_no_offset_passes_a_dead_letter_that_kafka_refuses(kafka, spoiled, frazil):
    letters = kafka.create_topic(f"{spoiled.group}.letters", config={"max.message.bytes": "20"})
    worker = frazil.configure(errors={"tolerance": "all", "topic": letters}).start()
    worker.wait_until(lambda: "too large" in worker.output().lower(), "a report of the refusal")
    worker.stop()
    assert spoiled.stored().get(0, 0) <= 123


def test_a_registry_outage_is_waited_out_and_makes_no_dead_letters(kafka, feed, frazil, registry):
    letters = kafka.create_topic(f"{feed.group}.letters")
    frazil.configure(schema_registry={"url": registry.url}, errors={"tolerance": "all", "topic": letters})
    feed.encoder = Encoder("avro", registry)
    feed.change(100)
    registry.outage = 503
    worker = frazil.start()
    worker.wait_until(lambda: len(registry.requests) >= 3, "more attempts")
    registry.outage = None
    feed.wait_for_table(worker)

    assert_same_rows(readers.read_pyiceberg(frazil.location(feed.table)), feed.orders.table())
    assert kafka.read(letters) == []


def test_a_header_name_need_not_be_utf8(kafka, frazil):
    topic = kafka.create_topic("headers.latin")
    kafka.send(topic, [(None, b'{"n": 1}')], headers=[(b"gr\xf6\xdfe", b"7"), (b"empty", None)])
    frazil.run("--brokers", kafka.brokers, "--topics", topic, "--until-idle")
    assert frazil.tables()[topic]["rows"] == 1
