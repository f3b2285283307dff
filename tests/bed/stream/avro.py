"""JsonConverter's schemas and payloads as Confluent's AvroConverter would have written them.

That converter is not on Maven Central. A library would spend minutes on a benchmark's events, most of them in
choosing the branches of unions.
"""

import base64
import functools
import io
import re
import struct
from collections.abc import Callable
from typing import Any

import fastavro

from bed.stream.schemas import DECIMAL, Schema

Writer = Callable[[Any], bytes]

PRIMITIVES = {"int8": "int", "int16": "int", "int32": "int", "int64": "long"}
CONNECT = "org.apache.kafka.connect.data."
LOGICAL = {f"{CONNECT}Date": "date", f"{CONNECT}Time": "time-millis", f"{CONNECT}Timestamp": "timestamp-millis"}
CONFLUENT = "io.confluent.connect.avro"


def framed(schema_id: int, body: bytes) -> bytes:
    return struct.pack(">BI", 0, schema_id) + body


def datum(schema: Any, value: Any, named: dict[str, Any] | None = None) -> bytes:
    """For topics that Connect never touched: a value under a plain Avro schema, encoded by fastavro."""
    out = io.BytesIO()
    fastavro.schemaless_writer(out, fastavro.parse_schema(schema, named), value)
    return out.getvalue()


class IllegalName(Exception):
    pass


def avro_schema(schema: Schema) -> Any:
    return Translation().type(schema)


class Translation:
    """One Connect schema as an Avro schema. A record type is spelled out once and afterwards only named."""

    def __init__(self) -> None:
        self.defined: set[str] = set()
        self.unnamed = 0

    def type(self, schema: Schema, namespace: str | None = None) -> Any:
        plain = self._plain(schema, namespace)
        if not schema["optional"]:
            return plain
        # Avro takes a union's default to be of its first branch.
        return [plain, "null"] if "default" in schema else ["null", plain]

    def _plain(self, schema: Schema, namespace: str | None) -> Any:
        kind = schema["type"]
        if kind == "struct":
            result = self._record(schema.get("name") or self._default_name(), schema["fields"], namespace)
            if isinstance(result, str):
                return result
        elif kind == "array":
            result = {"type": "array", "items": self.type(schema["items"], namespace)}
        elif kind == "map" and has_text_keys(schema):
            result = {"type": "map", "values": self.type(schema["values"], namespace)}
        elif kind == "map":
            entry = [schema["keys"] | {"field": "key"}, schema["values"] | {"field": "value"}]
            result = {"type": "array", "items": self._record(f"{CONFLUENT}.MapEntry", entry, namespace)}
        else:
            result = {"type": PRIMITIVES.get(kind, kind)}
        result |= annotations(schema)
        return result if len(result) > 1 else result["type"]

    def _default_name(self) -> str:
        self.unnamed += 1
        return f"{CONFLUENT}.ConnectDefault{self.unnamed if self.unnamed > 1 else ''}"

    def _record(self, full_name: str, fields: list[Schema], outer: str | None) -> Any:
        namespace, _, name = full_name.rpartition(".")
        for word in [*full_name.split("."), *(field["field"] for field in fields)]:
            if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", word):
                raise IllegalName(word)
        if full_name in self.defined:
            return name if namespace == outer else full_name
        self.defined.add(full_name)
        record = {"type": "record", "name": name} | ({} if namespace == outer else {"namespace": namespace})
        return record | {"fields": [self._field(field, namespace) for field in fields]}

    def _field(self, schema: Schema, namespace: str | None) -> Schema:
        field = {"name": schema["field"], "type": self.type(schema, namespace)}
        return field | ({"default": default(schema)} if schema["optional"] or "default" in schema else {})


def annotations(schema: Schema) -> Schema:
    found = {f"connect.{name}": schema[name] for name in ("doc", "version", "parameters", "name") if name in schema}
    if "default" in schema:
        found["connect.default"] = default(schema)
    if schema["type"] in ("int8", "int16"):
        found["connect.type"] = schema["type"]
    if schema.get("name") in LOGICAL:
        found["logicalType"] = LOGICAL[schema["name"]]
    if schema.get("name") == DECIMAL:
        # 64 is what the converter claims for a column that has no precision.
        precision = int(schema["parameters"].get("connect.decimal.precision", 64))
        scale = int(schema["parameters"]["scale"])
        found |= {"scale": scale, "precision": precision} | (
            {"logicalType": "decimal"} if 0 <= scale <= precision else {}
        )
    return found


def default(schema: Schema) -> Any:
    value = schema.get("default")
    return base64.b64decode(value).decode("latin-1") if value and schema["type"] == "bytes" else value


def has_text_keys(schema: Schema) -> bool:
    return schema["keys"]["type"] == "string" and not schema["keys"]["optional"]


def encode(schema: Schema, value: Any) -> bytes:
    return avro_writer(schema)(value)


def avro_writer(schema: Schema) -> Writer:
    write = _present_writer(schema)
    if not schema["optional"]:
        return write
    null, present = (varint(1), varint(0)) if "default" in schema else (varint(0), varint(1))
    return lambda value: null if value is None else present + write(value)


def _present_writer(schema: Schema) -> Writer:
    match schema["type"]:
        case "boolean":
            return struct.Struct("?").pack
        case "float" | "double" as kind:
            pack = struct.Struct("<f" if kind == "float" else "<d").pack
            return lambda number: pack(float(number))
        case "string":
            return _string
        case "bytes":
            return lambda text: _bytes(base64.b64decode(text))
        case "struct":
            fields = [(field["field"], avro_writer(field)) for field in schema["fields"]]
            return lambda row: b"".join([write(row.get(name)) for name, write in fields])
        case "array":
            write_item = avro_writer(schema["items"])
            return lambda items: _block([write_item(item) for item in items])
        case "map":
            write_key, write_value = avro_writer(schema["keys"]), avro_writer(schema["values"])

            def write_map(entries: Any) -> bytes:
                pairs = entries.items() if isinstance(entries, dict) else entries
                return _block([write_key(key) + write_value(value) for key, value in pairs])

            return write_map
    return varint


@functools.lru_cache(1024)
def _string(text: str) -> bytes:
    return _bytes(text.encode())


def _bytes(content: bytes) -> bytes:
    return varint(len(content)) + content


def _block(items: list[bytes]) -> bytes:
    return (varint(len(items)) + b"".join(items) if items else b"") + varint(0)


@functools.lru_cache(1024)
def varint(number: int) -> bytes:
    rest, out = (number << 1) ^ (number >> 63), bytearray()
    while rest > 127:
        out.append(rest & 127 | 128)
        rest >>= 7
    return bytes([*out, rest])
