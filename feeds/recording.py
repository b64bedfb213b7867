"""A whole operation in memory, and the journal that it would have had live."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ..schemas.checks import checked
from ..schemas.his import HisEvent
from ..schemas.journal import Fact, JournalEntry, Journalled, interleave
from ..schemas.record import SECOND
from ..schemas.samples import Block, Rows, Samples, row_type
from ..schemas.vitals import VitalsSample
from ..streams.engine import EngineSettings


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
        """A recording from columns of samples, with its events in the order that they became known.

        `channels` holds one value for each time, NaN where there was none.
        """
        rows, extra = Block.of_columns(times, channels).in_time_order()
        rows["offset"] = np.arange(len(rows))
        return cls(operation_id, sorted(events, key=lambda event: event.known_at), rows, extra)

    def samples(self) -> Iterator[VitalsSample]:
        """Its samples in order of time, as the messages that a monitor would send."""
        return Block(self.rows, self.extra_channels).messages(self.operation_id)

    def journal(self, source: str, key: bytes, now: int) -> list[Journalled]:
        """The journal that the workers would have written had they been there, down to the closing clock."""
        facts = [
            Fact(source, 0, offset, checked(event, now, key)) for offset, event in enumerate(self.events)
        ]
        entries = []
        for part in interleave(Samples.of(source, self.rows, self.extra_channels), facts):
            if isinstance(part, Samples):
                entries.append(JournalEntry(self.operation_id, part.last_at, samples=part))
            else:
                entries.append(JournalEntry(self.operation_id, part[0].event.known_at, facts=part))
        if entries:
            idle_ms = EngineSettings().abandon_booking_after_s * SECOND
            entries.append(JournalEntry(self.operation_id, entries[-1].received_at + idle_ms))
        return [Journalled(offset, entry) for offset, entry in enumerate(entries)]
