"""An operation's life, as its HIS events tell it in any order of arrival.

An event may be sent again with a higher revision, to correct or withdraw it. `standing` picks the revisions
that hold. A `Timeline` then takes those in the order that they happened, through the table `TRANSITIONS`:

- The operation is in the furthest phase that has been charted, so a missing step holds nothing up.
- A cancellation outranks every phase, until a later booking or entry to the room reinstates the operation.
- A horizon is the time of reaching a phase. Nothing after it is an input to the outcomes that end there.

The matcher, the engine, the archive, the labels and the board all read this one account.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import auto
from operator import attrgetter
from typing import NamedTuple

import msgspec

from . import his
from .his import HisEvent, Step
from .kinds import KINDS
from .record import DAY, NEVER, Symbols

UNCHARTED_END = DAY
"""An operation with no charted end is taken to be over this long after its last milestone."""
UNKEPT_BOOKING = 2 * DAY
"""One that never began is taken to be over this long after it was due."""


class Phase(Symbols):
    """How far an operation has come. The order matters: a later phase outranks an earlier one."""

    UNKNOWN = auto()
    BOOKED = auto()
    IN_ROOM = auto()
    INCISION = auto()
    CLOSURE = auto()
    AWAKE = auto()
    RECOVERY = auto()
    CLOSED = auto()
    CANCELLED = auto()


RANK = {phase: rank for rank, phase in enumerate(Phase)}
OPEN = (Phase.BOOKED, Phase.IN_ROOM, Phase.INCISION, Phase.CLOSURE, Phase.AWAKE, Phase.RECOVERY)
MONITORED = frozenset({Phase.IN_ROOM, Phase.INCISION, Phase.CLOSURE})
"""The phases in which a silent monitor is a fault."""
ENDED = frozenset({Phase.CLOSED, Phase.CANCELLED})


class Transition(NamedTuple):
    """What one kind of event does to an operation: the phase that it reaches, and any other effect."""

    phase: Phase
    reinstates: bool = False
    """It undoes an earlier cancellation."""
    stops: bool = False
    """It says that the patient has gone, though no milestone saw them leave."""


TRANSITIONS: dict[Step | type[his.Body], Transition] = {
    his.Booking:          Transition(Phase.BOOKED, reinstates=True),
    Step.IN_ROOM:         Transition(Phase.IN_ROOM, reinstates=True),
    Step.INDUCTION:       Transition(Phase.IN_ROOM),
    Step.INCISION:        Transition(Phase.INCISION),
    Step.CLOSURE:         Transition(Phase.CLOSURE),
    Step.AWAKE:           Transition(Phase.AWAKE),
    Step.OUT_OF_ROOM:     Transition(Phase.RECOVERY),
    Step.IN_RECOVERY:     Transition(Phase.RECOVERY),
    Step.OUT_OF_RECOVERY: Transition(Phase.CLOSED),
    his.Discharge:        Transition(Phase.CLOSED, stops=True),
    his.Death:            Transition(Phase.CLOSED, stops=True),
    his.Cancellation:     Transition(Phase.CANCELLED, stops=True),
}  # fmt: skip

chronological = attrgetter("occurred_at", "event_id")
"""The sort key that puts events in the order that they happened."""


def transition_of(event: HisEvent) -> Transition | None:
    """What the event does to the operation's phase. None for one that leaves it alone."""
    return _transition(event.body)


def _transition(body: his.Body) -> Transition | None:
    return TRANSITIONS.get(body.step if isinstance(body, his.Milestone) else type(body))


def supersedes(new: HisEvent, old: HisEvent) -> bool:
    """Whether `new` replaces `old`, which has the same id. The higher revision does."""
    return _precedence(new) > _precedence(old)


def _precedence(event: HisEvent) -> tuple[int, bool, int, bytes]:
    """The key that ranks versions of one event, by revision first.

    The rest is there only to make a tie fall the same way every time.
    """
    return event.revision, event.withdrawal is not None, event.known_at, msgspec.msgpack.encode(event)


def standing(events: Iterable[HisEvent]) -> list[HisEvent]:
    """The events that hold after corrections and withdrawals, in the order that they happened."""
    latest: dict[str, HisEvent] = {}
    for event in events:
        held = latest.get(event.event_id)
        if held is None or supersedes(event, held):
            latest[event.event_id] = event
    return sorted((event for event in latest.values() if event.withdrawal is None), key=chronological)


