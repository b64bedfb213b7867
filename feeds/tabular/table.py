"""A table's columns as text, numbers, flags or times.

A cell's *readings* are what it would mean under each convention that fits it. `1,250` has one for each
decimal mark, and `03/04/2024` one for each order of day and month. Where they differ, the dialect or the
other cells must settle the convention.
"""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import nan
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...models.inputs import Floats
from ...schemas.record import DAY, InvalidInput
from .cells import FLAGS, MISSING, DateOrder, DecimalMark, Dialect, name_key, number_readings
from .dates import TimestampParts, day_readings, in_utc, split_timestamps

K = TypeVar("K")

_CELLS_AS_EVIDENCE = 2_000
_AS_ASCII = {0xA0: " "} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
"""No-break spaces and full-width letters."""


class Fault(NamedTuple):
    """Why a cell, a row or a file could not be used, and where to find it."""

    file: str
    row: int
    """As a spreadsheet numbers it. 0 for a fault of the whole file."""
    cause: str

    def __str__(self) -> str:
        where = f"{self.file}, row {self.row}" if self.row else self.file
        return f"{self.cause} ({where})"


class Column(NamedTuple):
    """A column read as numbers, flags or times, with a fault for each cell that could not be read."""

    values: Floats
    """NaN for a gap, and for a fault."""
    faults: list[Fault]

    def strict(self) -> Floats:
        """The values, if every cell could be read. Otherwise the first fault is raised as `InvalidInput`."""
        if self.faults:
            more = f", and {len(self.faults) - 1:,} more like it" if len(self.faults) > 1 else ""
            raise InvalidInput("bad-cell", f"{self.faults[0]}{more}")
        return self.values


