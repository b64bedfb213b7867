"""Monitor samples in bulk, and the one place where blocks of them are aligned, joined and split.

Every block has a column for each of the nine standard `CHANNELS`, then one for each *extra channel* that it
happens to hold. So two blocks must be aligned before their rows can be put together. A `Block` is such rows
in memory, and `Samples` is the same as the journal stores them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from struct import iter_unpack
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .record import Instant, Record, doc
from .vitals import CHANNELS, VitalsSample

MAX_PACKED_BYTES = 200_000
"""In one `Samples`. It keeps a journal entry below Kafka's default limit of 1 MB."""

Rows = NDArray[np.void]
"""Samples as a structured array: see `row_type`."""
Values = NDArray[np.float32]
ExtraChannels = tuple[str, ...]

_ORIGIN = ["at", "offset", "partition"]


@cache
def row_type(extra_channels: int = 0) -> np.dtype[Any]:
    """The dtype of a row: its time, its origin, then `CHANNELS` and the extra ones (NaN if absent)."""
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
        """Pack rows for the journal. With no rows, its times are the start of the span that it replaces."""
        times = rows["at"].tolist()
        if not times:
            times = [replaces.start if replaces else 0]
        return cls(topic, min(times), max(times), rows.tobytes(), extra_channels, replaces)

    @property
    def rows(self) -> Rows:
        """The samples as a read-only view of the packed bytes."""
        return np.frombuffer(self.packed, row_type(len(self.extra_channels)))

    @property
    def block(self) -> "Block":
        """The rows together with the names of their extra channels."""
        return Block(self.rows, self.extra_channels)

    @property
    def has_values(self) -> bool:
        """Whether any sample has any channel. It avoids numpy, which is slow for a single row."""
        rows = iter_unpack(f"<20x{len(CHANNELS) + len(self.extra_channels)}f", self.packed)
        return any(value == value for row in rows for value in row)  # only NaN differs from itself

    @property
    def count(self) -> int:
        """How many samples it holds."""
        return len(self.packed) // row_type(len(self.extra_channels)).itemsize


class Block(NamedTuple):
    """Rows of samples, with the names of their extra channels."""

    rows: Rows
    extra_channels: ExtraChannels = ()

    @classmethod
    def of_columns(cls, times: ArrayLike, channels: Mapping[str, ArrayLike]) -> "Block":
        """A block from one value of each channel for each time, NaN where there was none.

        Each sample's offset is its place in the block.
        """
        extra = tuple(name for name in channels if name not in CHANNELS)
        rows = np.zeros(np.size(times), row_type(len(extra)))
        rows["at"] = times
        rows["offset"] = np.arange(len(rows))
        for column, name in enumerate(CHANNELS + extra):
            rows["values"][:, column] = channels.get(name, np.nan)
        return cls(rows, extra)

    @classmethod
    def joined(cls, blocks: Sequence["Block"], extra_channels: ExtraChannels | None = None) -> "Block":
        """The blocks one after another, with these extra channels: by default, all that any of them has."""
        if extra_channels is None:
            extra_channels = all_extra_channels(block.extra_channels for block in blocks)
        parts = [block.aligned(extra_channels).rows for block in blocks]
        if not parts:
            return cls(np.empty(0, row_type(len(extra_channels))), extra_channels)
        return cls(parts[0] if len(parts) == 1 else np.concatenate(parts), extra_channels)

    def columns(self) -> dict[str, Values]:
        """Each channel's values, by name."""
        return dict(zip(CHANNELS + self.extra_channels, self.rows["values"].T, strict=True))

    def measured_channels(self) -> list[str]:
        """The channels that have a value in any sample."""
        absent = np.isnan(self.rows["values"]).all(axis=0).tolist()
        return [name for name, empty in zip(CHANNELS + self.extra_channels, absent, strict=True) if not empty]

    def aligned(self, extra_channels: ExtraChannels) -> "Block":
        """The same samples with exactly these extra channels. Any others are left out."""
        if extra_channels == self.extra_channels:
            return self
        values = aligned_values(self.rows["values"], self.extra_channels, extra_channels)
        return self._with_values(values, extra_channels)

    def widened(self, more_channels: ExtraChannels, values: Values) -> "Block":
        """The same samples with further extra channels, whose `values` are [samples, channels]."""
        all_values = np.hstack([self.rows["values"], values])
        return self._with_values(all_values, self.extra_channels + more_channels)

    def _with_values(self, values: Values, extra_channels: ExtraChannels) -> "Block":
        """A block with the same times and origins, and these values in place of its own."""
        rows = np.empty(len(self.rows), row_type(len(extra_channels)))
        for name in _ORIGIN:
            rows[name] = self.rows[name]
        rows["values"] = values
        return Block(rows, extra_channels)

    def in_time_order(self) -> "Block":
        """The block sorted by time. Samples of one instant keep their order."""
        return Block(self.rows[self.rows["at"].argsort(kind="stable")], self.extra_channels)

    def between(self, start: int, end: int) -> "Block":
        """The samples from `start` up to but not including `end`, of a block that is in time order."""
        first, last = self.rows["at"].searchsorted([start, end]).tolist()
        return Block(self.rows[first:last], self.extra_channels)

    @property
    def rows_per_pack(self) -> int:
        """How many of its rows fit in one `Samples`."""
        return MAX_PACKED_BYTES // self.rows.itemsize

    def split(self, topic: str) -> Iterator[Samples]:
        """Pack the rows, in their order, into pieces that each fit a journal entry."""
        size = self.rows_per_pack
        for first in range(0, len(self.rows), size):
            yield Samples.of(topic, self.rows[first : first + size], self.extra_channels)

    def messages(self, operation_id: str | None) -> Iterator[VitalsSample]:
        """Each row as a monitor would send it, without the channels that are NaN."""
        standard = len(CHANNELS)
        for at, values in zip(self.rows["at"].tolist(), self.rows["values"].tolist(), strict=True):
            channels = zip(CHANNELS, values, strict=False)
            extras = zip(self.extra_channels, values[standard:], strict=True)
            named = {name: value for name, value in channels if value == value}
            other = {name: value for name, value in extras if value == value}
            yield VitalsSample(at, operation_id, **named, other=other or None)


def all_extra_channels(of_each: Iterable[ExtraChannels]) -> ExtraChannels:
    """Each extra channel once, in the order that they first appear."""
    return tuple(dict.fromkeys(name for names in of_each for name in names))


def aligned_values(values: Values, given: ExtraChannels, wanted: ExtraChannels) -> Values:
    """Rearrange [samples, channels] from one list of extra channels to another. A new channel is all NaN."""
    standard = len(CHANNELS)
    aligned = np.full((len(values), standard + len(wanted)), np.nan, np.float32)
    aligned[:, :standard] = values[:, :standard]
    for column, name in enumerate(given, standard):
        if name in wanted:
            aligned[:, standard + wanted.index(name)] = values[:, column]
    return aligned
