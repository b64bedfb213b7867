"""One operation's samples and facts as journal entries, in the order that they became known."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from ..schemas.checks import checked
from ..schemas.his import HisEvent
from ..schemas.journal import Fact, JournalEntry, Journalled, Rows, Samples, row_type
from ..schemas.record import SECOND
from ..schemas.vitals import CHANNELS, VitalsSample
from .engine import EngineSettings

MAX_ENTRY_BYTES = 200_000
MAX_ENTRY_FACTS = 12
"""With inputs of at most 64 kB, both keep an entry below Kafka's default limit of 1 MB."""


def interleave(samples: Samples, facts: Sequence[Fact]) -> list[Samples | tuple[Fact, ...]]:
    """Pack samples, which are sorted by time, as tightly as the facts between them allow.

    Facts keep their order, and those that became known together stay together.
    """
    if not facts and 0 < len(samples.packed) <= MAX_ENTRY_BYTES:
        return [samples]
    rows, done, parts = samples.rows, 0, list[Samples | tuple[Fact, ...]]()

    def packs(some: Rows) -> Iterator[Samples]:
        size, extra = MAX_ENTRY_BYTES // rows.itemsize, samples.extra_channels
        return (Samples.of(samples.topic, some[i : i + size], extra) for i in range(0, len(some), size))

    for known_at, group in groupby(facts, key=lambda fact: fact.event.known_at):
        upto = max(int(rows["at"].searchsorted(known_at)), done)
        parts += packs(rows[done:upto])
        done, together = upto, tuple(group)
        parts += (together[i : i + MAX_ENTRY_FACTS] for i in range(0, len(together), MAX_ENTRY_FACTS))
    return [*parts, *packs(rows[done:])]


@dataclass
class Recording:
    """A whole operation from a file or the simulator, as its senders would have sent it."""

    operation_id: str
    events: list[HisEvent]
    rows: Rows = field(default_factory=lambda: np.empty(0, row_type()))
    extra_channels: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        operation_id: str,
        events: Iterable[HisEvent],
        times: ArrayLike,
        channels: Mapping[str, ArrayLike],
    ) -> "Recording":
        """`channels` holds one value for each time, NaN where there was none."""
        extra = tuple(name for name in channels if name not in CHANNELS)
        rows = np.zeros(np.size(times), row_type(len(extra)))
        rows["at"] = times
        for column, name in enumerate(CHANNELS + extra):
            rows["values"][:, column] = channels.get(name, np.nan)
        rows = rows[rows["at"].argsort(kind="stable")]
        rows["offset"] = np.arange(len(rows))
        return cls(operation_id, sorted(events, key=lambda event: event.known_at), rows, extra)

    def samples(self) -> Iterator[VitalsSample]:
        standard = len(CHANNELS)
        for at, values in zip(self.rows["at"].tolist(), self.rows["values"].tolist(), strict=True):
            other = {k: v for k, v in zip(self.extra_channels, values[standard:], strict=True) if v == v}
            named = {k: v for k, v in zip(CHANNELS, values, strict=False) if v == v}
            yield VitalsSample(at, self.operation_id, **named, other=other or None)

    def journal(self, source: str, key: bytes, now: int) -> list[Journalled]:
        """The journal that the workers would have written had they been there, down to the closing clock."""
        facts = [Fact(source, 0, i, checked(event, now, key)) for i, event in enumerate(self.events)]
        entries = [
            JournalEntry(self.operation_id, part.last_at, samples=part)
            if isinstance(part, Samples)
            else JournalEntry(self.operation_id, part[0].event.known_at, facts=part)
            for part in interleave(Samples.of(source, self.rows, self.extra_channels), facts)
        ]
        if entries:
            idle_ms = EngineSettings().abandon_booking_after_s * SECOND
            entries.append(JournalEntry(self.operation_id, entries[-1].received_at + idle_ms))
        return [Journalled(offset, entry) for offset, entry in enumerate(entries)]
