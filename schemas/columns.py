"""Decoding many messages at once into Arrow columns, about forty times as fast as one by one."""

import json
import secrets
from collections.abc import Sequence
from functools import cache
from io import BytesIO

import fastavro
import pyarrow as pa
import pyruhvro

from . import wire
from .record import InvalidInput, Record

# A last field that no sender can know shows that each record ended exactly where its message did.
_END = "end_of_message"
_END_VALUE = secrets.randbits(62)
_end_bytes = BytesIO()
fastavro.schemaless_writer(_end_bytes, "long", _END_VALUE)


@cache
def _schema(kind: type[Record]) -> str:
    """The record's current schema as JSON, with the end marker as one more field."""
    schema = json.loads(fastavro.schema.to_parsing_canonical_form(wire.current_schema(kind)))
    schema["fields"].append({"name": _END, "type": "long"})
    return json.dumps(schema)


@cache
def column_types(kind: type[Record]) -> pa.Schema:
    """The Arrow schema of the batches that `decode_columns` returns for this kind of record."""
    return pyruhvro.deserialize_array([], _schema(kind)).drop_columns(_END).schema


def decode_columns(
    messages: Sequence[bytes], kind: type[Record], framing: wire.Framing = wire.SINGLE_OBJECT
) -> pa.RecordBatch | None:
    """Decode the messages into one batch, with a row for each.

    None unless all are sound and under the current schema. `wire` then tells which is which, and why.
    """
    try:
        resolution, body = framing.split(messages[0])
        header = messages[0].removesuffix(body)
        header_bytes = len(header)
        end = _end_bytes.getvalue()
        bodies = [message[header_bytes:] + end for message in messages if message.startswith(header)]
        is_current = resolution.kind is kind and not resolution.reader and not resolution.convert
        if not is_current or len(bodies) < len(messages):
            return None
        columns = pyruhvro.deserialize_array(bodies, _schema(kind))
        columns.validate(full=True)  # that text is UTF-8
    except (InvalidInput, ValueError):
        return None
    ended_in_place = (columns[_END].to_numpy() == _END_VALUE).all()
    return columns.drop_columns(_END) if ended_in_place else None
