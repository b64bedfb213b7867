"""Tables to Parquet, CSV or Avro and back, a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from ..tabular.spreadsheet import as_text, from_text
from .avro import avro_batches, avro_writer
from .layout import Encoding

_BATCH_ROWS = 20_000


@contextmanager
def table_writer(path: Path, schema: Any, encoding: Encoding) -> Iterator[Callable[[Any], None]]:
    """Create the file, which must not exist, and give a function that appends Arrow tables to it."""
    with path.open("xb") as file:
        if encoding == "parquet":
            with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
                yield writer.write_table
        elif encoding == "csv":
            with csv.CSVWriter(file, schema) as writer:
                yield lambda table: writer.write_table(_map_texts(table, as_text))
        else:
            with avro_writer(file, path.stem, schema) as write:
                yield write


def table_batches(path: Path, schema: Any, encoding: Encoding) -> Iterator[Any]:
    """The file's rows in Arrow batches, with the columns that it has and with instants as integers.

    `schema` gives a CSV file its types.
    """
    with path.open("rb") as file:
        if encoding == "parquet":
            batches = parquet.ParquetFile(file).iter_batches(_BATCH_ROWS)
        elif encoding == "csv":
            batches = _csv_batches(file, schema)
        else:
            batches = avro_batches(file)
        for batch in batches:
            fields = [
                field.with_type(pa.int64()) if pa.types.is_timestamp(field.type) else field
                for field in batch.schema
            ]
            yield batch.cast(pa.schema(fields))


def _csv_batches(file: BinaryIO, schema: Any) -> Iterator[Any]:
    """A CSV file's rows in Arrow batches. An empty cell is null, but `""` is an empty text."""
    reader = csv.open_csv(
        file,
        read_options=csv.ReadOptions(use_threads=False),
        parse_options=csv.ParseOptions(newlines_in_values=True),
        convert_options=csv.ConvertOptions(
            column_types=schema,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return (_map_texts(batch, from_text) for batch in reader)


def _map_texts(table: Any, change: Callable[[str], str]) -> Any:
    """The table with `change` applied to every text cell. It is called once for a column's equal texts."""
    for index, field in enumerate(table.schema):
        if field.type == pa.string():
            distinct = table[index].drop_null().unique()
            changed = pa.array(map(change, distinct.to_pylist()), pa.string())
            if changed != distinct:
                table = table.set_column(index, field, changed.take(pc.index_in(table[index], distinct)))
    return table
