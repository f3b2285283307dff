"""Keys and envelopes as the bytes of Kafka records."""

import dataclasses
import json

from bed.servers.registry import Registry
from bed.stream.avro import IllegalName, Writer, avro_schema, avro_writer, framed
from bed.stream.dump import Record, wire
from bed.stream.schemas import Schema, with_schema

ENCODINGS = ("json", "schemaless", "avro")
compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def writer(schema: Schema, encoding: str, registry: Registry | None = None, subject: str | None = None) -> Writer:
    """Encodes the payloads of one schema, in one of ENCODINGS. Avro needs a registry."""
    if encoding == "avro":
        assert registry
        frame = framed(registry.register(subject or schema["name"], avro_schema(schema)), b"")
        write = avro_writer(schema)
        return lambda payload: frame + write(payload)
    if encoding == "schemaless":
        return lambda payload: compact_json(payload).encode()
    opening = compact_json(with_schema(schema, None)).removesuffix("null}").encode()
    return lambda payload: b"%b%b}" % (opening, compact_json(payload).encode())


class Converter:
    """Turns records of JSON with schemas into Avro. One with names that Avro forbids stays JSON."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    def __call__(self, record: Record) -> Record:
        try:
            key = self._part(f"{record.topic}-key", record.key)
            return dataclasses.replace(record, key=key, value=self._part(f"{record.topic}-value", record.value))
        except IllegalName:
            return record

    def _part(self, subject: str, part: object) -> bytes | None:
        if (text := wire(part)) is None:
            return None
        message = json.loads(text)
        return writer(message["schema"], "avro", self.registry, subject)(message["payload"])
