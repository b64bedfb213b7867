"""Where an operation's patient was when, as far as its milestones tell."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from ...schemas.his import HisEvent, Step
from ...schemas.patients import Ownership
from ...schemas.record import NEVER
from ...schemas.timeline import Timeline, standing

ORDER = {step: rank for rank, step in enumerate(Step)}
ENTRIES = (Step.IN_ROOM, Step.IN_RECOVERY)
"""The steps that begin a visit."""


def place_name(location: str | None) -> str | None:
    """A location in one spelling, or None if it is blank. Systems disagree about letter case and padding."""
    return (location or "").strip().casefold() or None


class Visit(Struct, frozen=True):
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
    """The booking names another theatre, so the entry may be charted in the wrong one."""
    end: int = NEVER
    left: bool = False
    """The end is a charted exit, not merely the first sign of the patient somewhere else."""


@dataclass(frozen=True)
class Outline:
    """An operation as matching needs it: whose it is, how far it has come, and where it took place."""

    operation_id: str
    patients: frozenset[str]
    """More than one means a merge, or a dispute."""
    timeline: Timeline

    @classmethod
    def of(cls, operation_id: str, revisions: Iterable[HisEvent] = ()) -> "Outline":
        """The outline of whichever of these events stand."""
        events = standing(revisions)
        return cls(operation_id, Ownership.of(events).patient_ids, Timeline.of(events))

    @cached_property
    def visits(self) -> list[Visit]:
        """The patient's times in theatres and bays, in order."""
        return [cut_short(visit, self.timeline.stops) for visit in _visits(self)]


def cut_short(visit: Visit, elsewhere_at: Iterable[int]) -> Visit:
    """End a visit that has no charted exit at the first later sign that the patient had gone."""
    end = min((at for at in elsewhere_at if at > visit.seen_at), default=NEVER)
    return visit if visit.left or end >= visit.end else replace(visit, end=end)


def _visits(outline: Outline) -> list[Visit]:
    """The visits that the milestones give. Each entry begins one, unless the patient is there already."""
    booked = place_name(outline.timeline.planned_location)
    milestones = sorted(outline.timeline.milestones, key=lambda timed: (timed[0], ORDER[timed[1].step]))
    visits: list[Visit] = []
    for at, milestone in milestones:
        step = milestone.step
        location = place_name(milestone.location)
        if visits and visits[-1].end == NEVER:
            visits[-1] = _after_step(visits[-1], step, location, at)
        still_there = visits and visits[-1].end == NEVER
        if step in ENTRIES and not still_there:
            visit = Visit(
                operation_id=outline.operation_id,
                patients=outline.patients,
                location=location,
                start=at,
                step=step,
                seen_at=at,
                booked_elsewhere=step is Step.IN_ROOM and booked not in (location, None),
            )
            visits.append(visit)
    return visits


def _after_step(visit: Visit, step: Step, location: str | None, at: int) -> Visit:
    """An open visit after the next milestone, which may end it or show that the patient was still there."""
    in_bay = visit.step is Step.IN_RECOVERY
    if step in ENTRIES:
        same_kind = in_bay == (step is Step.IN_RECOVERY)
        entered_again = same_kind and location in (visit.location, None)
        return replace(visit, seen_at=at) if entered_again else replace(visit, end=at)
    own_exit = Step.OUT_OF_RECOVERY if in_bay else Step.OUT_OF_ROOM
    if step is own_exit:
        return replace(visit, end=at, left=True)
    if step is Step.OUT_OF_RECOVERY:
        return replace(visit, end=at)
    if in_bay:
        return visit
    return replace(visit, seen_at=at, step=max(visit.step, step, key=ORDER.__getitem__))
