"""What every record shares. A field's `doc` becomes its description in the Avro schema."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

SECOND = 1_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
NEVER = 2**62
"""A time later than any other."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Instant = Annotated[int, Meta(extra={"avro": {"type": "long", "logicalType": "timestamp-millis"}})]
"""Milliseconds since 1970 in UTC. Every time and duration in periop is an integer of milliseconds."""

Float32 = Annotated[float, Meta(extra={"avro": "float"})]


class Record(Struct, frozen=True):
    """An immutable record that can be sent or stored."""


class Symbols(StrEnum):
    """An Avro enum: each value is its own name, and a symbol from a later version reads as UNKNOWN."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name


class InvalidInput(ValueError):
    """An input or setting that is refused, through the fault of whoever gave it.

    `reason` is a fixed word, fit for a log or metric. The message names the cause.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


def doc(text: str) -> Meta:
    """Describe a field, inside its `Annotated`. In an Avro record the text is part of the contract."""
    return Meta(description=text)


def instant(moment: datetime) -> int:
    """A datetime as milliseconds since 1970. One with no time zone is refused."""
    if moment.utcoffset() is None:
        raise InvalidInput("naive-time", f"{moment.isoformat()} has no time zone: say which zone it is in")
    return (moment - _EPOCH) // timedelta(milliseconds=1)


def as_datetime(at: int) -> datetime:
    """Milliseconds since 1970 as a datetime in UTC."""
    return _EPOCH + timedelta(milliseconds=at)
