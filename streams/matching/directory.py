"""The operations and patients that matching knows, and which HIS events each operation should hold.

After each change the directory works that out afresh, and gives the difference to be journalled. So the order
in which events arrived leaves no trace.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...schemas.event_routing import LOOK_BACK
from ...schemas.his import HisEvent
from ...schemas.journal import Fact
from ...schemas.kinds import kind_of
from ...schemas.patients import Identities, merges_in
from ...schemas.record import DAY, NEVER
from ...schemas.timeline import Phase, Timeline, supersedes, transition_of
from ..engine.entry_processor import MAX_FACTS
from .differences import route, send_difference, withdrawn
from .outline import Outline, Visit, cut_short
from .records import Index, KnownOperation, UnassignedEvent, current_revisions
from .refusals import Refusal, refused_fact

SEAL_AFTER = 3 * DAY
"""Less than the engine keeps a closed operation's marker, so that a stray result cannot revive it."""
FORGET_AFTER = 90 * DAY
MAX_OPERATIONS = 200_000
MAX_UNASSIGNED_EVENTS = 500_000
MAX_PATIENT_EVENTS = 5_000
MAX_REVISIONS = 32


@dataclass
class Changes:
    """What the HIS events of one record have changed."""

    facts: dict[str, list[Fact]] = field(default_factory=dict)
    """To journal, by operation."""
    visits: set[Visit] = field(default_factory=set)
    """Those that came or went."""
    patients: set[str] = field(default_factory=set)
    """Those merged or parted."""


