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
    """Live scores, then alerts. Shadow scores are never shown."""
    return [
        *archive.events(tables.pain_risk, RiskEvent, operation_ids),
        *archive.events(tables.surgical_risk, RiskEvent, operation_ids),
        *archive.events(tables.alerts, AlertEvent, operation_ids),
    ]


@dataclass(frozen=True, slots=True)
class _ArchivedOperation:
    head: recent.Head
    events: tuple[HisEvent, ...] = ()
    timeline: Timeline = field(default_factory=Timeline)
    facts_offset: int = -1


class BoardFeed:
    def __init__(self, cluster: Cluster, archive: Archive, now: Callable[[], int]) -> None:
        self.suite = SuiteStatus()
        self.follower = Follower(cluster, self.suite.update)
        self._archive, self._now = archive, now
        self._charted: dict[str, _ArchivedOperation] = {}
        self._polled_at: float | None = None

    @property
    def theatres(self) -> set[str]:
        """Those in recent use, so that a tile keeps its place between operations."""
        used = (charted for charted in self._charted.values() if charted.timeline.in_room_at is not None)
        return {charted.head.location for charted in used if charted.head.location}

    @property
    def warnings(self) -> list[str]:
        warnings = [self.follower.warning]
        if self._polled_at is None or time.monotonic() - self._polled_at > LOST_AFTER_S:
            warnings.append("No answer from the archive: procedures, phases and data ages may be behind.")
        return [warning for warning in warnings if warning]

    async def run(self) -> None:
        await asyncio.gather(_again(self.follower.follow, "Kafka"), _again(self._poll, "the archive"))

    async def _poll(self) -> None:
        alerting = [case.operation_id for case in self.suite.open_cases(self._now()) if case.alerts]
        self._charted, history = await asyncio.to_thread(self._read, alerting)
        for event in history:
            self.suite.update(event)
        for key, charted in self._charted.items():
            case, timeline = self.suite.case(key), charted.timeline
            case.procedure, case.data_at = charted.head.procedure, max(case.data_at, charted.head.last_at)
            # With no milestone, only a score can tell that vitals have put the operation in the room.
            phase = (
                case.phase
                if timeline.phase is Phase.BOOKED and case.phase is Phase.IN_ROOM
                else timeline.phase
            )
            case.place(charted.facts_offset * SEQUENCE_STRIDE, phase, timeline.location)
        self._polled_at = time.monotonic()

    def _read(self, alerting: Collection[str]) -> tuple[dict[str, _ArchivedOperation], list[Event]]:
        heads = recent.heads(self._archive, since=self._now() - SHOWN_FOR, ids=alerting)
        read_to = {key: charted.head.offset for key, charted in self._charted.items()}
        behind = {h.operation_id: at for h in heads if (at := read_to.get(h.operation_id, -1)) < h.offset}
        events: dict[str, list[HisEvent]] = {}
        offsets = {}
        for offset, entry in recent.entries_after(self._archive, behind, facts_only=True):
            events.setdefault(entry.operation_id, []).extend(fact.event for fact in entry.facts)
            offsets[entry.operation_id] = offset
        found = {}
        for head in heads:
            key = head.operation_id
            held = self._charted.get(key) or _ArchivedOperation(head)
            if key in events:
                facts = (*held.events, *events[key])
                found[key] = _ArchivedOperation(head, facts, Timeline.of(standing(facts)), offsets[key])
            else:
                found[key] = replace(held, head=head)
        new = [key for key in found.keys() - read_to.keys() if found[key].timeline.phase not in ENDED]
        return found, published(self._archive, new) if new else []


async def _again(work: Callable[[], Awaitable[None]], source: str) -> None:
    """A wall display outlives any outage, and says on its face that there is one."""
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
