"""Who a patient is, and whose an operation is.

A patient id is replaced by its *pseudonym*, a keyed hash, as it comes in. A standing merge makes two ids one
patient, who goes by the *survivor*. Withdrawing the merge parts them again.

An operation belongs to the patient that its standing bookings and milestones name, so that one misfiled dose
cannot hand it to someone else. Only if they name nobody do its other events count. If the events that count
name two patients, the operation is in dispute and belongs to neither.

The archive asks a harder question, of whole journals: whose record is this? `Ownership.of_journal` and
`Identities.across` answer it, for the list of operations, the labels and erasure alike.
"""

import hmac
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .his import HisEvent
from .timeline import standing

HASHED = "hashed:"
"""Marks a patient id in a dead letter from matching, so that sending it again does not hash it twice."""

_HASHED_ID = re.compile(HASHED + "([0-9a-f]{32})")


def pseudonym(patient_id: str, key: bytes) -> str:
    """The keyed hash that stands for a patient id everywhere after the input topics."""
    already = _HASHED_ID.fullmatch(patient_id)
    if already:
        return already[1]
    return hmac.digest(key, patient_id.encode(), "sha256")[:16].hex()


class MergedIds(NamedTuple):
    """The two ids that a merge makes one patient: the one that is kept, and the one that is given up."""

    survivor: str
    former: str


def merges_in(events: Iterable[HisEvent]) -> Iterator[MergedIds]:
    """The merges that these events state."""
    for event in events:
        if event.merge and event.patient_id:
            yield MergedIds(event.patient_id, event.merge.former_patient_id)


def ids_in(event: HisEvent) -> list[str]:
    """Every patient id that the event holds."""
    former = event.merge.former_patient_id if event.merge else None
    return [patient_id for patient_id in (event.patient_id, former) if patient_id]


class Identities:
    """Which ids are one patient. The order of the merges does not matter."""

    def __init__(self, merges: Iterable[MergedIds] = ()) -> None:
        groups: dict[str, set[str]] = {}
        formers = set()
        for survivor, former in merges:
            formers.add(former)
            pair = [groups.setdefault(patient_id, {patient_id}) for patient_id in (survivor, former)]
            smaller, larger = sorted(pair, key=len)
            if smaller is not larger:
                larger |= smaller
                groups |= dict.fromkeys(smaller, larger)
        self._groups: dict[str, frozenset[str]] = {}
        self._survivors: dict[str, str] = {}
        for patient_id, group in groups.items():
            if patient_id not in self._groups:
                self._groups |= dict.fromkeys(group, frozenset(group))
                self._survivors |= dict.fromkeys(group, min(group - formers or group))

    @classmethod
    def across(cls, ownerships: Collection["Ownership"]) -> "Identities":
        """Which ids are one patient, by several operations' journals.

        A withdrawal may not reach an operation that is long over. So a merge that an operation under either
        id has seen taken back stands nowhere.
        """
        parted = {
            merge
            for ownership in ownerships
            for merge in ownership.parted
            if not ownership.patient_ids.isdisjoint(merge)
        }
        return cls(merge for ownership in ownerships for merge in ownership.merges if merge not in parted)

    def group(self, patient_id: str) -> frozenset[str]:
        """All the ids of the patient who has this one."""
        return self._groups.get(patient_id) or frozenset([patient_id])

    def survivor(self, patient_id: str) -> str:
        """The one id that the patient goes by."""
        return self._survivors.get(patient_id, patient_id)

    def sole_patient(self, patient_ids: Iterable[str]) -> str | None:
        """The survivor of these ids. None if there are none, or if they are different people's."""
        survivors = set(map(self.survivor, patient_ids))
        return survivors.pop() if len(survivors) == 1 else None

    @property
    def merged_ids(self) -> set[str]:
        """Every id that a merge names."""
        return set(self._groups)

    def differing(self, other: "Identities") -> set[str]:
        """The ids that have been merged or parted between this and `other`."""
        merged = self.merged_ids | other.merged_ids
        return {patient_id for patient_id in merged if self.group(patient_id) != other.group(patient_id)}


@dataclass(slots=True)
class Ownership:
    """What one operation's standing events say about whose it is."""

    merges: list[MergedIds] = field(default_factory=list)
    parted: set[MergedIds] = field(default_factory=set)
    """The merges that its journal holds, but that no longer stand there."""
    _charted: set[str] = field(default_factory=set)
    """The ids on its bookings and milestones."""
    _mentioned: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, events: Iterable[HisEvent]) -> "Ownership":
        """The ownership that these standing events give."""
        ownership = cls()
        for event in events:
            ownership.add(event)
        return ownership

    @classmethod
    def of_journal(cls, revisions: Sequence[HisEvent]) -> "Ownership":
        """The ownership that every revision in an operation's journal gives.

        Withdrawing a booking does not make it nobody's record. So if no booking or milestone that stands
        names a patient, the last revision of each that did counts with the other events.
        """
        ownership = cls()
        for event in standing(revisions):
            ownership.add(event)
        ownership._recall(revisions)
        return ownership

    def _recall(self, revisions: Sequence[HisEvent]) -> None:
        self.parted = set(merges_in(revisions)) - set(self.merges)
        if not self._charted:
            charted = standing(e for e in revisions if e.patient_id and (e.booking or e.milestone))
            self._mentioned.update(event.patient_id for event in charted if event.patient_id)

    def add(self, event: HisEvent) -> None:
        """Take in one more standing event, in any order."""
        if event.patient_id is None:
            return
        self._mentioned.add(event.patient_id)
        if event.booking or event.milestone:
            self._charted.add(event.patient_id)
        elif event.merge:
            self.merges += merges_in([event])

    @property
    def patient_ids(self) -> frozenset[str]:
        """The ids that count. More than one means a merge, or a dispute."""
        return frozenset(self._charted or self._mentioned)

    def patient(self, identities: Identities | None = None) -> str | None:
        """Whose it is: None if it names nobody, or is in dispute.

        Without `identities`, only the merges among the operation's own events are known.
        """
        return (identities or Identities(self.merges)).sole_patient(self.patient_ids)
