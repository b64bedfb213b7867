"""What happened after an operation. Until follow-up is complete there is no label: not even a negative."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from ..schemas.his import HisEvent
from ..schemas.journal import Journalled
from ..schemas.outputs import Outcome
from ..schemas.record import DAY, MINUTE
from ..schemas.timeline import Phase
from ..storage.archive import Archive, OperationRow
from ..streams.engine.chart import FOLLOW_UP, NEVER, Course, standing

FOLLOW_UP_MS = 30 * DAY


class LabelRule(Struct, frozen=True, forbid_unknown_fields=True):
    """What is settable about the outcomes. A bundle's is `msgspec.convert(manifest.label, LabelRule)`."""

    pain_score: Annotated[float, Meta(gt=0, le=10)] = 4
    pain_within_min: Annotated[int, Meta(gt=0)] = 30
    icu_over_hours: Annotated[float, Meta(ge=0)] = 0


class Labelled(NamedTuple):
    patient: str
    """One name for all of a patient's merged ids, or the operation's id where no patient was named."""
    label: bool | None


class _History(NamedTuple):
    course: Course
    began_at: int
    own: Sequence[HisEvent]
    since: Sequence[HisEvent]
    """From the operation's start on, the events of all the patient's operations."""
    rule: LabelRule


def events_of(journal: Iterable[Journalled]) -> list[HisEvent]:
    """An operation's standing HIS events."""
    return standing(fact.event for _, entry in journal for fact in entry.facts)


def label(
    outcome: Outcome,
    events: Sequence[HisEvent],
    began_at: int,
    rule: LabelRule | None = None,
    elsewhere: Iterable[HisEvent] = (),
) -> bool | None:
    """`events` stand for this operation, and `elsewhere` for the patient's others."""
    course = Course.of(events)
    if course.phase is Phase.CANCELLED:
        return None
    began_at = min(course.reached_at.values(), default=began_at)
    since = sorted(
        (e for e in (*events, *elsewhere) if e.occurred_at >= began_at), key=lambda e: e.occurred_at
    )
    return _LABELS[outcome](_History(course, began_at, events, since, rule or LabelRule()))


def archive_labels(
    archive: Archive, operations: Sequence[OperationRow], outcome: Outcome, rule: LabelRule | None = None
) -> dict[str, Labelled]:
    """By operation id. A death or discharge counts on whichever of the patient's operations it was filed."""
    everyone = archive.operations()
    by_patient = defaultdict(list)
    for row in everyone:
        by_patient[row.patient_id].append(row.operation_id)
    names = {row.operation_id: row.patient_id or row.operation_id for row in everyone}
    events: dict[str, list[HisEvent]] = {}
    merged: dict[str, str] = {}

    def root(name: str) -> str:
        return root(merged[name]) if name in merged else name

    unread = {row.operation_id for row in operations}
    while unread:
        ids = sorted(unread)
        events |= {key: [] for key in ids}
        patients = {names[key] for key in ids}
        for journal in archive.journals(ids, facts_only=True):
            key = journal[0].entry.operation_id
            events[key] = [e for e in events_of(journal) if _bears_on_labels(e)]
            for former in (e.merge.former_patient_id for e in events[key] if e.merge):
                patients.add(former)
                if root(former) != root(names[key]):
                    merged[root(former)] = root(names[key])
        unread = {key for patient in patients for key in by_patient.get(patient, ())} - events.keys()

    shared: dict[str, list[HisEvent]] = defaultdict(list)
    for key, held in events.items():
        shared[root(names[key])] += held
    # Among the newest operations only the deaths are known yet. Counting those would overstate the risk.
    newest = max((e.known_at for held in events.values() for e in held), default=0)
    known_to = max([newest, *(row.began_at for row in everyone)]) - FOLLOW_UP_MS
    found = {}
    for row in operations:
        patient, too_recent = (
            root(names[row.operation_id]),
            outcome == "death-30d" and row.began_at > known_to,
        )
        had = label(outcome, events[row.operation_id], row.began_at, rule, shared[patient])
        found[row.operation_id] = Labelled(patient, None if too_recent else had)
    return found


def _bears_on_labels(event: HisEvent) -> bool:
    return bool(event.milestone or event.cancellation or isinstance(event.body, FOLLOW_UP))


def _died(event: HisEvent) -> bool:
    return bool(event.death or (event.discharge and not event.discharge.alive))


def _pain(history: _History) -> bool | None:
    woke = history.course.horizon("pain")
    if woke == NEVER:
        return None
    end = woke + history.rule.pain_within_min * MINUTE
    scores = [e.pain.score for e in history.own if e.pain and woke <= e.occurred_at <= end]
    if scores and max(scores) >= history.rule.pain_score:
        return True
    over = history.course.phase is Phase.CLOSED or history.own[-1].occurred_at >= end
    return False if scores and over else None


def _death_30d(history: _History) -> bool | None:
    end = history.began_at + FOLLOW_UP_MS
    if death := next(filter(_died, history.since), None):
        return death.occurred_at <= end
    seen_alive = (e for e in history.since if e.follow_up or e.discharge or e.milestone or e.pain)
    return False if any(e.occurred_at >= end for e in seen_alive) else None


def _in_hospital_death(history: _History) -> bool | None:
    """Decided by how this stay ended: a death in a later stay does not count."""
    own = [e for e in history.own if e.occurred_at >= history.began_at]
    events = own if any(e.discharge for e in own) else history.since
    left = next((e for e in events if e.discharge), None)
    if death := next(
        (e.death for e in events if e.death and (not left or e.occurred_at <= left.occurred_at)), None
    ):
        if death.in_hospital is not None:
            return death.in_hospital
        return True if left else None
    return _died(left) if left else None


def _icu_stay(history: _History) -> bool | None:
    hours = [e.icu_stay.hours for e in history.own if e.icu_stay]
    return sum(hours) > history.rule.icu_over_hours if hours else None


_LABELS: dict[Outcome, Callable[[_History], bool | None]] = {
    "pain": _pain,
    "death-30d": _death_30d,
    "in-hospital-death": _in_hospital_death,
    "icu-stay": _icu_stay,
}
