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

# A moment is cut at its first colon. Each side then has few spellings, however many cells there are.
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


class Moments(NamedTuple):
    """Cells taken apart. Times are milliseconds, NaN where the cell gave none or an impossible one."""

    days: list[str]
    """The dates as written."""
    day_codes: NDArray[np.int32]
    clock: Floats
    has_clock: NDArray[np.bool_]
    offset: NDArray[np.float32]

    def each(self, by_day: Mapping[str, float]) -> Floats:
        """For each cell, its day's value."""
        return np.array([by_day[day] for day in self.days], np.float64)[self.day_codes]


def split_moments(cells: Any) -> Moments:
    cells = pc.replace_substring_regex(cells.fill_null(""), _COMPACT, r"\1 \2:\3:\4\5")
    sides = pc.list_slice(pc.split_pattern(cells, ":", max_splits=1), 0, 2, return_fixed_size_list=True)
    heads, tails = (sides.values[side::2].dictionary_encode("encode") for side in (0, 1))
    head, tail = (
        pc.extract_regex(heads.dictionary, _UP_TO_HOUR),
        pc.extract_regex(tails.dictionary, _FROM_MINUTE),
    )
    by_head, by_tail = heads.indices.to_numpy(), tails.indices.to_numpy()

    hour = _numbers(head.field("hour"))[by_head]
    minute, second = (_numbers(tail.field(name))[by_tail] for name in ("minute", "second"))
    am, pm = (np.array(pc.equal(pc.utf8_lower(tail.field("half")), word))[by_tail] for word in ("am", "pm"))
    second, has_clock = np.nan_to_num(second), ~np.isnan(hour + minute)
    possible = (hour <= np.where(am | pm, 12, 23)) & (minute < 60) & (second < 60)
    possible |= (hour == 24) & (minute + second == 0) & ~(am | pm)
    clock = np.where(am | pm, hour % 12 + 12 * pm, hour) * HOUR + minute * MINUTE + (second * SECOND).round()
    offsets = tail.field("offset").dictionary_encode()
    offset = np.array([_offset(text) for text in offsets.dictionary.to_pylist()], np.float32)
    days = pc.if_else(has_clock, head.field("day").take(by_head), cells).dictionary_encode()
    return Moments(
        days.dictionary.to_pylist(),
        days.indices.to_numpy(),
        np.where(possible, clock, np.nan),
        has_clock,
        offset[offsets.indices.to_numpy()[by_tail]],
    )


def day_readings(text: str) -> dict[DateOrder, int]:
    """The day's start on the local calendar, under each order that makes it a date.

    A spreadsheet's serial number also carries the time of day.
    """
    if _SERIAL.fullmatch(text):
        seconds = round((float(text.replace(",", ".")) - _SERIAL_OF_1970) * DAY / SECOND)
        return dict.fromkeys(_ORDERED_FORMATS, seconds * SECOND)
    words = re.sub(r"[\s,./-]+", " ", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", text)).strip()
    readings: dict[DateOrder, int] = {}
    for order, formats in _ORDERED_FORMATS.items():
        for pattern in _PLAIN_FORMATS + formats:
            with suppress(ValueError):
                readings[order] = instant(datetime.strptime(words, pattern).replace(tzinfo=UTC))
                break
    return readings


def in_utc(local: Floats, zone: str) -> Floats:
    """NaN where the clocks changed, so that the time came twice or never."""
    naive = pa.array(np.nan_to_num(local).astype("datetime64[ms]"))
    first, second = (
        pc.assume_timezone(naive, zone, ambiguous=side, nonexistent=side).cast(pa.int64()).to_numpy()
        for side in ("earliest", "latest")
    )
    return np.where((first == second) & ~np.isnan(local), first, np.nan)


def _numbers(digits: Any) -> Floats:
    numbers = pc.if_else(pc.equal(digits, ""), None, digits).cast(pa.float64())
    return np.asarray(numbers.to_numpy(zero_copy_only=False))


def _offset(text: str) -> float:
    if text[:1] not in ("+", "-"):
        return 0 if text else np.nan
    minutes = 60 * int(text[1:3]) + int(text[3:].lstrip(":") or 0)
    return minutes * MINUTE * (-1 if text[0] == "-" else 1)
