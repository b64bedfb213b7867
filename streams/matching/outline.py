"""Where an operation's patient was when, as far as its milestones tell."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...schemas.his import HisEvent, Step
from ...schemas.patients import Ownership
from ...schemas.record import NEVER
from ...schemas.timeline import Timeline, standing

ORDER = {step: rank for rank, step in enumerate(Step)}
ENTRIES = (Step.IN_ROOM, Step.IN_RECOVERY)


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


@dataclass(frozen=True, slots=True)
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

    def visits(self) -> list[Visit]:
        """The patient's times in theatres and bays, in order."""
        return [cut(visit, self.timeline.stops) for visit in _visits(self)]


def cut(visit: Visit, elsewhere_at: Iterable[int]) -> Visit:
    """End a visit that has no charted exit at the first later sign that the patient had gone."""
    end = min((at for at in elsewhere_at if at > visit.seen_at), default=NEVER)
    return visit if visit.left or end >= visit.end else replace(visit, end=end)


def _visits(outline: Outline) -> list[Visit]:
    operation_id, patients = outline.operation_id, outline.patients
    booked = place_name(outline.timeline.planned_location)
    visits: list[Visit] = []
    for at, milestone in sorted(outline.timeline.milestones, key=lambda pair: (pair[0], ORDER[pair[1].step])):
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
