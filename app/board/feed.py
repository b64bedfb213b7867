"""Keeps the suite current. Scores and alerts come from Kafka, so they do not wait for the archive.

The archive adds what no score says: the procedure, milestones that moved no score, the newest sample's time,
and whatever was published before Kafka's oldest record.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from ...schemas.his import HisEvent
from ...schemas.outputs import SEQUENCE_STRIDE, AlertEvent, RiskEvent
from ...schemas.timeline import ENDED, Phase, Timeline, standing
from ...storage import recent, tables
from ...storage.archive import Archive
from ...streams.client import Event
from ...streams.kafka.cluster import Cluster
from ..display.errors import explain
from ..display.following import LOST_AFTER_S, Follower
from ..display.suite import SHOWN_FOR, SuiteStatus

POLL_S = 1

log = logging.getLogger(__name__)


def published(archive: Archive, operation_ids: Sequence[str]) -> list[Event]:
    """The archived live scores of these operations, and then their alerts. Shadow scores are never shown."""
    return [
        *archive.events(tables.pain_risk, RiskEvent, operation_ids),
        *archive.events(tables.surgical_risk, RiskEvent, operation_ids),
        *archive.events(tables.alerts, AlertEvent, operation_ids),
    ]


@dataclass(frozen=True, slots=True)
class _ArchivedOperation:
    """What has been read from the archive about one operation."""

    head: recent.JournalHead
    events: tuple[HisEvent, ...] = ()
    timeline: Timeline = field(default_factory=Timeline)
    facts_offset: int = -1
    """The journal offset of its newest entry with facts."""


class BoardFeed:
    """Keeps `suite` current from Kafka and the archive, for as long as `run` runs."""

    def __init__(self, cluster: Cluster, archive: Archive, now: Callable[[], int]) -> None:
        self.suite = SuiteStatus()
        self.follower = Follower(cluster, self.suite.update)
        self._archive = archive
        self._now = now
        self._archived: dict[str, _ArchivedOperation] = {}
        self._polled_at: float | None = None

    @property
    def theatres(self) -> set[str]:
        """The theatres in recent use, so that a tile keeps its place between operations."""
        begun = (archived for archived in self._archived.values() if archived.timeline.in_room_at is not None)
        return {archived.head.location for archived in begun if archived.head.location}

    @property
    def warnings(self) -> list[str]:
        """Each reason that the board may be out of date, as a sentence for the top of the page."""
        warnings = [self.follower.warning]
        if self._polled_at is None or time.monotonic() - self._polled_at > LOST_AFTER_S:
            warnings.append("No answer from the archive: procedures, phases and data ages may be behind.")
        return [warning for warning in warnings if warning]

    async def run(self) -> None:
        """Follow Kafka and poll the archive, until cancelled."""
        await asyncio.gather(
            _repeat_forever(self.follower.follow, "Kafka"), _repeat_forever(self._poll, "the archive")
        )

    async def _poll(self) -> None:
        """Read the archive once, and add what it says to the suite."""
        alerting = [
            status.operation_id for status in self.suite.open_operations(self._now()) if status.alerts
        ]
        self._archived, history = await asyncio.to_thread(self._read, alerting)
        for event in history:
            self.suite.update(event)
        for operation_id, archived in self._archived.items():
            status = self.suite.status_of(operation_id)
            status.procedure = archived.head.procedure
            status.data_at = max(status.data_at, archived.head.last_at)
            phase = archived.timeline.phase
            # With no milestone, only a score can tell that vitals have put the operation in the room.
            if phase is Phase.BOOKED and status.phase is Phase.IN_ROOM:
                phase = Phase.IN_ROOM
            status.place(archived.facts_offset * SEQUENCE_STRIDE, phase, archived.timeline.location)
        self._polled_at = time.monotonic()

    def _read(self, alerting: Collection[str]) -> tuple[dict[str, _ArchivedOperation], list[Event]]:
        """The recent and the alerting operations, and what was published for open ones not seen before."""
        heads = recent.heads(self._archive, since=self._now() - SHOWN_FOR, ids=alerting)
        new_events, facts_offsets = self._new_facts(heads)
        found = {}
        for head in heads:
            operation_id = head.operation_id
            held = self._archived.get(operation_id) or _ArchivedOperation(head)
            if operation_id in new_events:
                events = (*held.events, *new_events[operation_id])
                timeline = Timeline.of(standing(events))
                found[operation_id] = _ArchivedOperation(head, events, timeline, facts_offsets[operation_id])
            else:
                found[operation_id] = replace(held, head=head)
        unseen = found.keys() - self._archived.keys()
        still_open = [
            operation_id for operation_id in unseen if found[operation_id].timeline.phase not in ENDED
        ]
        history = published(self._archive, still_open) if still_open else []
        return found, history

    def _new_facts(
        self, heads: Sequence[recent.JournalHead]
    ) -> tuple[dict[str, list[HisEvent]], dict[str, int]]:
        """The HIS events archived since the last poll, and the offset of the newest, both by operation."""
        behind = {}
        for head in heads:
            held = self._archived.get(head.operation_id)
            read_to = held.head.offset if held else -1
            if read_to < head.offset:
                behind[head.operation_id] = read_to
        events: dict[str, list[HisEvent]] = {}
        offsets = {}
        for offset, entry in recent.entries_after(self._archive, behind, facts_only=True):
            events.setdefault(entry.operation_id, []).extend(fact.event for fact in entry.facts)
            offsets[entry.operation_id] = offset
        return events, offsets


async def _repeat_forever(work: Callable[[], Awaitable[None]], source: str) -> None:
    """Do the work again whenever it ends or fails, and log the first of each run of failures.

    A wall display outlives any outage, and says on its face that there is one.
    """
    failing = False
    while True:
        try:
            await work()
            failing = False
        except Exception as error:
            if not failing:
                log.warning("the board cannot read %s: %s", source, explain(error) or type(error).__name__)
            failing = True
        await asyncio.sleep(POLL_S)
