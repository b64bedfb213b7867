"""Operations and patients. After each change it works out what every operation should hold, and journals
the difference, so the order in which events arrived leaves no trace."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...schemas.event_routing import LOOK_BACK, operations_reached
from ...schemas.his import HisEvent, Withdrawal
from ...schemas.journal import Fact
from ...schemas.kinds import kind_of
from ...schemas.patients import Identities, merges_in
from ...schemas.record import DAY, NEVER
from ...schemas.timeline import Phase, Timeline, supersedes, transition_of
from ..engine.entry_processor import MAX_FACTS
from .outline import Outline, Visit, cut
from .records import Index, KnownOperation, UnassignedEvent, current
from .refusals import Refusal, refused_fact

SEAL_AFTER = 3 * DAY
"""Less than the engine keeps a closed operation's marker, so that a stray result cannot revive it."""
FORGET_AFTER = 90 * DAY
MAX_CASES = 200_000
MAX_LOOSE_EVENTS = 500_000
MAX_PATIENT_EVENTS = 5_000
MAX_REVISIONS = 32


@dataclass
class Changes:
    facts: dict[str, list[Fact]] = field(default_factory=dict)
    """To journal, by operation."""
    visits: set[Visit] = field(default_factory=set)
    """Those that came or went."""
    patients: set[str] = field(default_factory=set)
    """Those merged or parted."""


