"""What an operation's own events say about who it was on, and where that patient was when."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ...schemas.his import HisEvent, Step
from ...schemas.record import DAY
from ..engine.chart import NEVER, standing

ORDER = {step: rank for rank, step in enumerate(Step)}
ENTRIES = (Step.IN_ROOM, Step.IN_RECOVERY)
UNCHARTED_END = DAY
"""An operation with no charted end is taken to be over this long after its last milestone."""


def place_name(location: str | None) -> str | None:
    """Systems disagree about letter case and padding."""
    return (location or "").strip().casefold() or None


@dataclass(frozen=True, slots=True)
class Visit:
    """A patient's time in one theatre or bay, as far as the milestones tell."""

    operation_id: str
    patients: frozenset[str]
    location: str | None
    start: int
    step: Step
    """The furthest step charted during it."""
    seen_at: int
    """The last moment that a milestone puts the patient there."""
    booked_elsewhere: bool = False
    end: int = NEVER
    left: bool = False
    """The end is a charted exit, not merely the first sign of the patient somewhere else."""


@dataclass(slots=True)
class Outline:
    patients: frozenset[str] = frozenset()
    """More than one means a merge, or a mistake."""
    first_at: int = NEVER
    planned_at: int = NEVER
    began_at: int = NEVER
    ended_at: int = NEVER
    cancelled: bool = False
    visits: list[Visit] = field(default_factory=list)

    @classmethod
    def of(cls, operation_id: str, revisions: Iterable[HisEvent]) -> "Outline":
        events = standing(revisions)
        if not events:
            return cls()
        # One misfiled dose must not hand the operation to another patient.
        named = {e.patient_id for e in events if e.patient_id and (e.booking or e.milestone)}
        outline = cls(
            frozenset(named or {e.patient_id for e in events if e.patient_id}), events[0].occurred_at
        )
        booked, scheduled_at = None, None
        for booking in (e.booking for e in events if e.booking):
            booked = place_name(booking.location) or booked
            scheduled_at = booking.scheduled_at or scheduled_at
        outline.planned_at = scheduled_at or outline.first_at
        outline.cancelled = any(e.cancellation for e in events)

        acts = [e for e in events if e.milestone] or [e for e in events if e.dose or e.fluid or e.pain]
        if acts:
            last = acts[-1]
            outline.began_at = acts[0].occurred_at
            over = last.milestone and last.milestone.step is Step.OUT_OF_RECOVERY
            outline.ended_at = last.occurred_at + (0 if over else UNCHARTED_END)
        elif scheduled_at:
            outline.ended_at = scheduled_at + 2 * DAY
        stops = [e.occurred_at for e in events if e.cancellation or e.discharge or e.death]
        outline.ended_at = min([outline.ended_at, *stops])
        for visit in _visits(operation_id, outline.patients, booked, events):
            outline.visits.append(cut(visit, stops))
        return outline


def cut(visit: Visit, elsewhere_at: Iterable[int]) -> Visit:
    """End a visit that has no charted exit at the first later sign that the patient had gone."""
    end = min((at for at in elsewhere_at if at > visit.seen_at), default=NEVER)
    return visit if visit.left or end >= visit.end else replace(visit, end=end)


def _visits(
    operation_id: str, patients: frozenset[str], booked: str | None, events: Iterable[HisEvent]
) -> list[Visit]:
    steps = [(e.occurred_at, e.milestone) for e in events if e.milestone]
    visits: list[Visit] = []
    for at, milestone in sorted(steps, key=lambda pair: (pair[0], ORDER[pair[1].step])):
        step, location = milestone.step, place_name(milestone.location)
        here = visits[-1] if visits and visits[-1].end == NEVER else None
        in_bay = here is not None and here.step is Step.IN_RECOVERY
        if step in ENTRIES:
            if here and in_bay == (step is Step.IN_RECOVERY) and location in (here.location, None):
                visits[-1] = replace(here, seen_at=at)
                continue
            if here:
                visits[-1] = replace(here, end=at)
            elsewhere = step is Step.IN_ROOM and booked not in (location, None)
            visits.append(Visit(operation_id, patients, location, at, step, at, elsewhere))
        elif here and step is (Step.OUT_OF_RECOVERY if in_bay else Step.OUT_OF_ROOM):
            visits[-1] = replace(here, end=at, left=True)
        elif here and step is Step.OUT_OF_RECOVERY:
            visits[-1] = replace(here, end=at)
        elif here and not in_bay:
            visits[-1] = replace(here, seen_at=at, step=max(here.step, step, key=ORDER.__getitem__))
    return visits
