"""Kafka Connect schemas and values, as JsonConverter writes them."""

import base64
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

Schema = dict[str, Any]
Row = dict[str, Any]
DECIMAL = "org.apache.kafka.connect.data.Decimal"


def schema(kind: str, name: str | None = None, **more: object) -> Schema:
    return {"type": kind, "optional": True, **({"name": name, "version": 1} if name else {}), **more}


def required(inner: Schema) -> Schema:
    return inner | {"optional": False}


def struct(fields: Mapping[str, Schema], name: str | None = None) -> Schema:
    return schema("struct", name, fields=[inner | {"field": field} for field, inner in fields.items()])


def array(items: Schema) -> Schema:
    return schema("array", items=items)


def mapping(keys: Schema, values: Schema) -> Schema:
    return schema("map", keys=required(keys), values=values)


def decimal(precision: int | None, scale: int) -> Schema:
    parameters = {"scale": str(scale)} | ({"connect.decimal.precision": str(precision)} if precision else {})
    return schema("bytes", DECIMAL, parameters=parameters)


def temporal(name: str) -> Schema:
    kind = "int32" if name in ("Date", "Time", "Year") else "string" if name.startswith("Zoned") else "int64"
    return schema(kind, f"io.debezium.time.{name}")


def text(name: str) -> Schema:
    return schema("string", f"io.debezium.data.{name}")


BOOLEAN, INT, LONG, FLOAT, DOUBLE = map(schema, ("boolean", "int32", "int64", "float", "double"))
STRING, BYTES = schema("string"), schema("bytes")
VARIABLE_DECIMAL = struct({"scale": required(INT), "value": required(BYTES)}, "io.debezium.data.VariableScaleDecimal")


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def unscaled(number: str) -> str:
    """A decimal's digits, such as "-1.50", in the wire form of a column with that many places."""
    sign, digits, _ = Decimal(number).as_tuple()
    whole = int("".join(map(str, digits))) * (-1 if sign else 1)
    return b64(whole.to_bytes(whole.bit_length() // 8 + 1, "big", signed=True))


def variable(number: str) -> Row:
    return {"scale": -int(Decimal(number).as_tuple().exponent), "value": unscaled(number)}


def with_schema(schema: Schema, payload: object) -> Row:
    return {"schema": schema, "payload": payload}


def python_value(connect: Schema, value: Any) -> Any:
    """A payload with its decimals and bytes decoded."""
    if value is None:
        return None
    match connect["type"]:
        case "struct":
            return {field["field"]: python_value(field, value[field["field"]]) for field in connect["fields"]}
        case "array":
            return [python_value(connect["items"], item) for item in value]
        case "bytes" if connect.get("name") == DECIMAL:
            digits = int.from_bytes(base64.b64decode(value), signed=True)
            return Decimal(f"{digits}E{-int(connect['parameters']['scale'])}")
        case "bytes":
            return base64.b64decode(value)
    return value
