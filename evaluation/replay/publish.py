"""Archived inputs back onto Kafka, as new operations at another time."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...feeds.stream import merged, publish, wall_clock
from ...schemas.his import HisEvent
from ...schemas.journal import Journalled, Samples, row_type
from ...schemas.outputs import event_id
from ...schemas.record import MINUTE, InvalidInput
from ...schemas.vitals import CHANNELS
from ...storage.archive import Archive, OperationRow
from ...streams.admin import create_topics
from ...streams.cluster import Cluster
from ...streams.packing import Recording
from .pool import Progress


class Published(NamedTuple):
    operations: int
    records: int
    prefix: str
    id_prefix: str
    shift_ms: int


def replay_cluster(live: Cluster, prefix: str | None) -> Cluster:
    """The same brokers, under topics that the live workers do not read."""
    target = replace(live, prefix=prefix or f"{live.prefix}-replay", topic_names={})
    if target.prefix == live.prefix or {target.topics.vitals, target.topics.his} & {
        *vars(live.topics).values()
    }:
        raise InvalidInput(
            "bad-setting", f"{target.prefix} names the live topics, where a replay would raise real alerts"
        )
    return target


async def republish(
    archive: Archive, operations: Sequence[OperationRow], cluster: Cluster, speed: float, progress: Progress
) -> Published:
    """`operations` in the order that they began."""
    ids, start = [row.operation_id for row in operations], operations[0].began_at
    await create_topics(cluster)
    # A paced replay ends with the last operation: waiting for its follow-up would take weeks.
    end = max(_ends_at(journal, follow_up=speed == inf) for journal in archive.journals(ids))
    # The workers refuse times in the future, so a fast replay starts in the past and catches up.
    lead = max(end - start, 0) * max(1 - 1 / speed, 0)
    # Samples are reduced minute by minute, so a shift by whole minutes leaves the scores as they were.
    disguise = _Disguise(
        f"replay-{secrets.token_hex(4)}-", int(wall_clock() - lead - start) // MINUTE * MINUTE
    )

    def recordings() -> Iterator[Recording]:
        for journal in archive.journals(ids):
            key = disguise.name(journal[0].entry.operation_id)
            # Samples first, so that a booking made weeks before does not make the stream read weeks ahead.
            yield _samples(key, [entry.samples for _, entry in journal if entry.samples], disguise.shift)
            yield Recording(key, [disguise.event(event, key) for event in _as_they_arrived(journal)])
            progress(1)

    stream = merged(recordings(), until=end + disguise.shift)
    records = await publish(stream, cluster, speed, start + disguise.shift)
    return Published(len(ids), records, cluster.prefix, disguise.id_prefix, disguise.shift)


def _ends_at(journal: list[Journalled], *, follow_up: bool) -> int:
    samples = (entry.samples.last_at for _, entry in journal if entry.samples)
    events = (
        e.known_at for e in _as_they_arrived(journal) if follow_up or e.milestone or e.pain or e.booking
    )
    return max([*samples, *events], default=0)


def _as_they_arrived(journal: list[Journalled]) -> list[HisEvent]:
    """An event that came behind the monitor without saying so is marked as charted when it came."""
    reach, events = 0, []
    arrived: dict[tuple[str, int], int] = {}
    for _, entry in journal:
        reach = max(reach, entry.samples.last_at) if entry.samples else reach
        for event in (fact.event for fact in entry.facts):
            at = arrived.setdefault((event.event_id, event.revision), reach)
            late = event.recorded_at is None and at > event.occurred_at
            events.append(msgspec.structs.replace(event, recorded_at=at) if late else event)
    return sorted(events, key=lambda event: event.known_at)


def _samples(operation_id: str, packs: list[Samples], shift: int) -> Recording:
    """In the order of the journal, late ones and repeats included."""
    extra = tuple(dict.fromkeys(name for pack in packs for name in pack.extra_channels))
    columns = {name: column for column, name in enumerate(CHANNELS + extra)}
    rows = np.zeros(sum(pack.count for pack in packs), row_type(len(extra)))
    rows["values"], stands, done = np.nan, np.ones(len(rows), bool), 0
    for pack in packs:
        if span := pack.replaces:
            stands[:done] &= (rows["at"][:done] < span.start) | (rows["at"][:done] >= span.end)
        part, done = rows[done : done + pack.count], done + pack.count
        part["at"] = pack.rows["at"]
        part["values"][:, [columns[name] for name in CHANNELS + pack.extra_channels]] = pack.rows["values"]
    rows["at"] += shift
    return Recording(operation_id, [], rows[stands], extra)


@dataclass(frozen=True)
class _Disguise:
    id_prefix: str
    shift: int

    def name(self, old: str) -> str:
        return self.id_prefix + event_id(self.id_prefix, old)[:12]

    def event(self, event: HisEvent, operation_id: str) -> HisEvent:
        changed = msgspec.structs.replace
        bodies: dict[str, Any] = {}
        if event.merge:
            bodies["merge"] = changed(event.merge, former_patient_id=self.name(event.merge.former_patient_id))
        if event.booking and event.booking.scheduled_at is not None:
            bodies["booking"] = changed(event.booking, scheduled_at=event.booking.scheduled_at + self.shift)
        return changed(
            event,
            operation_id=operation_id,
            patient_id=event.patient_id and self.name(event.patient_id),
            occurred_at=event.occurred_at + self.shift,
            recorded_at=None if event.recorded_at is None else event.recorded_at + self.shift,
            **bodies,
        )
