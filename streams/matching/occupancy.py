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


class _Patience(NamedTuple):
    gap_ms: int
    timeout_ms: int


_PATIENCE = {
    Step.IN_ROOM: _Patience(15 * MINUTE, 12 * HOUR),
    Step.INDUCTION: _Patience(15 * MINUTE, 12 * HOUR),
    Step.INCISION: _Patience(15 * MINUTE, 24 * HOUR),
    Step.CLOSURE: _Patience(GAP, 2 * HOUR),
    Step.AWAKE: _Patience(GAP, HOUR),
    Step.IN_RECOVERY: _Patience(GAP, 12 * HOUR),
}
"""By the furthest step: the silence, and the time since the last milestone, that end an open visit."""
_UNDER_WAY = (Step.INDUCTION, Step.INCISION)
_FINISHING = (Step.CLOSURE, Step.AWAKE)


class Doubt(StrEnum):
    """Why a sample has no operation. The value is its dead letter's reason."""

    VACANT = "no-operation"
    MISMATCH = "patient-mismatch"
    CONTESTED = "two-operations"
    UNCONFIRMED = "unconfirmed"


class Stay(NamedTuple):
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


def stays(visits: Iterable[Visit], gaps: Sequence[Gap], *, placed: bool = True) -> list[Stay]:
    """`gaps` are the place's silences, in order, beginning with the time before its first reading."""
    ordered = sorted(visits, key=lambda visit: (visit.start, visit.operation_id))
    found = []
    for i, visit in enumerate(ordered):
        end = sure_to = visit.end
        if not visit.left:
            patience = _PATIENCE[visit.step]
            end = min(end, visit.seen_at + patience.timeout_ms)
            successor = next((v for v in ordered[i + 1 :] if v.start > visit.seen_at), None)
            if successor and successor.start < end:
                end = min(end, _handover(visit, successor, gaps))
            sure_to = min(end, _fell_silent(visit, gaps, patience.gap_ms))
        named_to = end if visit.step in _UNDER_WAY else sure_to
        found.append(Stay(visit.operation_id, visit.patients, visit.start, end, sure_to, named_to, placed))
    return found


def _fell_silent(visit: Visit, gaps: Sequence[Gap], gap_ms: int) -> int:
    for since, until in gaps:
        was_monitored = since >= visit.start or visit.step in _FINISHING
        if was_monitored and until > (limit := max(since, visit.seen_at) + gap_ms):
            return limit
    return NEVER


def _handover(visit: Visit, successor: Visit, gaps: Sequence[Gap]) -> int:
    """When a visit with no charted exit gave way. NEVER if the newcomer may be charted in the wrong room."""
    for since, until in gaps:
        if until > max(successor.start - TURNOVER, visit.seen_at) and since < successor.start + GAP:
            return min(successor.start, max(since + GAP, visit.seen_at))
    suspect = visit.step in _UNDER_WAY or successor.booked_elsewhere
    confirmed = successor.left or ORDER[successor.step] >= ORDER[Step.INCISION]
    return NEVER if suspect and not confirmed else successor.start


def verdict(
    present: Iterable[Stay], at: int, patient: str | None, survivor: Callable[[str], str]
) -> str | Doubt:
    """The operation, or the doubt. `survivor` gives one name to all of a patient's merged ids."""
    present = [stay for stay in present if stay.start <= at < stay.end]
    here = [stay for stay in present if stay.placed]
    if patient is not None:
        named = [stay for stay in here or present if {*map(survivor, stay.patients)} == {survivor(patient)}]
        if not named and any(stay.patients for stay in here):
            return Doubt.MISMATCH
        if len(named) == 1:
            return named[0].operation_id if at < named[0].named_to else Doubt.UNCONFIRMED
        here = named or here
    if len(here) != 1:
        return Doubt.CONTESTED if here else Doubt.VACANT
    return here[0].operation_id if at < here[0].sure_to else Doubt.UNCONFIRMED