class Directory:
    def __init__(self, cases: dict[str, KnownOperation], loose: dict[str, list[UnassignedEvent]]) -> None:
        self.cases, self.loose = cases, loose
        self._outlines: dict[str, Outline] = {}
        """From each operation's own events alone."""
        self._visits: dict[str, list[Visit]] = {}
        self._by_location, self._by_patient, self._by_event = Index(), Index(), Index()
        self._loose_by_patient = Index()
        self._merge_ids: set[str] = set()
        self.identities = Identities()
        for name, case in cases.items():
            self._by_event.add(case.own, name)
            self._outline(name)
        for event_id, revisions in loose.items():
            for revision in revisions:
                self._index_loose(event_id, revision)
        self._stale_cases: set[str] = set()
        self._stale_patients: set[str] = set()
        self._stale_merges = False
        self._derive()

    def is_open(self, name: str) -> bool:
        return name in self.cases and not self.cases[name].sealed

    def visits_to(self, location: str) -> list[Visit]:
        names = self._by_location.of(location)
        return [visit for name in names for visit in self._visits[name] if visit.location == location]

    def visits_of(self, patient: str) -> list[Visit]:
        group = self.identities.group(patient)
        visits = (visit for name in self._by_patient.of(*group) for visit in self._visits.get(name, ()))
        return [visit for visit in visits if visit.patients & group]

    def add(self, fact: Fact, now: int) -> Iterator[Refusal]:
        event = fact.event
        if event.operation_id is not None:
            self._add_own(event.operation_id, fact, now)
        if event.operation_id is None or event.merge:  # a merge concerns the patient's other operations too
            yield from self._add_loose(UnassignedEvent(fact, now, used=event.operation_id is not None))
        self._stale_patients |= {r.fact.event.patient_id or "" for r in self.loose.get(event.event_id, ())}
        self._stale_merges |= event.event_id in self._merge_ids

    def settle(self) -> Changes:
        changes = Changes()
        patients, names = self._stale_patients, self._stale_cases
        for name in sorted(names):
            patients |= self._outline(name)
        if self._stale_merges:
            before, self.identities = self.identities, self._merged()
            changes.patients = before.differing(self.identities)
        for survivor in sorted({*map(self.identities.survivor, patients | changes.patients)}):
            group = self.identities.group(survivor)
            theirs = self._by_patient.of(*group)
            names.update(theirs)
            self._share(group, [name for name in theirs if self._outlines[name].patients <= group], changes)
        for name in sorted(names):
            if self._patient(name) is None:
                self._share(frozenset(), [name], changes)
        for name in sorted(names):
            self._place(name, changes)
        self._stale_patients, self._stale_cases, self._stale_merges = set(), set(), False
        return changes

    def age(self, now: int) -> Iterator[Refusal]:
        """Let go of what is too old to matter. Nothing is taken back from an operation for its age."""
        for name, case in list(self.cases.items()):
            idle = now - case.heard_at
            if idle > FORGET_AFTER:
                self._forget(name)
            elif idle > SEAL_AFTER and not case.sealed and _long_over(self._charted(name).timeline, now):
                self._seal(case)
        held = {i for case in self.cases.values() for i, f in case.sent.items() if not f.event.withdrawal}
        for event_id, revisions in list(self.loose.items()):
            keep = FORGET_AFTER if event_id in self._merge_ids else LOOK_BACK
            if now - revisions[-1].heard_at > keep and event_id not in held:
                self._loose_by_patient.discard((r.fact.event.patient_id for r in revisions), event_id)
                self._merge_ids.discard(event_id)
                del self.loose[event_id]
                why = f"no operation of its patient took it within {keep // DAY} days"
                yield from (refused_fact(r.fact, "no-operation", why) for r in revisions if not r.used)
        self._derive()

    def _derive(self) -> None:
        """After letting go too, so that what is left is just what a restored directory would have."""
        self.identities = self._merged()
        for name in self.cases:
            self._place(name, Changes())

    def _add_own(self, name: str, fact: Fact, now: int) -> None:
        if name not in self.cases and len(self.cases) >= MAX_CASES:
            idle = (other for other in self.cases if other not in self._visits)
            self._stale_patients |= self._forget(next(idle, next(iter(self.cases))))
        case, event = self.cases.setdefault(name, KnownOperation(name, now)), fact.event
        held = case.own.get(event.event_id)
        room = len(case.own) < MAX_FACTS * (2 if event.milestone or event.cancellation else 1)
        if supersedes(event, held.event) if held else room:
            case.own[event.event_id], case.heard_at = fact, now
            case.sealed &= not (event.booking or event.milestone)
            self._by_event.add([event.event_id], name)
        self._stale_cases.add(name)

    def _add_loose(self, loose: UnassignedEvent) -> Iterator[Refusal]:
        event = loose.fact.event
        revisions = self.loose.get(event.event_id, [])
        if any(other.fact == loose.fact for other in revisions):
            return  # the very same record, which a sequencer read twice
        crowded = self._loose_by_patient.count(event.patient_id or "") >= MAX_PATIENT_EVENTS
        if not revisions and (crowded or len(self.loose) >= MAX_LOOSE_EVENTS):
            yield refused_fact(loose.fact, "over-limit", "too many events are kept for patients already")
            return
        self.loose[event.event_id] = revisions = [*revisions, loose]
        self._index_loose(event.event_id, loose)
        self._stale_cases.update(self._by_event.of(event.event_id))
        if len(revisions) > MAX_REVISIONS:
            standing = current(revisions)
            oldest = next((r for r in revisions if r not in standing), loose)
            revisions.remove(oldest)
            if (patient := oldest.fact.event.patient_id) not in {r.fact.event.patient_id for r in revisions}:
                self._loose_by_patient.discard([patient], event.event_id)
                self._stale_patients.add(patient or "")
            if not oldest.used:
                yield refused_fact(oldest.fact, "over-limit", f"its id was sent over {MAX_REVISIONS} times")

    def _index_loose(self, event_id: str, loose: UnassignedEvent) -> None:
        self._loose_by_patient.add([loose.fact.event.patient_id], event_id)
        if loose.fact.event.merge:
            self._merge_ids.add(event_id)

    def _outline(self, name: str) -> frozenset[str]:
        """Returns the patients that the operation had and has."""
        before = self._outlines.get(name, Outline.of(name)).patients
        outline = self._outlines[name] = Outline.of(name, (f.event for f in self.cases[name].own.values()))
        self._by_patient.discard(before, name)
        self._by_patient.add(outline.patients, name)
        return before | outline.patients

    def _patient(self, name: str) -> str | None:
        """None if the operation's events name no patient, or disagree."""
        return self.identities.sole_patient(self._outlines[name].patients)

    def _merged(self) -> Identities:
        merges = (
            loose.fact.event
            for event_id in self._merge_ids
            for loose in current(self.loose[event_id])
            if not self._overtaken(loose.fact.event, self._by_event.of(event_id))
        )
        return Identities(merges_in(merges))

    def _overtaken(self, event: HisEvent, names: list[str]) -> bool:
        """A later revision named an operation."""
        revisions = (self.cases[name].own.get(event.event_id) for name in names)
        return any(own and own.event.revision > event.revision for own in revisions)

    def _share(self, group: frozenset[str], names: list[str], changes: Changes) -> None:
        """Bring the operations of one patient, who has the ids in `group`, up to date."""
        wanted = {name: self._corrections(self.cases[name], group) for name in names}
        corrected = {event_id for facts in wanted.values() for event_id in facts}
        events = [
            loose.fact
            for event_id in (self._loose_by_patient.of(*group) if names else ())
            for loose in current(self.loose[event_id])
            if loose.fact.event.patient_id in group
            and event_id not in corrected
            and not self._overtaken(loose.fact.event, names)
        ]
        # Milestones go first, because where the rest belongs depends on them.
        for milestones in (True, False) if events else ():
            timelines = {
                name: Outline.of(
                    name, (f.event for f in (self.cases[name].own | wanted[name]).values())
                ).timeline
                for name in names
            }
            for fact in (fact for fact in events if bool(fact.event.milestone) == milestones):
                for name in operations_reached(fact.event, timelines):
                    if fact.event.event_id not in self.cases[name].own:
                        wanted[name][fact.event.event_id] = fact
        for name in names:
            if facts := list(self._difference(self.cases[name], wanted[name], group)):
                changes.facts.setdefault(name, []).extend(facts)

    def _corrections(self, case: KnownOperation, group: frozenset[str]) -> dict[str, Fact]:
        """Later revisions, without an operation id, of events that named this operation."""
        found, group = {}, group or self._outlines[case.operation_id].patients
        for event_id in sorted(i for i in case.own if i in self.loose):
            own = case.own[event_id]
            for loose in current(self.loose[event_id]):
                event, alone = loose.fact.event, self._by_event.count(event_id) == 1
                if event.revision <= own.event.revision:
                    continue
                if event.patient_id in group or (alone and not (group and event.patient_id)):
                    found[event_id] = loose.fact
                elif alone:  # it turned out to be another patient's
                    found[event_id] = _withdrawn(loose.fact)
        return found

    def _difference(
        self, case: KnownOperation, wanted: dict[str, Fact], group: frozenset[str]
    ) -> Iterator[Fact]:
        for event_id in sorted({*wanted, *case.sent}):
            held = case.holds(event_id)
            want = wanted.get(event_id) or case.own.get(event_id) or _withdrawn(case.sent[event_id])
            if case.sealed and not any(f and kind_of(f.event).follow_up for f in (held, want)):
                continue
            # The engine keeps the highest revision, so giving or taking back needs one above its own.
            revision = max(want.event.revision, held.event.revision if held else 0)
            event = replace(want.event, operation_id=case.operation_id, revision=revision)
            unused = [loose for loose in self.loose.get(event_id, ()) if not loose.used]
            if held is None or not (held.event == event or (held.event.withdrawal and event.withdrawal)):
                event = replace(event, revision=revision + bool(held and held.event.revision == revision))
                held = case.sent[event_id] = replace(want, event=event)
                yield held
                for loose in unused:
                    loose.used = loose.fact == want
            # The other revisions go too, for the engine to note as repeated or superseded.
            for loose in unused:
                other = replace(loose.fact.event, operation_id=case.operation_id)
                if (
                    not loose.used
                    and other.patient_id in {None, *group}
                    and not supersedes(other, held.event)
                ):
                    loose.used = True
                    yield replace(loose.fact, event=other)

    def _place(self, name: str, changes: Changes) -> None:
        case, visits = self.cases[name], []
        if not case.sealed:
            patient = self._patient(name)
            others = self._by_patient.of(*self.identities.group(patient)) if patient else []
            began = [self._charted(other).timeline.began_at for other in others if other != name]
            visits = [
                cut(visit, (at for at in began if at != NEVER)) for visit in self._charted(name).visits()
            ]
        before = self._visits.pop(name, [])
        self._by_location.discard((visit.location for visit in before), name)
        self._by_location.add((visit.location for visit in visits), name)
        changes.visits |= set(before) ^ set(visits)
        if visits:
            self._visits[name] = visits

    def _charted(self, name: str) -> Outline:
        """With the milestones and corrections that reached it by its patient."""
        case, outline = self.cases[name], self._outlines[name]
        sent = [f.event for i, f in case.sent.items() if f.event.milestone or i in case.own]
        return Outline.of(name, [*(f.event for f in case.own.values()), *sent]) if sent else outline

    def _seal(self, case: KnownOperation) -> None:
        def lasting(event: HisEvent) -> bool:
            return transition_of(event) is not None or kind_of(event).follow_up

        name, outline = case.operation_id, self._outlines[case.operation_id]
        needed = {*(i for i, f in case.own.items() if lasting(f.event))}
        if not outline.visits() or outline.patients - {case.own[i].event.patient_id for i in needed}:
            needed = set(case.own)  # its other events are all that say who or when it was
        self._by_event.discard(case.own.keys() - needed, name)
        case.own = {i: fact for i, fact in case.own.items() if i in needed}
        case.sent = {i: fact for i, fact in case.sent.items() if i in needed or lasting(fact.event)}
        case.sealed = True
        self._outline(name)

    def _forget(self, name: str) -> frozenset[str]:
        """Returns its patients."""
        case, patients = self.cases.pop(name), self._outlines.pop(name, Outline.of(name)).patients
        self._by_event.discard(case.own, name)
        self._by_patient.discard(patients, name)
        self._by_location.discard((visit.location for visit in self._visits.pop(name, ())), name)
        self._stale_cases.discard(name)
        return patients


def _long_over(timeline: Timeline, now: int) -> bool:
    """Whether the operation took place over a day ago. One that was cancelled or put off may yet go ahead."""
    took_place = timeline.phase is Phase.CLOSED or (timeline.due_at == timeline.began_at != NEVER)
    return took_place and not timeline.cancelled and now - timeline.ends_at > DAY


def _withdrawn(fact: Fact) -> Fact:
    event = fact.event
    taken_back = HisEvent.of(Withdrawal(), event.event_id, event.occurred_at, revision=event.revision)
    return replace(fact, event=replace(taken_back, recorded_at=event.recorded_at))
