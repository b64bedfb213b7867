"""Whose a place's samples are at each moment. In doubt they are nobody's, until the chart says more."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from ...schemas.his import Step
from ...schemas.record import HOUR, MINUTE, NEVER
from .outline import ORDER, Visit

GAP = 6 * MINUTE
"""A monitor without a reading for longer than this may have been moved to another patient."""
TURNOVER = 30 * MINUTE
"""How long before a charted entry the new patient may already have been on the monitor."""

Gap = tuple[int, int]
"""The times of the readings before and after a silence."""
SurvivorOf = Callable[[str], str]
"""Gives one name to all of a patient's merged ids."""


class _VisitLimits(NamedTuple):
    """How long a visit with no charted exit is believed."""

    gap_ms: int
    """The silence that puts the rest of it in doubt."""
    timeout_ms: int
    """The time after its last milestone that ends it."""


_VISIT_LIMITS = {
    Step.IN_ROOM: _VisitLimits(15 * MINUTE, 12 * HOUR),
    Step.INDUCTION: _VisitLimits(15 * MINUTE, 12 * HOUR),
    Step.INCISION: _VisitLimits(15 * MINUTE, 24 * HOUR),
    Step.CLOSURE: _VisitLimits(GAP, 2 * HOUR),
    Step.AWAKE: _VisitLimits(GAP, HOUR),
    Step.IN_RECOVERY: _VisitLimits(GAP, 12 * HOUR),
}
"""By the furthest step charted."""
_UNDER_WAY = (Step.INDUCTION, Step.INCISION)
_FINISHING = (Step.CLOSURE, Step.AWAKE)


class Doubt(StrEnum):
    """Why a sample has no operation. The value is its dead letter's reason."""

    VACANT = "no-operation"
    MISMATCH = "patient-mismatch"
    CONTESTED = "two-operations"
    UNCONFIRMED = "unconfirmed"


class Stay(NamedTuple):
    """A visit as one place sees it, from `start` up to but not including `end`."""

    operation_id: str
    patients: frozenset[str]
    start: int
    end: int
    sure_to: int
    """From here on the monitor may be on someone else."""
    named_to: int
    """The same, for a monitor that names this patient."""
    placed: bool
    """The milestone named this place. If it named none, only the monitor's patient id links them."""


def stays_of(visits: Iterable[Visit], gaps: Sequence[Gap], *, placed: bool = True) -> list[Stay]:
    """The stays that these visits make in one place, in order.

    `gaps` are the place's silences, in order, beginning with the time before its first reading.
    """
    ordered = sorted(visits, key=lambda visit: (visit.start, visit.operation_id))
    stays = []
    for index, visit in enumerate(ordered):
        end = visit.end
        sure_to = visit.end
        if not visit.left:
            limits = _VISIT_LIMITS[visit.step]
            end = min(end, visit.seen_at + limits.timeout_ms)
            successor = next((later for later in ordered[index + 1 :] if later.start > visit.seen_at), None)
            if successor and successor.start < end:
                end = min(end, _gave_way_at(visit, successor, gaps))
            sure_to = min(end, _in_doubt_from(visit, gaps, limits.gap_ms))
        stay = Stay(
            operation_id=visit.operation_id,
            patients=visit.patients,
            start=visit.start,
            end=end,
            sure_to=sure_to,
            named_to=end if visit.step in _UNDER_WAY else sure_to,
            placed=placed,
        )
        stays.append(stay)
    return stays


def _in_doubt_from(visit: Visit, gaps: Sequence[Gap], gap_ms: int) -> int:
    """When the monitor had first been silent for `gap_ms` after the visit's last milestone, or NEVER."""
    for since, until in gaps:
        was_monitored = since >= visit.start or visit.step in _FINISHING
        limit = max(since, visit.seen_at) + gap_ms
        if was_monitored and until > limit:
            return limit
    return NEVER


def _gave_way_at(visit: Visit, successor: Visit, gaps: Sequence[Gap]) -> int:
    """When a visit with no charted exit gave way. NEVER if the newcomer may be charted in the wrong room."""
    earliest_turnover = max(successor.start - TURNOVER, visit.seen_at)
    for since, until in gaps:
        paused_for_turnover = until > earliest_turnover and since < successor.start + GAP
        if paused_for_turnover:
            return min(successor.start, max(since + GAP, visit.seen_at))
    suspect = visit.step in _UNDER_WAY or successor.booked_elsewhere
    confirmed = successor.left or ORDER[successor.step] >= ORDER[Step.INCISION]
    return NEVER if suspect and not confirmed else successor.start


def fate_at(stays: Iterable[Stay], at: int, patient: str | None, survivor: SurvivorOf) -> str | Doubt:
    """The id of the operation that a sample at this time belongs to, or the doubt about it.

    `patient` is the one that the monitor named, if it named any.
    """
    covering = [stay for stay in stays if stay.start <= at < stay.end]
    here = [stay for stay in covering if stay.placed]
    if patient is not None:
        candidates = here or covering
        named = [stay for stay in candidates if {*map(survivor, stay.patients)} == {survivor(patient)}]
        if not named and any(stay.patients for stay in here):
            return Doubt.MISMATCH
        if len(named) == 1:
            return named[0].operation_id if at < named[0].named_to else Doubt.UNCONFIRMED
        here = named or here
    if not here:
        return Doubt.VACANT
    if len(here) > 1:
        return Doubt.CONTESTED
    return here[0].operation_id if at < here[0].sure_to else Doubt.UNCONFIRMED
