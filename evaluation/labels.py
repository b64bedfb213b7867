"""What happened after an operation. `schemas.outcomes` has each outcome's rule, and this applies it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from ..schemas.his import HisEvent
from ..schemas.kinds import kind_of
from ..schemas.outcomes import OUTCOMES, History, LabelRule, OutcomeName
from ..schemas.patients import Identities, Ownership
from ..schemas.timeline import Timeline, standing, transition_of
from ..storage.archive import Archive, OperationRow


class Labelled(NamedTuple):
    """One operation's label, which is None while it is unknown, and whose operation it was."""

    patient: str
    """The id that the patient goes by, or the operation's id where no patient was named."""
    label: bool | None
    aliases: frozenset[str]
    """That id, and all that were merged with it."""


def label(
    outcome: OutcomeName,
    events: Sequence[HisEvent],
    began_at: int,
    rule: LabelRule | None = None,
    elsewhere: Iterable[HisEvent] = (),
) -> bool | None:
    """Whether the outcome happened, or None while that is unknown.

    `events` stand for this operation, and `elsewhere` for the patient's others.
    """
    timeline = Timeline.of(events)
    if timeline.cancelled:
        return None
    began_at = min(timeline.reached_at.values(), default=began_at)
    since = [event for event in (*events, *elsewhere) if event.occurred_at >= began_at]
    since.sort(key=attrgetter("occurred_at"))
    return OUTCOMES[outcome].label(History(timeline, began_at, events, since, rule or LabelRule()))


def archive_labels(
    archive: Archive, operations: Sequence[OperationRow], outcome: OutcomeName, rule: LabelRule | None = None
) -> dict[str, Labelled]:
    """The label of each operation, by id.

    A death or a discharge counts on whichever of the patient's operations it was filed.
    """
    everyone = archive.operations()
    events, ownerships = _with_the_patients_others(archive, operations, everyone)
    identities = Identities.across(ownerships.values())
    patients = {name: ownership.patient(identities) or name for name, ownership in ownerships.items()}
    of_patient: dict[str, list[HisEvent]] = defaultdict(list)
    for operation_id, held in events.items():
        of_patient[patients[operation_id]] += held

    # Among the newest operations only the deaths are known yet. Counting those would overstate the risk.
    known_times = [event.known_at for held in events.values() for event in held]
    now = max([0, *known_times, *(row.began_at for row in everyone)])
    known_to = now - OUTCOMES[outcome].follow_up_ms

    found = {}
    for row in operations:
        patient = patients[row.operation_id]
        happened = None
        if row.began_at <= known_to:
            happened = label(outcome, events[row.operation_id], row.began_at, rule, of_patient[patient])
        found[row.operation_id] = Labelled(patient, happened, identities.group(patient))
    return found


def _with_the_patients_others(
    archive: Archive, operations: Sequence[OperationRow], everyone: Sequence[OperationRow]
) -> tuple[dict[str, list[HisEvent]], dict[str, Ownership]]:
    """The events that bear on labels, and the ownership, of these operations and their patients' others."""
    operations_of = defaultdict(list)
    for row in everyone:
        operations_of[row.patient_id].append(row.operation_id)
    events: dict[str, list[HisEvent]] = {}
    ownerships: dict[str, Ownership] = {}
    unread = sorted({row.operation_id for row in operations})
    while unread:
        events |= {operation_id: [] for operation_id in unread}
        ownerships |= {operation_id: Ownership() for operation_id in unread}
        patient_ids: set[str] = set()
        for journal in archive.journals(unread, facts_only=True):
            operation_id = journal[0].entry.operation_id
            revisions = [fact.event for _, entry in journal for fact in entry.facts]
            ownership = Ownership.of_journal(revisions)
            events[operation_id] = list(filter(_bears_on_labels, standing(revisions)))
            ownerships[operation_id] = ownership
            patient_ids.update(ownership.patient_ids, *ownership.merges)
        others = {other for patient_id in patient_ids for other in operations_of[patient_id]}
        unread = sorted(others - events.keys())
    return events, ownerships


def _bears_on_labels(event: HisEvent) -> bool:
    return transition_of(event) is not None or kind_of(event).follow_up