class Directory:
    """Keeps HIS events, routes the unassigned ones to operations, and knows each operation's visits.

    `add` only files an event and marks what it makes stale. `settle` then works out all that follows. The two
    tables that it is given are its whole state, and it changes them in place. The rest is built from them.
    """

    def __init__(
        self, operations: dict[str, KnownOperation], unassigned: dict[str, list[UnassignedEvent]]
    ) -> None:
        self.operations = operations
        self.unassigned = unassigned
        """The revisions of each event, by its id, in the order that they came."""
        self.identities = Identities()
        self._outlines: dict[str, Outline] = {}
        """From each operation's own events alone."""
        self._visits: dict[str, list[Visit]] = {}
        self._operations_by_location = Index()
        self._operations_by_patient = Index()
        self._operations_by_event = Index()
        self._unassigned_by_patient = Index()
        self._merge_event_ids: set[str] = set()
        self._stale_operations: set[str] = set()
        self._stale_patients: set[str] = set()
        self._stale_merges = False

        for operation_id, operation in operations.items():
            self._operations_by_event.add(operation.own, operation_id)
            self._update_outline(operation_id)
        for event_id, revisions in unassigned.items():
            for revision in revisions:
                self._index_unassigned(event_id, revision)
        self._rebuild()

    def is_open(self, operation_id: str) -> bool:
        """Whether the operation is known and not sealed, and so can still gain or lose samples."""
        return operation_id in self.operations and not self.operations[operation_id].sealed

    def visits_to(self, location: str) -> list[Visit]:
        """Every open operation's visits to a location, which is spelt as `place_name` gives it."""
        visits = []
        for operation_id in self._operations_by_location.of(location):
            visits += [visit for visit in self._visits[operation_id] if visit.location == location]
        return visits

    def visits_of(self, patient: str) -> list[Visit]:
        """The visits of a patient's open operations, under any of their ids."""
        group = self.identities.group(patient)
        visits = []
        for operation_id in self._operations_by_patient.of(*group):
            visits += [visit for visit in self._visits.get(operation_id, ()) if visit.patients & group]
        return visits

    def add(self, fact: Fact, now: int) -> Iterator[Refusal]:
        """File a HIS event for the next `settle`, and refuse what there is no room for.

        Nothing is filed until the result is iterated.
        """
        event = fact.event
        if event.operation_id is not None:
            self._add_own(event.operation_id, fact, now)
        if event.operation_id is None or event.merge:  # a merge concerns the patient's other operations too
            yield from self._add_unassigned(UnassignedEvent(fact, now, used=event.operation_id is not None))
        for revision in self.unassigned.get(event.event_id, ()):
            self._stale_patients.add(revision.fact.event.patient_id or "")
        if event.event_id in self._merge_event_ids:
            self._stale_merges = True

    def settle(self) -> Changes:
        """Work out all that follows from the events added since the last call."""
        changes = Changes()
        patients = self._stale_patients
        operation_ids = self._stale_operations
        for operation_id in sorted(operation_ids):
            patients |= self._update_outline(operation_id)
        if self._stale_merges:
            before = self.identities
            self.identities = self._standing_identities()
            changes.patients = before.differing(self.identities)

        for survivor in sorted({*map(self.identities.survivor, patients | changes.patients)}):
            group = self.identities.group(survivor)
            theirs = self._operations_by_patient.of(*group)
            operation_ids.update(theirs)
            undisputed = [
                operation_id for operation_id in theirs if self._outlines[operation_id].patients <= group
            ]
            self._reconcile(group, undisputed, changes)
        for operation_id in sorted(operation_ids):
            if self._patient_of(operation_id) is None:
                self._reconcile(frozenset(), [operation_id], changes)
        for operation_id in sorted(operation_ids):
            self._update_visits(operation_id, changes)

        self._stale_patients = set()
        self._stale_operations = set()
        self._stale_merges = False
        return changes

    def expire(self, now: int) -> Iterator[Refusal]:
        """Let go of what is too old to matter. Nothing is taken back from an operation for its age."""
        self._expire_operations(now)
        yield from self._expire_unassigned(now)
        self._rebuild()

    def _expire_operations(self, now: int) -> None:
        """Seal or forget the operations that have been quiet for long enough."""
        for operation_id, operation in list(self.operations.items()):
            idle_ms = now - operation.heard_at
            may_seal = idle_ms > SEAL_AFTER and not operation.sealed
            if idle_ms > FORGET_AFTER:
                self._forget(operation_id)
            elif may_seal and _long_over(self._full_outline(operation_id).timeline, now):
                self._seal(operation)

    def _expire_unassigned(self, now: int) -> Iterator[Refusal]:
        """Drop the old events that no operation holds, and refuse those that none ever took."""
        held: set[str] = set()
        for operation in self.operations.values():
            held.update(event_id for event_id, fact in operation.sent.items() if not fact.event.withdrawal)
        for event_id, revisions in list(self.unassigned.items()):
            keep_ms = FORGET_AFTER if event_id in self._merge_event_ids else LOOK_BACK
            if now - revisions[-1].heard_at <= keep_ms or event_id in held:
                continue
            self._unassigned_by_patient.discard(_patients_named(revisions), event_id)
            self._merge_event_ids.discard(event_id)
            del self.unassigned[event_id]
            message = f"no operation of its patient took it within {keep_ms // DAY} days"
            for revision in revisions:
                if not revision.used:
                    yield refused_fact(revision.fact, "no-operation", message)

    def _rebuild(self) -> None:
        """Work out the identities and every operation's visits afresh.

        This follows expiry too, so that what is left is just what a restored directory would have.
        """
        self.identities = self._standing_identities()
        for operation_id in self.operations:
            self._update_visits(operation_id, Changes())

    def _add_own(self, operation_id: str, fact: Fact, now: int) -> None:
        """File an event under the operation that it names, unless it is superseded or over the limit."""
        if operation_id not in self.operations and len(self.operations) >= MAX_OPERATIONS:
            self._evict_an_operation()
        operation = self.operations.setdefault(operation_id, KnownOperation(operation_id, now))
        event = fact.event
        held = operation.own.get(event.event_id)
        if held:
            accepted = supersedes(event, held.event)
        else:
            allowance = 2 if event.milestone or event.cancellation else 1
            accepted = len(operation.own) < MAX_FACTS * allowance
        if accepted:
            operation.own[event.event_id] = fact
            operation.heard_at = now
            if event.booking or event.milestone:
                operation.sealed = False
            self._operations_by_event.add([event.event_id], operation_id)
        self._stale_operations.add(operation_id)

    def _evict_an_operation(self) -> None:
        """Forget the oldest operation that has no visits or, if they all have some, the oldest of all."""
        oldest = next(iter(self.operations))
        without_visits = (
            operation_id for operation_id in self.operations if operation_id not in self._visits
        )
        self._stale_patients |= self._forget(next(without_visits, oldest))

    def _add_unassigned(self, new: UnassignedEvent) -> Iterator[Refusal]:
        """File one more revision of an unassigned event, and refuse what there is no room for."""
        event = new.fact.event
        revisions = self.unassigned.get(event.event_id, [])
        if any(revision.fact == new.fact for revision in revisions):
            return  # the very same record, which a sequencer read twice
        patient_full = self._unassigned_by_patient.count(event.patient_id or "") >= MAX_PATIENT_EVENTS
        directory_full = len(self.unassigned) >= MAX_UNASSIGNED_EVENTS
        if not revisions and (patient_full or directory_full):
            yield refused_fact(new.fact, "over-limit", "too many events are kept for patients already")
            return
        revisions = [*revisions, new]
        self.unassigned[event.event_id] = revisions
        self._index_unassigned(event.event_id, new)
        self._stale_operations.update(self._operations_by_event.of(event.event_id))
        if len(revisions) > MAX_REVISIONS:
            yield from self._evict_a_revision(event.event_id)

    def _evict_a_revision(self, event_id: str) -> Iterator[Refusal]:
        """Drop the event's oldest revision that is not current or, if they all are, its newest."""
        revisions = self.unassigned[event_id]
        current = current_revisions(revisions)
        evicted = next((revision for revision in revisions if revision not in current), revisions[-1])
        revisions.remove(evicted)
        patient = evicted.fact.event.patient_id
        if patient not in _patients_named(revisions):
            self._unassigned_by_patient.discard([patient], event_id)
            self._stale_patients.add(patient or "")
        if not evicted.used:
            yield refused_fact(evicted.fact, "over-limit", f"its id was sent over {MAX_REVISIONS} times")

    def _index_unassigned(self, event_id: str, revision: UnassignedEvent) -> None:
        self._unassigned_by_patient.add([revision.fact.event.patient_id], event_id)
        if revision.fact.event.merge:
            self._merge_event_ids.add(event_id)

    def _update_outline(self, operation_id: str) -> frozenset[str]:
        """Outline the operation afresh from its own events. Returns the patients that it had and has."""
        earlier = self._outlines.get(operation_id)
        before = earlier.patients if earlier else frozenset()
        own = self.operations[operation_id].own
        outline = Outline.of(operation_id, (fact.event for fact in own.values()))
        self._outlines[operation_id] = outline
        self._operations_by_patient.discard(before, operation_id)
        self._operations_by_patient.add(outline.patients, operation_id)
        return before | outline.patients

    def _patient_of(self, operation_id: str) -> str | None:
        """The id that the operation's patient goes by. None if its events name no patient, or disagree."""
        return self.identities.sole_patient(self._outlines[operation_id].patients)

    def _standing_identities(self) -> Identities:
        """Which ids are one patient, by the merges that have not been corrected or withdrawn."""
        merges = []
        for event_id in self._merge_event_ids:
            for revision in current_revisions(self.unassigned[event_id]):
                if not self._overtaken(revision.fact.event, self._operations_by_event.of(event_id)):
                    merges.append(revision.fact.event)
        return Identities(merges_in(merges))

    def _overtaken(self, event: HisEvent, operation_ids: list[str]) -> bool:
        """Whether a later revision of the event named one of these operations."""
        for operation_id in operation_ids:
            own = self.operations[operation_id].own.get(event.event_id)
            if own and own.event.revision > event.revision:
                return True
        return False

    def _reconcile(self, group: frozenset[str], operation_ids: list[str], changes: Changes) -> None:
        """Bring the operations of one patient, who has the ids in `group`, up to date.

        The group is empty for an operation that belongs to nobody.
        """
        if not operation_ids:
            return
        wanted = {
            operation_id: self._corrections(self.operations[operation_id], group)
            for operation_id in operation_ids
        }
        corrected = {event_id for facts in wanted.values() for event_id in facts}
        to_route = self._patient_facts(group, operation_ids, corrected)
        # Milestones go first, because where the rest belongs depends on them.
        route([fact for fact in to_route if fact.event.milestone], wanted, self.operations)
        route([fact for fact in to_route if not fact.event.milestone], wanted, self.operations)
        for operation_id in operation_ids:
            operation = self.operations[operation_id]
            facts = list(send_difference(operation, wanted[operation_id], group, self.unassigned))
            if facts:
                changes.facts.setdefault(operation_id, []).extend(facts)

    def _corrections(self, operation: KnownOperation, group: frozenset[str]) -> dict[str, Fact]:
        """Later revisions, without an operation id, of events that named this operation. By event id."""
        group = group or self._outlines[operation.operation_id].patients
        found = {}
        for event_id in sorted(event_id for event_id in operation.own if event_id in self.unassigned):
            own = operation.own[event_id]
            only_here = self._operations_by_event.count(event_id) == 1
            for revision in current_revisions(self.unassigned[event_id]):
                event = revision.fact.event
                if event.revision <= own.event.revision:
                    continue
                both_name_a_patient = group and event.patient_id
                if event.patient_id in group or (only_here and not both_name_a_patient):
                    found[event_id] = revision.fact
                elif only_here:  # it turned out to be another patient's
                    found[event_id] = withdrawn(revision.fact)
        return found

    def _patient_facts(
        self, group: frozenset[str], operation_ids: list[str], corrected: set[str]
    ) -> list[Fact]:
        """The patient's current unassigned events that have to be routed to these operations.

        That leaves out those in `corrected`, which follow their originals, and those that are overtaken.
        """
        facts = []
        for event_id in self._unassigned_by_patient.of(*group):
            if event_id in corrected:
                continue
            for revision in current_revisions(self.unassigned[event_id]):
                event = revision.fact.event
                if event.patient_id in group and not self._overtaken(event, operation_ids):
                    facts.append(revision.fact)
        return facts

    def _update_visits(self, operation_id: str, changes: Changes) -> None:
        """Work out the operation's visits again, and add those that came or went to `changes`."""
        visits = [] if self.operations[operation_id].sealed else self._charted_visits(operation_id)
        before = self._visits.pop(operation_id, [])
        self._operations_by_location.discard((visit.location for visit in before), operation_id)
        self._operations_by_location.add((visit.location for visit in visits), operation_id)
        changes.visits |= set(before) ^ set(visits)
        if visits:
            self._visits[operation_id] = visits

    def _charted_visits(self, operation_id: str) -> list[Visit]:
        """The operation's visits. One with no charted exit ends when the patient's next operation begins."""
        patient = self._patient_of(operation_id)
        theirs = self._operations_by_patient.of(*self.identities.group(patient)) if patient else []
        began = [self._full_outline(other).timeline.began_at for other in theirs if other != operation_id]
        elsewhere_at = [at for at in began if at != NEVER]
        return [cut_short(visit, elsewhere_at) for visit in self._full_outline(operation_id).visits]

    def _full_outline(self, operation_id: str) -> Outline:
        """The operation's outline, with the milestones and corrections that reached it by its patient."""
        operation = self.operations[operation_id]
        sent = [
            fact.event
            for event_id, fact in operation.sent.items()
            if fact.event.milestone or event_id in operation.own
        ]
        if not sent:
            return self._outlines[operation_id]
        own = [fact.event for fact in operation.own.values()]
        return Outline.of(operation_id, own + sent)

    def _seal(self, operation: KnownOperation) -> None:
        """Keep only the events that routing follow-up will need, and take nothing else from now on."""
        outline = self._outlines[operation.operation_id]
        needed = {event_id for event_id, fact in operation.own.items() if _outlasts_sealing(fact.event)}
        still_named = {operation.own[event_id].event.patient_id for event_id in needed}
        if not outline.visits or outline.patients - still_named:
            needed = set(operation.own)  # its other events are all that say who or when it was
        self._operations_by_event.discard(operation.own.keys() - needed, operation.operation_id)
        operation.own = {event_id: fact for event_id, fact in operation.own.items() if event_id in needed}
        operation.sent = {
            event_id: fact
            for event_id, fact in operation.sent.items()
            if event_id in needed or _outlasts_sealing(fact.event)
        }
        operation.sealed = True
        self._update_outline(operation.operation_id)

    def _forget(self, operation_id: str) -> frozenset[str]:
        """Remove the operation from every table, and return its patients."""
        operation = self.operations.pop(operation_id)
        patients = self._outlines.pop(operation_id, Outline.of(operation_id)).patients
        visits = self._visits.pop(operation_id, [])
        self._operations_by_event.discard(operation.own, operation_id)
        self._operations_by_patient.discard(patients, operation_id)
        self._operations_by_location.discard((visit.location for visit in visits), operation_id)
        self._stale_operations.discard(operation_id)
        return patients


def _patients_named(revisions: list[UnassignedEvent]) -> list[str | None]:
    return [revision.fact.event.patient_id for revision in revisions]


def _outlasts_sealing(event: HisEvent) -> bool:
    """Whether a sealed operation keeps the event: it does if that moves the phase or is follow-up."""
    return transition_of(event) is not None or kind_of(event).follow_up


def _long_over(timeline: Timeline, now: int) -> bool:
    """Whether the operation took place over a day ago. One that was cancelled or put off may yet go ahead."""
    took_place = timeline.phase is Phase.CLOSED or (timeline.due_at == timeline.began_at != NEVER)
    return took_place and not timeline.cancelled and now - timeline.ends_at > DAY
