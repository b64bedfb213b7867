"""From a file to a table: finding the sheet, the separator and the header."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from python_calamine import CalamineError, CalamineWorkbook

from ...schemas.record import InvalidInput
from .cells import Dialect, name_key
from .table import Fault, Table

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
HEADER_WITHIN_ROWS = 50
MAX_COLUMNS = 2_000
_BLOCK_ROWS = 32_000
"""The most rows in a block: so few that its distinct cells can be numbered in 16 bits."""
_BLOCK_CELLS = 200_000
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)

TextRow = Sequence[str]


def read_table(path: Path, expected: Iterable[str], dialect: Dialect | None = None) -> Table:
    """The table in a Parquet file, a workbook, or delimited text that may be gzipped. The suffix says which.

    The header is the row that holds most of the `expected` column names, so a title may precede it.
    """
    dialect = dialect or Dialect()
    keys = {name_key(name): name for name in expected}
    suffix = path.suffix.lower()
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path, dialect)
        if suffix in WORKBOOKS:
            return _read_workbook(path, keys, dialect)
        return _read_text(path, keys, dialect)
    except UnicodeError:
        advice = 'save it as UTF-8, or set encoding, such as "cp1252" or "utf-16"'
        raise InvalidInput("bad-table", f"{path} is not {dialect.encoding} text: {advice}") from None
    except (CalamineError, pa.ArrowException, gzip.BadGzipFile, zlib.error, EOFError, LookupError) as error:
        raise InvalidInput("bad-table", f"{path} cannot be read: {error}") from None


def _read_parquet(path: Path, dialect: Dialect) -> Table:
    """A Parquet file's table. Text is packed as from any other file, and other columns keep their types."""

    def stored(cells: Any) -> Any:
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        is_text = cells.type in (pa.string(), pa.large_string(), pa.null())
        return _packed(cells.cast(pa.string())) if is_text else cells

    with pq.ParquetFile(path) as file:
        # An empty block gives each column its type, even in a file with no rows.
        empty = pa.RecordBatch.from_pylist([], file.schema_arrow)
        batches = chain([empty], file.iter_batches(_BLOCK_ROWS))
        blocks = [[stored(cells) for cells in batch.columns] for batch in batches]
        rows = np.arange(1, file.metadata.num_rows + 1)
    return Table(
        file=str(path), names=empty.column_names, columns=_columns(blocks), rows=rows, dialect=dialect
    )


def _read_workbook(path: Path, keys: dict[str, str], dialect: Dialect) -> Table:
    """The table on the sheet that the dialect names, or else on the one with most of the expected columns."""
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    names = book.sheet_names
    if dialect.sheet is not None:
        names = [name for name in names if name_key(name) == name_key(dialect.sheet)]
    if not names:
        raise InvalidInput("bad-table", f"{path} has no sheet {dialect.sheet!r}, only {book.sheet_names}")
    sheets = {
        name: _sheet_rows(book.get_sheet_by_name(name, load_merged_cells=False).to_python(False))
        for name in names
    }
    fits = {name: _find_header(rows, keys)[0] for name, rows in sheets.items()}
    best = [name for name in names if fits[name] == max(fits.values())]
    if len(best) > 1 and fits[best[0]]:
        raise InvalidInput("ambiguous", f"{path} has these columns in the sheets {best}: set sheet")
    return _table(str(path), iter(sheets[best[0]]), keys, dialect)


def _sheet_rows(cells: list[list[Any]]) -> list[TextRow]:
    """A sheet's typed cells as text, so that they are read as a CSV file's are."""
    # A workbook does not tell midnight from a bare date, so the rest of the column does.
    timed = [any(isinstance(cell, datetime) for cell in column) for column in zip(*cells, strict=True)]

    def text(cell: Any, has_times: bool) -> str:
        if isinstance(cell, float):
            return f"{cell:.15g}"
        return f"{cell} 00:00" if has_times and type(cell) is date else str(cell)

    return [list(map(text, row, timed)) for row in cells]


