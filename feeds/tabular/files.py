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
from python_calamine import CalamineError, CalamineWorkbook

from ...schemas.record import InvalidInput
from .cells import Dialect, name_key
from .table import Fault, Table

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
HEADER_WITHIN_ROWS = 50
MAX_COLUMNS = 2_000
_BLOCK_ROWS = 32_000
"""So few that a block's distinct cells can be numbered in 16 bits."""
_BLOCK_CELLS = 200_000
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)

TextRow = Sequence[str]


def read_table(path: Path, expected: Iterable[str], dialect: Dialect | None = None) -> Table:
    """The header is the row that holds most of the `expected` column names, so a title may precede it."""
    dialect, keys = dialect or Dialect(), {name_key(name): name for name in expected}
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _read_parquet(path, dialect)
        return (_read_workbook if path.suffix.lower() in WORKBOOKS else _read_text)(path, keys, dialect)
    except UnicodeError:
        advice = 'save it as UTF-8, or set encoding, such as "cp1252" or "utf-16"'
        raise InvalidInput("bad-table", f"{path} is not {dialect.encoding} text: {advice}") from None
    except (CalamineError, pa.ArrowException, gzip.BadGzipFile, zlib.error, EOFError, LookupError) as error:
        raise InvalidInput("bad-table", f"{path} cannot be read: {error}") from None


def _read_parquet(path: Path, dialect: Dialect) -> Table:
    def stored(cells: Any) -> Any:
        cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
        is_text = cells.type in (pa.string(), pa.large_string(), pa.null())
        return _packed(cells.cast(pa.string())) if is_text else cells

    with pq.ParquetFile(path) as file:
        empty = pa.RecordBatch.from_pylist([], file.schema_arrow)
        blocks = [list(map(stored, b.columns)) for b in chain([empty], file.iter_batches(_BLOCK_ROWS))]
        rows = np.arange(1, file.metadata.num_rows + 1)
    return Table(str(path), empty.column_names, _columns(blocks), rows, dialect)


def _read_workbook(path: Path, keys: dict[str, str], dialect: Dialect) -> Table:
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    names = [n for n in book.sheet_names if dialect.sheet is None or name_key(n) == name_key(dialect.sheet)]
    if not names:
        raise InvalidInput("bad-table", f"{path} has no sheet {dialect.sheet!r}, only {book.sheet_names}")
    sheets = {
        n: _sheet_rows(book.get_sheet_by_name(n, load_merged_cells=False).to_python(False)) for n in names
    }
    fits = {name: _header(rows, keys)[0] for name, rows in sheets.items()}
    best = [name for name in names if fits[name] == max(fits.values())]
    if len(best) > 1 and fits[best[0]]:
        raise InvalidInput("ambiguous", f"{path} has these columns in the sheets {best}: set sheet")
    return _table(str(path), iter(sheets[best[0]]), keys, dialect)


def _sheet_rows(cells: list[list[Any]]) -> list[TextRow]:
    # A workbook does not tell midnight from a bare date, so the rest of the column does.
    timed = [any(isinstance(cell, datetime) for cell in column) for column in zip(*cells, strict=True)]

    def text(cell: Any, has_times: bool) -> str:
        if isinstance(cell, float):
            return f"{cell:.15g}"
        return f"{cell} 00:00" if has_times and type(cell) is date else str(cell)

    return [list(map(text, row, timed)) for row in cells]


def _read_text(path: Path, keys: dict[str, str], dialect: Dialect) -> Table:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=dialect.encoding, newline="") as file:
        head = list(islice(file, HEADER_WITHIN_ROWS))

        def fit(separator: str) -> int:
            return _header([line.split(separator) for line in head], keys)[0]

        separator = max(",;\t|", key=fit)
        table = _table(str(path), _records(path, chain(head, file), separator), keys, dialect)
    table.usual_mark = None if separator == ";" else "."
    return table


def _records(path: Path, lines: Iterable[str], separator: str) -> Iterator[TextRow]:
    # Strictly, because a quote left open would swallow the rows after it without a word.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from reader
    except csv.Error as error:
        cause = f"{path} cannot be read at line {reader.line_num} ({error}): is a quote left open before it?"
        raise InvalidInput("bad-table", cause) from None


def _header(rows: Sequence[TextRow], keys: dict[str, str]) -> tuple[int, int]:
    """How many of the expected names the best row holds, and its index."""
    found = [len(keys.keys() & map(name_key, row[:MAX_COLUMNS])) for row in rows[:HEADER_WITHIN_ROWS]] or [0]
    return max(found), found.index(max(found))


def _table(file: str, records: Iterator[TextRow], keys: dict[str, str], dialect: Dialect) -> Table:
    head = list(islice(records, HEADER_WITHIN_ROWS))
    found, index = _header(head, keys)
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

    first, width, count, skipped = index + 2, len(names), 0, []
    blocks, rows = [[_packed(pa.array([], pa.string()))] * width], [np.empty(0, np.int64)]
    records = chain(head[index + 1 :], records)
    while block := list(islice(records, min(_BLOCK_ROWS, _BLOCK_CELLS // width))):
        if max(map(len, block)) > width:
            for at, row in enumerate(block):
                if "".join(row[width:]).strip():
                    cause = f"the row has more cells than the header's {width}: is a separator not in quotes?"
                    skipped.append(Fault(file, first + count + at, cause))
                    block[at] = ()
        padded = pc.list_slice(pa.array(block, pa.list_(pa.string())), 0, width, return_fixed_size_list=True)
        packed = [_packed(padded.values[column::width]) for column in range(width)]
        kept = np.logical_or.reduce([cells.is_valid().to_numpy(zero_copy_only=False) for cells in packed])
        blocks.append([cells.filter(kept) for cells in packed])
        rows.append(first + count + np.flatnonzero(kept))
        count += len(block)
    columns, numbers = _columns(blocks), np.concatenate(rows)

    if len(numbers):
        words = [text for column in columns if (text := column[-1].as_py()) and not text[-1].isdigit()]
        if len(words) == 1 and _TOTAL.fullmatch(words[0]):
            skipped.append(Fault(file, int(numbers[-1]), "the row holds totals"))
            columns, numbers = [column[:-1] for column in columns], numbers[:-1]
    return Table(file, names, columns, numbers, dialect, skipped=skipped)


def _columns(blocks: list[list[Any]]) -> list[Any]:
    return [pa.chunked_array(pieces) for pieces in zip(*blocks, strict=True)]


def _packed(cells: Any) -> Any:
    """One block of a column, trimmed, with each distinct text held once and null for an empty cell."""
    coded = cells.dictionary_encode()
    texts = pc.utf8_trim(coded.dictionary, " \t\r\n\0\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}")
    places = pa.array(np.arange(len(texts), dtype=np.int16), mask=np.array(pc.equal(texts, "")))
    return pa.DictionaryArray.from_arrays(places.take(coded.indices), texts)