@dataclass
class Table:
    """The records of one file, read a column at a time.

    Columns are asked for by name, whatever its letter case, spaces or underscores.
    """

    file: str
    names: Sequence[str]
    columns: Sequence[Any]
    """Arrow arrays in blocks: dictionary-encoded text with null for an empty cell, or Parquet's own types."""
    rows: NDArray[np.int64]
    """Each record's row number."""
    dialect: Dialect
    usual_mark: DecimalMark | None = "."
    """The decimal mark that goes with this kind of file, if one does."""
    skipped: list[Fault] = field(default_factory=list)
    """Rows that are not records: a row of totals, or one with more cells than the header."""

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: str) -> bool:
        return name_key(name) in map(name_key, self.names)

    def fault(self, index: int, cause: str) -> Fault:
        """A fault in the record at this index, under the row number that the user sees."""
        return Fault(self.file, int(self.rows[index]), cause)

    def coded(self, name: str, *, verbatim: bool = False) -> tuple[list[str | None], NDArray[np.int32]]:
        """The distinct texts, and each row's place among them. `verbatim` keeps `NA`, which may be sodium."""
        encoded = self._cells(name).cast(pa.string()).dictionary_encode("encode").combine_chunks()
        gaps = set() if verbatim else self._gaps()
        distinct = (text if text is None else _normalised(text) for text in encoded.dictionary.to_pylist())
        texts = [None if text is None or text.lower() in gaps else text for text in distinct]
        return texts, encoded.indices.to_numpy()

    def texts(self, name: str, *, verbatim: bool = False) -> list[str | None]:
        """Each row's text, None for a gap. `verbatim` is as for `coded`."""
        texts, codes = self.coded(name, verbatim=verbatim)
        return [texts[code] for code in codes.tolist()]

    def flags(self, name: str, words: Mapping[str, float] = FLAGS) -> Column:
        """The column as 1 for yes and 0 for no. `words` are in lower case."""
        texts, codes = self.coded(name)
        values = [words.get(text.lower(), nan) if text else nan for text in texts]
        return self._column(name, texts, codes, values, "is neither yes nor no")

    def numbers(self, name: str) -> Column:
        """The column as numbers, whether the file holds it typed or as text."""
        cells = self._cells(name)
        if cells.type == pa.float64() or pa.types.is_integer(cells.type):
            return self._typed_numbers(name, cells)
        return self._written_numbers(name)

    def _typed_numbers(self, name: str, cells: Any) -> Column:
        """Parquet's own numbers. The dialect's codes for no value are gaps, and an infinity is a fault."""
        values = cells.to_numpy().astype(np.float64)
        gap_codes = [code for word in self.dialect.missing for code in number_readings(word).values()]
        infinite = np.isinf(values)
        faults = [self.fault(index, f"{name} is infinite") for index in np.flatnonzero(infinite).tolist()]
        return Column(np.where(infinite | np.isin(values, gap_codes), nan, values), faults)

    def _written_numbers(self, name: str) -> Column:
        """Numbers from text. The file is refused if the decimal mark matters and nothing settles it."""
        texts, codes = self.coded(name)
        readings = [number_readings(text) if text else {} for text in texts]
        mark = self.dialect.decimal if pa.types.is_dictionary(self._cells(name).type) else "."
        unclear = _first_unclear(readings) if mark is None else None
        if unclear is not None:
            mark = self._decimal_mark(readings, texts[unclear] or "")
            if mark is None:
                either = " or ".join(f"{value:g}" for value in readings[unclear].values())
                cause = f"{name} {texts[unclear]!r} could be {either}"
                raise self._ambiguous(codes, unclear, cause, 'decimal = "." or decimal = ","')
        return self._column(name, texts, codes, _values_under(mark, readings), "is not a number")

    def times(self, name: str | tuple[str, str], zone: str | None, *, end_of_day: bool = False) -> Column:
        """The column as milliseconds in UTC.

        `zone` is for cells that give no offset. Two names are a date and a time. A date with no time is a
        fault, or with `end_of_day` the last moment by which it must have happened.
        """
        if isinstance(name, tuple):
            cells = self._date_with_time(*name)
            name = " and ".join(name)
        else:
            cells = self._cells(name)
        if pa.types.is_timestamp(cells.type) and cells.type.tz:
            exact = cells.cast(pa.timestamp("ms", "UTC"), safe=False).cast(pa.int64())
            return Column(exact.to_numpy().astype(np.float64), [])
        return self._written_times(name, cells, zone, end_of_day=end_of_day)

    def _written_times(self, name: str, cells: Any, zone: str | None, *, end_of_day: bool) -> Column:
        """`times` for cells that have to be read as text, a block at a time."""
        blocks = [split_timestamps(block.cast(pa.string())) for block in cells.chunks if len(block)]
        starts = self._day_starts(name, blocks)
        # A database writes a column of dates as so many midnights.
        only_dates = end_of_day and _all_at_midnight(blocks, starts)
        gaps = self._gaps() | {""}
        values = np.empty(len(self))
        faults = []
        first = 0
        for block in blocks:
            local, date_only = _local_times(block, starts, only_dates=only_dates)
            utc = local - block.offset
            naive = np.isnan(utc) & ~np.isnan(local)
            if naive.any():
                if zone is None:
                    fault = self.fault(first + int(naive.argmax()), f"{name} has no UTC offset")
                    raise InvalidInput("naive-time", f'{fault}: set timezone, such as "Europe/London"')
                utc[naive] = in_utc(local[naive], zone)
            given = np.array([text.lower() not in gaps for text in block.days], bool)[block.day_codes]
            utc[~given] = nan
            if not end_of_day:
                utc[date_only] = nan
            for index in np.flatnonzero(given & np.isnan(utc)).tolist():
                if date_only[index]:
                    cause = "has no time of day"
                elif np.isnan(local[index]):
                    cause = "is not a date and time"
                else:
                    cause = f"came twice or never in {zone}, as the clocks changed: give its UTC offset"
                shown = _shown(str(cells[first + index].as_py()))
                faults.append(self.fault(first + index, f"{name} {shown} {cause}"))
            values[first : first + len(utc)] = utc
            first += len(utc)
        return Column(values, faults)

    def _day_starts(self, name: str, blocks: Sequence[TimestampParts]) -> dict[str, float]:
        """When each day that is written in the column begins, on the local calendar."""
        days = list(dict.fromkeys(day for block in blocks for day in block.days))
        readings = [day_readings(day) for day in days]
        order = self.dialect.dates
        unclear = _first_unclear(readings) if order is None else None
        if unclear is not None:
            order = self._date_order(readings)
            if order is None:
                day_codes = {day: code for code, day in enumerate(days)}
                codes = np.concatenate([block.per_cell(day_codes) for block in blocks])
                cause = f"{name} {days[unclear]!r} could be day-first or month-first"
                raise self._ambiguous(codes, unclear, cause, 'dates = "day-first" or dates = "month-first"')
        return dict(zip(days, _values_under(order, readings), strict=True))

    def _cells(self, name: str) -> Any:
        """The Arrow array of the one column with this name. An exact spelling wins over a loose one."""
        found = [index for index, other in enumerate(self.names) if other == name]
        if not found:
            found = [index for index, other in enumerate(self.names) if name_key(other) == name_key(name)]
        if len(found) > 1:
            raise InvalidInput("bad-table", f"{self.file} has {len(found)} columns named {name!r}")
        if not found:
            names = ", ".join(_shown(other) for other in self.names[:100] if other)
            raise InvalidInput("bad-table", f"{self.file} has no column {name!r}, only {names}")
        cells = self.columns[found[0]]
        if pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
            raise InvalidInput("bad-table", f"{self.file} holds {cells.type} in {name!r}, not single values")
        return cells

    def _date_with_time(self, date: str, time: str) -> Any:
        """A column of dates and a column of times as one of text. A midnight after a date is dropped."""
        days = self._cells(date).cast(pa.string())
        clocks = self._cells(time).cast(pa.string())
        days = pc.replace_substring_regex(days, r"[T ]0?0:00(:00(\.0+)?)?$", "").fill_null("")
        gap = pc.is_in(pc.utf8_lower(clocks), pa.array(sorted(self._gaps())))
        return pc.binary_join_element_wise(days, pc.if_else(gap, None, clocks), " ")

    def _gaps(self) -> frozenset[str]:
        """The words that mean no value, in lower case."""
        return MISSING | {word.lower() for word in self.dialect.missing}

    def _column(
        self, name: str, texts: list[str | None], codes: NDArray[np.int32], values: list[float], cause: str
    ) -> Column:
        """Give each row the value of its distinct text. A text whose value is NaN is a fault."""
        distinct = np.array(values, np.float64)
        bad = np.isnan(distinct) & np.array([text is not None for text in texts], bool)
        faults = [
            self.fault(index, f"{name} {_shown(texts[codes[index]] or '')} {cause}")
            for index in np.flatnonzero(bad[codes]).tolist()
        ]
        return Column(distinct[codes], faults)

    def _ambiguous(self, codes: NDArray[Any], code: int, cause: str, setting: str) -> InvalidInput:
        """The error for a text that could mean two things. It names its first row, and what to set."""
        fault = self.fault(int((codes == code).argmax()), cause)
        return InvalidInput("ambiguous", f"{fault}: set {setting}")

    def _decimal_mark(self, readings: list[dict[DecimalMark, float]], unclear: str) -> DecimalMark | None:
        """The decimal mark of a column that holds the `unclear` text, or None if nothing settles it.

        The column's other cells settle it, or else the table's, unless the kind of file says otherwise.
        """
        shown = _conventions_shown(readings)
        if not shown:
            shown = _conventions_shown(self._evidence(number_readings, r"^[\d ]*[.,][\d.,]+$"))
        if self.usual_mark == "." and "." in unclear:
            return None if "," in shown else "."
        return shown.pop() if len(shown) == 1 else None

    def _date_order(self, readings: list[dict[DateOrder, int]]) -> DateOrder | None:
        """The order that the column's dates show, or else the table's. None if they show both, or neither."""

        def day(cell: str) -> dict[DateOrder, int]:
            return day_readings(cell.split()[0])

        shown = _conventions_shown(readings)
        if not shown:
            shown = _conventions_shown(self._evidence(day, r"^\d\d?[/.-]\d\d?[/.-]\d\d"))
        return shown.pop() if len(shown) == 1 else None

    def _evidence(self, read: Callable[[str], K], pattern: str) -> Iterator[K]:
        """What `read` makes of the texts that match the pattern, up to a limit from each column."""
        for cells in self.columns:
            if pa.types.is_dictionary(cells.type):
                texts = pa.chunked_array([block.dictionary for block in cells.chunks], pa.string())
                like = texts.filter(pc.match_substring_regex(texts, pattern)).unique()
                yield from map(read, like[:_CELLS_AS_EVIDENCE].to_pylist())


