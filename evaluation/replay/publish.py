"""Archived inputs back onto Kafka, as new operations at another time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import inf
from typing import NamedTuple

import msgspec
import numpy as np

from ...feeds.export.deidentifier import Deidentifier
from ...feeds.recording import Recording
from ...feeds.stream import merged, publish
from ...schemas.his import HisEvent
from ...schemas.journal import JournalEntry, Journalled
from ...schemas.kinds import kind_of
from ...schemas.record import MINUTE, InvalidInput
from ...schemas.samples import Block, Samples
from ...storage.archive import Archive, OperationRow
from ...streams.kafka.admin import create_topics
from ...streams.kafka.cluster import Cluster
from ...streams.kafka.wall_clock import wall_clock
from ..provenance import source_of
from .pool import OnOperationsDone

ID_SUFFIX = "-replay"


class Republished(NamedTuple):
    """What a replay sent to Kafka, under which topic prefix, and how far it moved the times."""

    operations: int
    records: int
    prefix: str
    shift_ms: int


def replay_cluster(live: Cluster, prefix: str | None) -> Cluster:
    """The same brokers, under topics that the live workers do not read."""
    target = replace(live, prefix=prefix or f"{live.prefix}-replay", topic_names={})
    input_topics = {target.topics.vitals, target.topics.his}
    live_topics = set(vars(live.topics).values())
    if target.prefix == live.prefix or input_topics & live_topics:
        raise InvalidInput(
            "bad-setting", f"{target.prefix} names the live topics, where a replay would raise real alerts"
        )
    return target


async def republish(
    archive: Archive,
    operations: Sequence[OperationRow],
    cluster: Cluster,
    speed: float,
    progress: OnOperationsDone,
) -> Republished:
    """Publish the operations' inputs again, under new ids, at `speed` times their real pace.

    `operations` must be in the order that they began.
    """
    ids = [row.operation_id for row in operations]
    start = operations[0].began_at
    await create_topics(cluster)
    # A paced replay ends with the last operation: waiting for its follow-up would take weeks.
    end = max(_ends_at(journal, follow_up=speed == inf) for journal in archive.journals(ids))
    # The workers refuse times in the future, so a fast replay starts in the past and catches up.
    lead = max(end - start, 0) * max(1 - 1 / speed, 0)
    # Samples are reduced minute by minute, so a shift by whole minutes leaves the scores as they were.
    shift = int(wall_clock() - lead - start) // MINUTE * MINUTE
    deidentifier = Deidentifier()

    def recordings() -> Iterator[Recording]:
        for journal in archive.journals(ids):
            entries = [entry for _, entry in journal]
            key = deidentifier.operation_id(entries[0].operation_id, source_of(journal)) + ID_SUFFIX
            # Samples first, so that a booking made weeks before does not make the stream read weeks ahead.
            yield _samples(key, [entry.samples for entry in entries if entry.samples], shift)
            yield Recording(key, _as_they_arrived(key, entries, deidentifier, shift))
            progress(1)

    records = await publish(merged(recordings(), until=end + shift), cluster, speed, start + shift)
    return Republished(len(ids), records, cluster.prefix, shift)


def _ends_at(journal: list[Journalled], *, follow_up: bool) -> int:
    """The time of an operation's last input.

    Follow-up events count only with `follow_up`, but pain scores always do.
    """
    samples = (entry.samples.last_at for _, entry in journal if entry.samples)
    events = (fact.event for _, entry in journal for fact in entry.facts)
    times = (event.known_at for event in events if follow_up or event.pain or not kind_of(event).follow_up)
    return max([*samples, *times], default=0)


def _as_they_arrived(
    key: str, entries: list[JournalEntry], deidentifier: Deidentifier, shift: int
) -> list[HisEvent]:
    """An operation's HIS events, de-identified and shifted, in the order that they became known.

    An event that came behind the monitor without saying so is marked as charted when it came.
    """
    sample_times = (entry.samples.last_at + shift if entry.samples else 0 for entry in entries)
    latest_sample_at = list(accumulate(sample_times, max))
    arrived: dict[tuple[str, int], int] = {}
    events = []
    for number, event in deidentifier.events(entries, shift):
        at = arrived.setdefault((event.event_id, event.revision), latest_sample_at[number])
        recorded_at = at if event.recorded_at is None and at > event.occurred_at else event.recorded_at
        events.append(msgspec.structs.replace(event, operation_id=key, recorded_at=recorded_at))
    return sorted(events, key=lambda event: event.known_at)


def _samples(operation_id: str, packs: list[Samples], shift: int) -> Recording:
    """An operation's samples, shifted, without those that a later pack replaces.

    They are in the order of the journal, late ones and repeats included.
    """
    rows, extra = Block.joined([pack.block for pack in packs])
    stands = np.ones(len(rows), bool)
    earlier = 0
    for pack in packs:
        if pack.replaces:
            times = rows["at"][:earlier]
            stands[:earlier] &= (times < pack.replaces.start) | (times >= pack.replaces.end)
        earlier += pack.count
    rows = rows[stands]
    rows["at"] += shift
    return Recording(operation_id, [], rows, extra)
