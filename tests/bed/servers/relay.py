"""Debezium's live topics as Avro, written by Confluent's own Python serializer."""

import json
import threading
from typing import Any, Self

from confluent_kafka import Consumer, Message, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from bed.process import wait_until
from bed.servers.kafka import Kafka
from bed.stream.avro import avro_schema
from bed.stream.schemas import python_value


class Relay:
    """Copies topics of JSON with schemas to topics of Avro until closed, keeping partitions, times and headers."""

    def __init__(self, kafka: Kafka, registry_url: str, routes: dict[str, str]) -> None:
        self._kafka = kafka
        self._routes = routes
        self._registry = SchemaRegistryClient({"url": registry_url})
        self._serializers: dict[str, AvroSerializer] = {}
        self._producer = kafka.producer()
        settings: dict[str, Any] = {"group.id": "relay", "enable.auto.commit": False, "fetch.wait.max.ms": 20}
        self._consumer = Consumer({"bootstrap.servers": kafka.brokers, **settings})
        self._consumer.assign([TopicPartition(topic, p, 0) for topic in routes for p in kafka.partitions(topic)])
        for source, target in routes.items():
            kafka.create_topic(target, len(kafka.partitions(source)))
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._copy)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()
        self._consumer.close()

    def catch_up(self) -> None:
        ends = self._kafka.end_offsets
        wait_until(lambda: all(ends(source) == ends(target) for source, target in self._routes.items()), "the relay")

    def _copy(self) -> None:
        while not self._closing.is_set():
            for message in self._consumer.consume(200, 0.05):
                self._forward(message)
            self._producer.flush(120)

    def _forward(self, message: Message) -> None:
        source, partition = message.topic(), message.partition()
        if message.error() or source is None or partition is None:
            raise RuntimeError(f"the relay cannot read: {message.error()}")
        topic = self._routes[source]
        self._producer.produce(
            topic,
            key=self._serialize(message.key(), SerializationContext(topic, MessageField.KEY)),
            value=self._serialize(message.value(), SerializationContext(topic, MessageField.VALUE)),
            partition=partition,
            timestamp=message.timestamp()[1],
            headers=message.headers() or [],
        )

    def _serialize(self, text: bytes | None, context: SerializationContext) -> bytes | None:
        if text is None:
            return None
        record = json.loads(text)
        schema = json.dumps(avro_schema(record["schema"]))
        if schema not in self._serializers:
            self._serializers[schema] = AvroSerializer(self._registry, schema)
        return self._serializers[schema](python_value(record["schema"], record["payload"]), context)
