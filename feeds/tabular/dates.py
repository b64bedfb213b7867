"""How dates and times are spelled. Each distinct day is read in Python, and the rest a column at a time."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...models.inputs import Floats
from ...schemas.record import DAY, HOUR, MINUTE, SECOND, instant
from .cells import DateOrder

# A timestamp is cut at its first colon. Each side then has few spellings, however many cells there are.
_UP_TO_HOUR = r"^(?P<day>.+?)(?:T|,? +)(?P<hour>\d\d?)$"
_FROM_MINUTE = (
    r"^(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>(?i:[ap]m))? ?(?P<offset>Z|UTC|[+-]\d\d(?::?\d\d)?)?$"
)
_COMPACT = r"^((?:19|20)\d{6})T?(\d\d)(\d\d)(\d\d)(Z|[+-]\d{4})?$"
_SERIAL = re.compile(r"[2-6]\d{4}([.,]\d+)?")  # a spreadsheet's count of days, 1954 to 2091
_SERIAL_OF_1970 = 25_569
_PLAIN_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%d%b%Y")
_ORDERED_FORMATS: dict[DateOrder, tuple[str, ...]] = {
    "day-first": ("%d %m %Y", "%d %m %y"),
    "month-first": ("%m %d %Y", "%m %d %y"),
}


class TimestampParts(NamedTuple):
    """A block of cells, each taken apart into a date, a time of day and a UTC offset.

    Times are milliseconds, NaN where the cell gave none or an impossible one.
    """

    days: list[str]
    """The distinct dates, as written."""
    day_codes: NDArray[np.int32]
    """Each cell's place among `days`."""
    clock: Floats
    has_clock: NDArray[np.bool_]
    offset: NDArray[np.float32]

    def per_cell(self, by_day: Mapping[str, float]) -> Floats:
        """For each cell, its day's value."""
        return np.array([by_day[day] for day in self.days], np.float64)[self.day_codes]


def split_timestamps(cells: Any) -> TimestampParts:
    """Take an Arrow array of texts apart. A cell in which no time of day is found is all date."""
    cells = pc.replace_substring_regex(cells.fill_null(""), _COMPACT, r"\1 \2:\3:\4\5")
    sides = pc.list_slice(pc.split_pattern(cells, ":", max_splits=1), 0, 2, return_fixed_size_list=True)
    head, by_head = _match_distinct(sides.values[0::2], _UP_TO_HOUR)
    tail, by_tail = _match_distinct(sides.values[1::2], _FROM_MINUTE)

    hour = _numbers(head.field("hour"))[by_head]
    minute = _numbers(tail.field("minute"))[by_tail]
    second = np.nan_to_num(_numbers(tail.field("second"))[by_tail])
    half = pc.utf8_lower(tail.field("half"))
    am = np.array(pc.equal(half, "am"))[by_tail]
    pm = np.array(pc.equal(half, "pm"))[by_tail]
    has_clock = ~np.isnan(hour + minute)

    offsets = tail.field("offset").dictionary_encode()
    offsets_ms = np.array([_offset(text) for text in offsets.dictionary.to_pylist()], np.float32)
    days = pc.if_else(has_clock, head.field("day").take(by_head), cells).dictionary_encode()
    return TimestampParts(
        days=days.dictionary.to_pylist(),
        day_codes=days.indices.to_numpy(),
        clock=_time_of_day(hour, minute, second, am=am, pm=pm),
        has_clock=has_clock,
        offset=offsets_ms[offsets.indices.to_numpy()[by_tail]],
    )


def _match_distinct(texts: Any, pattern: str) -> tuple[Any, NDArray[np.int32]]:
    """The pattern's named groups in each distinct text, and each text's place among those."""
    encoded = texts.dictionary_encode("encode")
    return pc.extract_regex(encoded.dictionary, pattern), encoded.indices.to_numpy()


def _time_of_day(
    hour: Floats, minute: Floats, second: Floats, *, am: NDArray[np.bool_], pm: NDArray[np.bool_]
) -> Floats:
    """Milliseconds since midnight, NaN for a time that no clock shows. 24:00 is the end of the day."""
    twelve_hour = am | pm
    in_range = (hour <= np.where(twelve_hour, 12, 23)) & (minute < 60) & (second < 60)
    ends_day = (hour == 24) & (minute + second == 0) & ~twelve_hour
    hour = np.where(twelve_hour, hour % 12 + np.where(pm, 12, 0), hour)
    clock = hour * HOUR + minute * MINUTE + (second * SECOND).round()
    return np.where(in_range | ends_day, clock, np.nan)


def day_readings(text: str) -> dict[DateOrder, int]:
    """The day's start on the local calendar, under each order that makes it a date.

    A spreadsheet's serial number also carries the time of day.
    """
    if _SERIAL.fullmatch(text):
        seconds = round((float(text.replace(",", ".")) - _SERIAL_OF_1970) * DAY / SECOND)
        return dict.fromkeys(_ORDERED_FORMATS, seconds * SECOND)
    spaced = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", text)
    words = re.sub(r"[\s,./-]+", " ", spaced).strip()
    readings: dict[DateOrder, int] = {}
    for order, formats in _ORDERED_FORMATS.items():
        for pattern in _PLAIN_FORMATS + formats:
            with suppress(ValueError):
                readings[order] = instant(datetime.strptime(words, pattern).replace(tzinfo=UTC))
                break
    return readings


def in_utc(local: Floats, zone: str) -> Floats:
    """A zone's local times in UTC, NaN where the clocks changed so that a time came twice or never."""
    naive = pa.array(np.nan_to_num(local).astype("datetime64[ms]"))
    first, second = (
        pc.assume_timezone(naive, zone, ambiguous=side, nonexistent=side).cast(pa.int64()).to_numpy()
        for side in ("earliest", "latest")
    )
    return np.where((first == second) & ~np.isnan(local), first, np.nan)


def _numbers(digits: Any) -> Floats:
    """An Arrow array of digits as numbers, NaN where there are none."""
    numbers = pc.if_else(pc.equal(digits, ""), None, digits).cast(pa.float64())
    return np.asarray(numbers.to_numpy(zero_copy_only=False))


def _offset(text: str) -> float:
    """A UTC offset such as `+01:00` in milliseconds. It is 0 for `Z` or `UTC`, and NaN if none is written."""
    if not text:
        return np.nan
    if text[0] not in ("+", "-"):
        return 0
    sign = -1 if text[0] == "-" else 1
    minutes = 60 * int(text[1:3]) + int(text[3:].lstrip(":") or 0)
    return sign * minutes * MINUTE
