"""Avro container files, a block of rows at a time: fastavro frames the blocks, and pyruhvro fills them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from types import SimpleNamespace
from typing import Any, BinaryIO

import fastavro
import pyarrow as pa
import pyruhvro
from fastavro.write import Writer

from .layout import INSTANT

_BLOCK_ROWS = 20_000
_TYPES = {
    pa.string(): "string", pa.int64(): "long", pa.float32(): "float", pa.float64(): "double",
    pa.bool_(): "boolean", INSTANT: {"type": "long", "logicalType": "timestamp-millis"},
}  # fmt: skip


@contextmanager
def avro_writer(file: BinaryIO, name: str, schema: Any) -> Iterator[Callable[[Any], None]]:
    """Give a function that appends Arrow tables of this `schema` to the file, as records called `name`."""
    record = _record_schema(name, schema)
    record_json = json.dumps(record)
    writer: Any = Writer(file, record, codec="deflate")

    def write(table: Any) -> None:
        for batch in table.cast(pyruhvro.avro_to_arrow_schema(record_json)).to_batches(_BLOCK_ROWS):
            if len(batch):
                (rows,) = pyruhvro.serialize_record_batch(batch, record_json, 1)
                body = BytesIO(b"".join(rows.to_pylist()))
                writer.write_block(SimpleNamespace(num_records=len(batch), bytes_=body))

    yield write
    writer.flush()


def avro_batches(file: BinaryIO) -> Iterator[Any]:
    """Each block of a container file, under the schema that the file was written with."""
    blocks: Any = fastavro.block_reader(file)
    # A block does not say where its rows end. With their count before it and 0 after, it is an Avro array.
    rows = {"name": "rows", "type": {"type": "array", "items": json.loads(blocks.metadata["avro.schema"])}}
    as_array = json.dumps({"type": "record", "name": "block", "fields": [rows]})
    for block in blocks:
        count = BytesIO()
        fastavro.schemaless_writer(count, "long", block.num_records)
        decoded = pyruhvro.deserialize_array([count.getvalue() + block.bytes_.getvalue() + b"\0"], as_array)
        yield pa.RecordBatch.from_struct_array(decoded["rows"].flatten())


def _record_schema(name: str, schema: Any) -> dict[str, Any]:
    """The Avro schema of a row of this Arrow schema. Any field may be null."""
    fields = [{"name": field.name, "type": ["null", _TYPES[field.type]]} for field in schema]
    return {"type": "record", "name": name, "fields": fields}
