"""Tables to Parquet, CSV or Avro and back, a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from ..tabular.spreadsheet import as_text, from_text
from .avro import avro_batches, avro_writer
from .layout import Encoding

_BATCH_ROWS = 20_000


@contextmanager
def table_writer(path: Path, schema: Any, encoding: Encoding) -> Iterator[Callable[[Any], None]]:
    with path.open("xb") as file:
        if encoding == "parquet":
            with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
                yield writer.write_table
        elif encoding == "csv":
            with csv.CSVWriter(file, schema) as writer:
                yield lambda table: writer.write_table(_each_text(table, as_text))
        else:
            with avro_writer(file, path.stem, schema) as write:
                yield write


def table_batches(path: Path, schema: Any, encoding: Encoding) -> Iterator[Any]:
    """The columns that the file has, with instants as integers. `schema` gives a CSV file its types."""
    with path.open("rb") as file:
        if encoding == "parquet":
            batches = parquet.ParquetFile(file).iter_batches(_BATCH_ROWS)
        elif encoding == "csv":
            cells = csv.ConvertOptions(
                column_types=schema,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            )
            lines = csv.ParseOptions(newlines_in_values=True)
            read = csv.open_csv(file, csv.ReadOptions(use_threads=False), lines, cells)
            batches = (_each_text(batch, from_text) for batch in read)
        else:
            batches = avro_batches(file)
        for batch in batches:
            fields = [f.with_type(pa.int64()) if pa.types.is_timestamp(f.type) else f for f in batch.schema]
            yield batch.cast(pa.schema(fields))


def _each_text(table: Any, change: Callable[[str], str]) -> Any:
    for index, field in enumerate(table.schema):
        if field.type == pa.string():
            distinct = table[index].drop_null().unique()
            changed = pa.array(map(change, distinct.to_pylist()), pa.string())
            if changed != distinct:
                table = table.set_column(index, field, changed.take(pc.index_in(table[index], distinct)))
    return table
