"""A table's columns as text, numbers, flags or times."""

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
from .dates import Moments, day_readings, in_utc, split_moments

K = TypeVar("K")

_CELLS_AS_EVIDENCE = 2_000
_AS_ASCII = {0xA0: " "} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
"""No-break spaces and full-width letters."""


class Fault(NamedTuple):
    file: str
    row: int
    """As a spreadsheet numbers it. 0 for a fault of the whole file."""
    cause: str

    def __str__(self) -> str:
        return f"{self.cause} ({self.file}{f', row {self.row}' if self.row else ''})"


class Column(NamedTuple):
    values: Floats
    """NaN for a gap, and for a fault."""
    faults: list[Fault]

    def strict(self) -> Floats:
        if self.faults:
            more = f", and {len(self.faults) - 1:,} more like it" if len(self.faults) > 1 else ""
            raise InvalidInput("bad-cell", f"{self.faults[0]}{more}")
        return self.values


@dataclass
class Table:
    """Columns are asked for by name, whatever its letter case, spaces or underscores."""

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
        return Fault(self.file, int(self.rows[index]), cause)

    def coded(self, name: str, *, verbatim: bool = False) -> tuple[list[str | None], NDArray[np.int32]]:
        """The distinct texts, and each row's place among them. `verbatim` keeps `NA`, which may be sodium."""
        encoded = self._cells(name).cast(pa.string()).dictionary_encode("encode").combine_chunks()
        gaps = set() if verbatim else self._gaps()
        tidied = (text if text is None else _tidy(text) for text in encoded.dictionary.to_pylist())
        texts = [None if text is None or text.lower() in gaps else text for text in tidied]
        return texts, encoded.indices.to_numpy()

    def texts(self, name: str, *, verbatim: bool = False) -> list[str | None]:
        texts, codes = self.coded(name, verbatim=verbatim)
        return [texts[code] for code in codes.tolist()]

    def flags(self, name: str, words: Mapping[str, float] = FLAGS) -> Column:
        """1 for yes and 0 for no. `words` are in lower case."""
        texts, codes = self.coded(name)
        values = [words.get(text.lower(), nan) if text else nan for text in texts]
        return self._column(name, texts, codes, values, "is neither yes nor no")

    def numbers(self, name: str) -> Column:
        cells = self._cells(name)
        if cells.type == pa.float64() or pa.types.is_integer(cells.type):
            values = cells.to_numpy().astype(np.float64)
            codes = [n for word in self.dialect.missing for n in number_readings(word).values()]
            faults = [self.fault(i, f"{name} is infinite") for i in np.flatnonzero(np.isinf(values)).tolist()]
            return Column(np.where(np.isinf(values) | np.isin(values, codes), nan, values), faults)
        return self._written_numbers(name)

    def _written_numbers(self, name: str) -> Column:
        texts, codes = self.coded(name)
        readings = [number_readings(text) if text else {} for text in texts]
        mark = self.dialect.decimal if pa.types.is_dictionary(self._cells(name).type) else "."
        if mark is None and (unclear := _unclear(readings)) is not None:
            mark = self._decimal_mark(readings, texts[unclear] or "")
            if mark is None:
                either = " or ".join(f"{value:g}" for value in readings[unclear].values())
                cause = f"{name} {texts[unclear]!r} could be {either}"
                raise self._ambiguous(codes, unclear, cause, 'decimal = "." or decimal = ","')
        return self._column(name, texts, codes, _chosen(readings, mark), "is not a number")

    def times(self, name: str | tuple[str, str], zone: str | None, *, end_of_day: bool = False) -> Column:
        """Milliseconds in UTC. `zone` is for cells that give no offset. Two names are a date and a time.

        A date with no time is a fault, or with `end_of_day` the last moment by which it must have happened.
        """
        if isinstance(name, tuple):
            cells, name = self._date_with_time(*name), " and ".join(name)
        else:
            cells = self._cells(name)
        if pa.types.is_timestamp(cells.type) and cells.type.tz:
            exact = cells.cast(pa.timestamp("ms", "UTC"), safe=False).cast(pa.int64())
            return Column(exact.to_numpy().astype(np.float64), [])
        blocks = [split_moments(block.cast(pa.string())) for block in cells.chunks if len(block)]
        starts = self._day_starts(name, blocks)
        # A database writes a column of dates as so many midnights.
        only_dates = end_of_day and not any(
            np.nan_to_num(block.each(starts) % DAY + np.nan_to_num(block.clock)).any() for block in blocks
        )
        values, faults, first = np.empty(len(self)), [], 0
        gaps = self._gaps() | {""}
        for block in blocks:
            day = block.each(starts)
            bare = ~block.has_clock & (day % DAY == 0) | only_dates & (block.clock == 0)
            local = day + np.where(bare, DAY - 1, np.where(block.has_clock, block.clock, 0))
            utc = local - block.offset
            if (naive := np.isnan(utc) & ~np.isnan(local)).any():
                if zone is None:
                    fault = self.fault(first + int(naive.argmax()), f"{name} has no UTC offset")
                    raise InvalidInput("naive-time", f'{fault}: set timezone, such as "Europe/London"')
                utc[naive] = in_utc(local[naive], zone)
            given = np.array([text.lower() not in gaps for text in block.days], bool)[block.day_codes]
            utc[~given | (bare & (not end_of_day))] = nan
            for index in np.flatnonzero(given & np.isnan(utc)).tolist():
                cause = f"came twice or never in {zone}, as the clocks changed: give its UTC offset"
                if np.isnan(local[index]) or bare[index]:
                    cause = "has no time of day" if bare[index] else "is not a date and time"
                shown = _shown(str(cells[first + index].as_py()))
                faults.append(self.fault(first + index, f"{name} {shown} {cause}"))
            values[first : (first := first + len(utc))] = utc
        return Column(values, faults)

    def _day_starts(self, name: str, blocks: Sequence[Moments]) -> dict[str, float]:
        """When each day that is written in the column begins, on the local calendar."""
        days = list(dict.fromkeys(day for block in blocks for day in block.days))
        readings, order = [day_readings(day) for day in days], self.dialect.dates
        if order is None and (unclear := _unclear(readings)) is not None:
            order = self._date_order(readings)
            if order is None:
                codes = np.concatenate([b.each({day: n for n, day in enumerate(days)}) for b in blocks])
                cause = f"{name} {days[unclear]!r} could be day-first or month-first"
                raise self._ambiguous(codes, unclear, cause, 'dates = "day-first" or dates = "month-first"')
        return dict(zip(days, _chosen(readings, order), strict=True))

    def _cells(self, name: str) -> Any:
        found = [i for i, other in enumerate(self.names) if other == name] or [
            i for i, other in enumerate(self.names) if name_key(other) == name_key(name)
        ]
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
        days, clocks = (self._cells(name).cast(pa.string()) for name in (date, time))
        days = pc.replace_substring_regex(days, r"[T ]0?0:00(:00(\.0+)?)?$", "").fill_null("")
        gap = pc.is_in(pc.utf8_lower(clocks), pa.array(sorted(self._gaps())))
        return pc.binary_join_element_wise(days, pc.if_else(gap, None, clocks), " ")

    def _gaps(self) -> frozenset[str]:
        return MISSING | {word.lower() for word in self.dialect.missing}

    def _column(
        self, name: str, texts: list[str | None], codes: NDArray[np.int32], values: list[float], cause: str
    ) -> Column:
        distinct = np.array(values, np.float64)
        bad = np.isnan(distinct) & np.array([text is not None for text in texts], bool)
        faults = [
            self.fault(index, f"{name} {_shown(texts[codes[index]] or '')} {cause}")
            for index in np.flatnonzero(bad[codes]).tolist()
        ]
        return Column(distinct[codes], faults)

    def _ambiguous(self, codes: NDArray[Any], code: int, cause: str, setting: str) -> InvalidInput:
        return InvalidInput("ambiguous", f"{self.fault(int((codes == code).argmax()), cause)}: set {setting}")

    def _decimal_mark(self, readings: list[dict[DecimalMark, float]], unclear: str) -> DecimalMark | None:
        """The column's other cells settle it, or else the table's, unless the kind of file says otherwise."""
        shown = _only(readings) or _only(self._evidence(number_readings, r"^[\d ]*[.,][\d.,]+$"))
        if self.usual_mark == "." and "." in unclear:
            return None if "," in shown else "."
        return shown.pop() if len(shown) == 1 else None

    def _date_order(self, readings: list[dict[DateOrder, int]]) -> DateOrder | None:
        def day(cell: str) -> dict[DateOrder, int]:
            return day_readings(cell.split()[0])

        shown = _only(readings) or _only(self._evidence(day, r"^\d\d?[/.-]\d\d?[/.-]\d\d"))
        return shown.pop() if len(shown) == 1 else None

    def _evidence(self, read: Callable[[str], K], pattern: str) -> Iterator[K]:
        for cells in self.columns:
            if pa.types.is_dictionary(cells.type):
                texts = pa.chunked_array([block.dictionary for block in cells.chunks], pa.string())
                like = texts.filter(pc.match_substring_regex(texts, pattern)).unique()
                yield from map(read, like[:_CELLS_AS_EVIDENCE].to_pylist())


def _unclear(readings: Sequence[Mapping[K, float]]) -> int | None:
    return next((i for i, reading in enumerate(readings) if len(set(reading.values())) > 1), None)


def _only(readings: Iterable[Mapping[K, float]]) -> set[K]:
    """The ways shown by cells that can be read in one way only, as `72,5` can and `1,250` cannot."""
    return {way for reading in readings if len(reading) == 1 for way in reading}


def _chosen(readings: Sequence[Mapping[K, float]], way: K | None) -> list[float]:
    return [next(iter(r.values()), nan) if way is None else r.get(way, nan) for r in readings]


def _tidy(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFC", text).translate(_AS_ASCII)


def _shown(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}...")