def _all_at_midnight(blocks: Sequence[TimestampParts], starts: Mapping[str, float]) -> bool:
    """Whether no cell has a time of day other than midnight."""
    for block in blocks:
        since_midnight = block.per_cell(starts) % DAY + np.nan_to_num(block.clock)
        if np.nan_to_num(since_midnight).any():
            return False
    return True


def _local_times(
    block: TimestampParts, starts: Mapping[str, float], *, only_dates: bool
) -> tuple[Floats, NDArray[np.bool_]]:
    """Each cell's time on the local clock, and whether it is a date alone, which reads as its last moment.

    With `only_dates`, a written midnight counts as a date alone too.
    """
    day = block.per_cell(starts)
    date_only = ~block.has_clock & (day % DAY == 0)
    if only_dates:
        date_only |= block.clock == 0
    clock = np.where(block.has_clock, block.clock, 0)
    return day + np.where(date_only, DAY - 1, clock), date_only


def _first_unclear(readings: Sequence[Mapping[K, float]]) -> int | None:
    """The index of the first text whose value depends on the convention, if there is one."""
    return next((index for index, reading in enumerate(readings) if len(set(reading.values())) > 1), None)


def _conventions_shown(readings: Iterable[Mapping[K, float]]) -> set[K]:
    """The conventions shown by cells that can be read in one way only, as `72,5` can and `1,250` cannot."""
    return {convention for reading in readings if len(reading) == 1 for convention in reading}


def _values_under(convention: K | None, readings: Sequence[Mapping[K, float]]) -> list[float]:
    """Each text's value under a convention, NaN if it has none. With no convention, any reading will do."""
    if convention is None:
        return [next(iter(reading.values()), nan) for reading in readings]
    return [reading.get(convention, nan) for reading in readings]


def _normalised(text: str) -> str:
    """The text with its accents composed, and with plain spaces and letters for no-break and wide ones."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).translate(_AS_ASCII)


def _shown(text: str) -> str:
    """The text as a message quotes it, cut short if it is long."""
    return repr(text if len(text) <= 40 else f"{text[:40]}...")