def _read_text(path: Path, keys: dict[str, str], dialect: Dialect) -> Table:
    """The table in a text file, split at the separator that brings out most of the expected columns."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=dialect.encoding, newline="") as file:
        head = list(islice(file, HEADER_WITHIN_ROWS))

        def fit(separator: str) -> int:
            return _find_header([line.split(separator) for line in head], keys)[0]

        separator = max(",;\t|", key=fit)
        table = _table(str(path), _records(path, chain(head, file), separator), keys, dialect)
    table.usual_mark = None if separator == ";" else "."
    return table


def _records(path: Path, lines: Iterable[str], separator: str) -> Iterator[TextRow]:
    """The lines split into cells."""
    # Strictly, because a quote left open would swallow the rows after it without a word.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from reader
    except csv.Error as error:
        cause = f"{path} cannot be read at line {reader.line_num} ({error}): is a quote left open before it?"
        raise InvalidInput("bad-table", cause) from None


def _find_header(rows: Sequence[TextRow], keys: dict[str, str]) -> tuple[int, int]:
    """How many of the expected names the best row holds, and its index."""
    found = [len(keys.keys() & map(name_key, row[:MAX_COLUMNS])) for row in rows[:HEADER_WITHIN_ROWS]]
    if not found:
        return 0, 0
    most = max(found)
    return most, found.index(most)


def _table(file: str, records: Iterator[TextRow], keys: dict[str, str], dialect: Dialect) -> Table:
    """The table in rows of text, without what is above its header or a last row of totals."""
    head = list(islice(records, HEADER_WITHIN_ROWS))
    names, header_index = _header(file, head, keys)
    body = chain(head[header_index + 1 :], records)
    columns, rows, skipped = _read_body(file, body, width=len(names), first_row=header_index + 2)
    if len(rows) and _ends_in_totals(columns):
        skipped.append(Fault(file, int(rows[-1]), "the row holds totals"))
        columns = [column[:-1] for column in columns]
        rows = rows[:-1]
    return Table(file=file, names=names, columns=columns, rows=rows, dialect=dialect, skipped=skipped)


def _header(file: str, head: Sequence[TextRow], keys: dict[str, str]) -> tuple[list[str], int]:
    """The column names, and the index of their row. A file with no header in its `head` is refused."""
    found, index = _find_header(head, keys)
    if not any(map(any, head)):
        raise InvalidInput("bad-table", f"{file} is empty")
    if not found:
        wanted = ", ".join(map(repr, islice(keys.values(), 8)))
        raise InvalidInput("bad-table", f"{file} has no header row with any of the columns {wanted}")
    names = [name.strip() for name in head[index]]
    while not names[-1]:
        names.pop()
    if len(names) > MAX_COLUMNS:
        raise InvalidInput("too-large", f"{file} has more than {MAX_COLUMNS:,} columns")
    return names, index


def _read_body(
    file: str, records: Iterator[TextRow], width: int, first_row: int
) -> tuple[list[Any], NDArray[np.int64], list[Fault]]:
    """The columns below the header, each record's row number, and a fault for each row that is too wide.

    A short row is padded with gaps, and an empty one is dropped.
    """
    blocks = [[_packed(pa.array([], pa.string()))] * width]
    rows = [np.empty(0, np.int64)]
    skipped = []
    block_rows = min(_BLOCK_ROWS, _BLOCK_CELLS // width)
    while block := list(islice(records, block_rows)):
        if max(map(len, block)) > width:
            for index, row in enumerate(block):
                if "".join(row[width:]).strip():
                    cause = f"the row has more cells than the header's {width}: is a separator not in quotes?"
                    skipped.append(Fault(file, first_row + index, cause))
                    block[index] = ()
        padded = pc.list_slice(pa.array(block, pa.list_(pa.string())), 0, width, return_fixed_size_list=True)
        packed = [_packed(padded.values[column::width]) for column in range(width)]
        kept = np.logical_or.reduce([cells.is_valid().to_numpy(zero_copy_only=False) for cells in packed])
        blocks.append([cells.filter(kept) for cells in packed])
        rows.append(first_row + np.flatnonzero(kept))
        first_row += len(block)
    return _columns(blocks), np.concatenate(rows), skipped


def _ends_in_totals(columns: list[Any]) -> bool:
    """Whether the last row holds a word such as `Total`, and nothing else but numbers."""
    last_row = [column[-1].as_py() for column in columns]
    words = [text for text in last_row if text and not text[-1].isdigit()]
    return len(words) == 1 and _TOTAL.fullmatch(words[0]) is not None


def _columns(blocks: list[list[Any]]) -> list[Any]:
    """Whole columns, from blocks that each hold a piece of every column."""
    return [pa.chunked_array(pieces) for pieces in zip(*blocks, strict=True)]


def _packed(cells: Any) -> Any:
    """One block of a column, trimmed, with each distinct text held once and null for an empty cell."""
    coded = cells.dictionary_encode()
    texts = pc.utf8_trim(coded.dictionary, " \t\r\n\0\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}")
    places = pa.array(np.arange(len(texts), dtype=np.int16), mask=np.array(pc.equal(texts, "")))
    return pa.DictionaryArray.from_arrays(places.take(coded.indices), texts)
