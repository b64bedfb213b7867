"""The journal: everything that a score depends on, in one order for each operation."""

from functools import cache
from struct import iter_unpack
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .his import HisEvent
from .record import Instant, Record, doc
from .vitals import CHANNELS

Rows = NDArray[np.void]
"""Samples as a structured array: see `row_type`."""


@cache
def row_type(extra_channels: int = 0) -> np.dtype[Any]:
    """A sample's time, where it came from, and `CHANNELS` followed by the extra ones (NaN if absent)."""
    width = len(CHANNELS) + extra_channels
    return np.dtype([("at", "<i8"), ("offset", "<i8"), ("partition", "<i4"), ("values", "<f4", (width,))])


class Span(Record, frozen=True, array_like=True):
    """Whole minutes, from start up to but not including end."""

    start: Instant
    end: Instant


class Samples(Record, frozen=True, array_like=True):
    """Monitor samples, packed as they were sent, artefacts included."""

    topic: Annotated[str, doc("The source topic, or the importer's name.")]
    first_at: Instant
    last_at: Instant
    packed: Annotated[
        bytes,
        doc("Little-endian rows: time and offset (int64), partition (int32), then a float32 per channel."),
    ]
    extra_channels: Annotated[tuple[str, ...], doc("The channels after the standard nine.")] = ()
    replaces: Annotated[Span | None, doc("If set, these are now the only samples in that span.")] = None

    def __post_init__(self) -> None:
        if len(self.packed) % row_type(len(self.extra_channels)).itemsize:
            raise ValueError("packed does not hold whole rows")

    @classmethod
    def of(
        cls, topic: str, rows: Rows, extra_channels: tuple[str, ...] = (), replaces: Span | None = None
    ) -> "Samples":
        times = rows["at"].tolist() or [replaces.start if replaces else 0]
        return cls(topic, min(times), max(times), rows.tobytes(), extra_channels, replaces)

    @property
    def rows(self) -> Rows:
        return np.frombuffer(self.packed, row_type(len(self.extra_channels)))

    @property
    def has_values(self) -> bool:
        rows = iter_unpack(f"<20x{len(CHANNELS) + len(self.extra_channels)}f", self.packed)
        return any(value == value for row in rows for value in row)

    @property
    def count(self) -> int:
        return len(self.packed) // row_type(len(self.extra_channels)).itemsize


class Fact(Record, frozen=True, array_like=True):
    """A checked HIS event, in standard units and with its patient id hashed, and where it came from."""

    topic: str
    partition: int
    offset: int
    event: HisEvent


class JournalEntry(Record, frozen=True, array_like=True):
    """Samples or facts. With neither it is a clock entry: nothing more had come by received_at."""

    operation_id: str
    received_at: Annotated[Instant, doc("Wall-clock time. Only a clock entry makes the engine act on it.")]
    samples: Samples | None = None
    facts: tuple[Fact, ...] = ()
    graph_version: Annotated[int, doc("The patient graph's version when the entry was written.")] = 0
    serial: Annotated[int, doc("Rises with each entry that matching writes, to expose repeats; else 0.")] = 0

    @property
    def is_clock(self) -> bool:
        return self.samples is None and not self.facts


class Journalled(NamedTuple):
    """An entry and its place in the journal."""

    offset: int
    entry: JournalEntry