@dataclass(slots=True)
class Timeline:
    """What was planned for one operation, and how far it has come."""

    first_at: int = NEVER
    """The time of its first event of any kind."""
    booked: bool = False
    procedure: str | None = None
    planned_location: str | None = None
    scheduled_at: int | None = None
    milestones: list[tuple[int, his.Milestone]] = field(default_factory=list)
    """Each with its time."""
    reached_at: dict[Phase, int] = field(default_factory=dict)
    """When a milestone first put it in each phase."""
    in_room_at: int | None = None
    stops: list[int] = field(default_factory=list)
    """When it was cancelled, or its patient was discharged or died."""
    _furthest: Phase = Phase.BOOKED
    _last_location: str | None = None
    _cancelled_at: int = NEVER
    _reinstated_at: int = -NEVER
    _closed_at: int = NEVER
    _first_care_at: int = NEVER
    _last_care_at: int | None = None

    @classmethod
    def of(cls, events: Iterable[HisEvent]) -> "Timeline":
        """The timeline of events that `standing` has given."""
        timeline = cls()
        for event in events:
            timeline.add(event)
        return timeline

    def add(self, event: HisEvent) -> None:
        """Take in a standing event that happened after all those before it."""
        at = event.occurred_at
        body = event.body
        if at < self.first_at:
            self.first_at = at
        if KINDS[type(body)].care:
            self._first_care_at = min(self._first_care_at, at)
            self._last_care_at = at
        transition = _transition(body)
        if transition is None:
            return
        self._move(transition, at)
        if event.booking:
            self._plan(event.booking)
        elif event.milestone:
            self._step(event.milestone, transition.phase, at)

    def _move(self, transition: Transition, at: int) -> None:
        if transition.stops:
            self.stops.append(at)
        if transition.phase is Phase.CANCELLED:
            self._cancelled_at = at
            self.scheduled_at = None
            return
        if transition.stops:
            self._closed_at = min(self._closed_at, at)
        if transition.reinstates and at > self._cancelled_at:
            self._cancelled_at = NEVER
            self._reinstated_at = at
        if RANK[transition.phase] > RANK[self._furthest]:
            self._furthest = transition.phase

    def _plan(self, booking: his.Booking) -> None:
        self.booked = True
        self.procedure = booking.procedure or self.procedure
        self.planned_location = booking.location or self.planned_location
        self.scheduled_at = booking.scheduled_at or self.scheduled_at

    def _step(self, milestone: his.Milestone, phase: Phase, at: int) -> None:
        self.milestones.append((at, milestone))
        self.reached_at.setdefault(phase, at)
        self._last_location = milestone.location or self._last_location
        if milestone.step is Step.IN_ROOM and self.in_room_at is None:
            self.in_room_at = at

    @property
    def phase(self) -> Phase:
        """The furthest phase that has been charted, unless a cancellation stands."""
        return self._furthest if self._cancelled_at == NEVER else Phase.CANCELLED

    @property
    def cancelled(self) -> bool:
        return self._cancelled_at != NEVER

    @property
    def location(self) -> str | None:
        """Where the patient was last charted, or else the planned theatre."""
        return self._last_location or self.planned_location

    @property
    def theatre(self) -> str | None:
        """The room that the patient last entered, or else the planned one."""
        entered = [
            step.location for _, step in self.milestones if step.step is Step.IN_ROOM and step.location
        ]
        return entered[-1] if entered else self.planned_location

    @property
    def began_at(self) -> int:
        """The time of its first milestone or, if it has none, of its first care. NEVER until then."""
        return self.milestones[0][0] if self.milestones else self._first_care_at

    @property
    def due_at(self) -> int:
        """When it began or, if it has yet to or has been rebooked since, when it is expected to."""
        if self._reinstated_at <= self.began_at < NEVER:
            return self.began_at
        return self.scheduled_at or max(self.first_at, self._reinstated_at)

    @property
    def ends_at(self) -> int:
        """When it ended, or will count as ended if nothing more is charted. NEVER for an undated booking."""
        return min(self._expected_end(), self._cancelled_at, self._closed_at)

    def _expected_end(self) -> int:
        last_at = self._last_care_at
        wait = UNCHARTED_END
        if self.milestones:
            last_at, milestone = self.milestones[-1]
            wait = 0 if TRANSITIONS[milestone.step].phase is Phase.CLOSED else UNCHARTED_END
        if last_at is not None and last_at >= self._reinstated_at:
            return last_at + wait
        return self.scheduled_at + UNKEPT_BOOKING if self.scheduled_at else NEVER

    def horizon(self, phase: Phase) -> int:
        """When a milestone first put it in this phase or a later one. NEVER if none has."""
        times = (at for reached, at in self.reached_at.items() if RANK[reached] >= RANK[phase])
        return min(times, default=NEVER)
