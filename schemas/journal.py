"""The journal: everything that a score depends on, in one order for each operation."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, NamedTuple

from .his import HisEvent
from .record import Instant, Record, doc
from .samples import MAX_PACKED_BYTES, Block, Samples
from .timeline import standing

MAX_ENTRY_FACTS = 12
"""With inputs of at most 64 kB, this keeps an entry below Kafka's default limit of 1 MB."""


class Fact(Record, frozen=True, array_like=True):
    """A checked HIS event, in standard units and with its patient id hashed, and where it came from."""

    topic: str
    partition: int
    offset: int
    event: HisEvent


class JournalEntry(Record, frozen=True, array_like=True):
    """One operation's next samples or facts.

    With neither it is a clock entry: nothing more had come by `received_at`.
    """

    operation_id: str
    received_at: Annotated[Instant, doc("Wall-clock time. Only a clock entry makes the engine act on it.")]
    samples: Samples | None = None
    facts: tuple[Fact, ...] = ()
    graph_version: Annotated[int, doc("The patient graph's version when the entry was written.")] = 0
    serial: Annotated[int, doc("Rises with each entry that matching writes, to expose repeats; else 0.")] = 0

    @property
    def is_clock(self) -> bool:
        """Whether it holds no input, and only says that time has passed."""
        return self.samples is None and not self.facts


class Journalled(NamedTuple):
    """An entry and its place in the journal."""

    offset: int
    entry: JournalEntry


def interleave(samples: Samples, facts: Sequence[Fact]) -> list[Samples | tuple[Fact, ...]]:
    """The contents of one operation's next entries, in the order that they became known.

    Samples, which are sorted by time, are packed as tightly as the facts between them allow. Facts keep their
    order, and those that became known together stay together.
    """
    if not facts and 0 < len(samples.packed) <= MAX_PACKED_BYTES:
        return [samples]
    parts: list[Samples | tuple[Fact, ...]] = []
    rows = samples.rows
    for known_at, group in groupby(facts, key=lambda fact: fact.event.known_at):
        earlier = int(rows["at"].searchsorted(known_at))
        parts += Block(rows[:earlier], samples.extra_channels).split(samples.topic)
        rows = rows[earlier:]
        parts += fact_groups(list(group))
    parts += Block(rows, samples.extra_channels).split(samples.topic)
    return parts


def fact_groups(facts: Sequence[Fact]) -> list[tuple[Fact, ...]]:
    """The facts in their order, cut into groups that each fit an entry."""
    return [tuple(facts[first : first + MAX_ENTRY_FACTS]) for first in range(0, len(facts), MAX_ENTRY_FACTS)]


def standing_events(journal: Iterable[Journalled]) -> list[HisEvent]:
    """The HIS events that stand in one operation's journal, in the order that they happened."""
    return standing(fact.event for _, entry in journal for fact in entry.facts)
