"""HL7 times. One with no offset and no known zone is refused, never taken as UTC."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple

from ...schemas.record import InvalidInput, as_datetime, instant

# Some monitors leave out the dot before milliseconds.
_TIME = re.compile(
    r"(\d{4})(\d\d)(\d\d)(?:(\d\d)(?:(\d\d)(?:(\d\d)(?:\.(\d{1,9})|(\d{3}))?)?)?)?"
    r"(Z|[+-](?:0\d|1[0-4]):?[0-5]\d)?",
    re.ASCII,
)


class Hl7Time(NamedTuple):
    """The instant that a written time stands for, or the two that it may."""

    earliest: int
    latest: int
    """Later than `earliest` only in the hour that repeats when the clocks go back."""
    offset: tzinfo | None
    """The offset from UTC, if the text gave one."""
    to_the_minute: bool
    """False for a bare date or hour."""

    def nearest(self, reference: int) -> int:
        """Whichever of the two instants is nearer to `reference`."""
        return self.earliest if reference * 2 < self.earliest + self.latest else self.latest


def as_written(text: str) -> tuple[datetime, bool]:
    """The time as written, and whether it has minutes."""
    match = _TIME.fullmatch(text)
    if match is None:
        raise InvalidInput("bad-time", f"{text[:40]!r} is not a time of the form YYYYMMDDHHMM[SS][+ZZZZ]")
    year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
    microsecond = int((match[7] or match[8] or "").ljust(6, "0")[:6])
    try:
        moment = datetime(year, month, day, hour, minute, second, microsecond, _offset(match[9]))
    except ValueError as error:
        raise InvalidInput("bad-time", f"{text} is not a real time: {error}") from None
    return moment, match[5] is not None


@lru_cache(maxsize=4096)
def read_time(text: str, zone: tzinfo | None) -> Hl7Time:
    """Read a time, and refuse a placeholder or one that never was. `zone` applies if it has no offset."""
    moment, to_the_minute = as_written(text)
    if not 1970 < moment.year < 2100:
        raise InvalidInput("bad-time", f"{text} is a placeholder, or the sender's clock is not set")
    if moment.tzinfo:
        return Hl7Time(instant(moment), instant(moment), moment.tzinfo, to_the_minute)
    if zone is None:
        raise InvalidInput(
            "naive-time", f"{text} has no offset: give --timezone, or the feed's timezone in the site file"
        )
    earliest = instant(moment.replace(tzinfo=zone, fold=0))
    latest = instant(moment.replace(tzinfo=zone, fold=1))
    if earliest > latest:
        raise InvalidInput("bad-time", f"{text} does not exist in {zone}: the clocks went forward then")
    return Hl7Time(earliest, latest, None, to_the_minute)


def time_text(at: int) -> str:
    """An instant as HL7 writes it, in UTC. It has milliseconds only if they are not zero."""
    fraction = f".{at % 1000:03}" if at % 1000 else ""
    return f"{as_datetime(at):%Y%m%d%H%M%S}{fraction}+0000"


def _offset(text: str | None) -> tzinfo | None:
    """The fixed zone that a suffix such as `Z`, `+0100` or `-05:00` names."""
    if text is None:
        return None
    if text == "Z":
        return UTC
    size = timedelta(hours=int(text[1:3]), minutes=int(text[-2:]))
    return timezone(-size if text[0] == "-" else size)
