"""The HIS events that matching keeps, indexed by operation, event id and patient."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from ...schemas.journal import Fact
from ...schemas.timeline import supersedes


class KnownOperation(Struct, array_like=True):
    """An operation, as matching knows it. Both tables are by event id."""

    operation_id: str
    heard_at: int
    own: dict[str, Fact] = {}
    """The highest revisions that named it."""
    sent: dict[str, Fact] = {}
    """What matching last journalled for it."""
    latest_sample_at: int = -1
    """The time of the latest sample that it was ever given."""
    sealed: bool = False
    """Long over: it now takes only follow-up, such as a death."""

    def holds(self, event_id: str) -> Fact | None:
        """The revision of this event that the engine has, if it has any."""
        own = self.own.get(event_id)
        sent = self.sent.get(event_id)
        if own is None or sent is None:
            return own or sent
        return own if supersedes(own.event, sent.event) else sent


class UnassignedEvent(Struct, array_like=True):
    """One revision of an event that named no operation."""

    fact: Fact
    heard_at: int
    used: bool = False
    """It has reached some operation's journal, and so will never be a dead letter."""


def current_revisions(revisions: Iterable[UnassignedEvent]) -> list[UnassignedEvent]:
    """The highest revision of one event id, once for each patient who has it.

    If patients share it, they only happen to share an id, and each keeps theirs. One that names no patient
    stands for them all.
    """
    by_patient: dict[str | None, UnassignedEvent] = {}
    for revision in revisions:
        event = revision.fact.event
        best = by_patient.get(event.patient_id)
        if best is None or supersedes(event, best.fact.event):
            by_patient[event.patient_id] = revision
    top = max((best.fact.event.revision for best in by_patient.values()), default=0)
    highest = [best for best in by_patient.values() if best.fact.event.revision == top]
    anonymous = [best for best in highest if best.fact.event.patient_id is None]
    return anonymous or highest


class Index:
    """Sets of ids by key. They come out sorted, so that a restored matcher does things in the same order."""

    def __init__(self) -> None:
        self._sets: dict[str, set[str]] = defaultdict(set)

    def add(self, keys: Iterable[str | None], member: str) -> None:
        """File the member under each key. A key that is None or empty is skipped."""
        for key in filter(None, keys):
            self._sets[key].add(member)

    def discard(self, keys: Iterable[str | None], member: str) -> None:
        """Take the member out from under each key, if it is there."""
        for key in filter(None, keys):
            self._sets[key].discard(member)
            if not self._sets[key]:
                del self._sets[key]

    def of(self, *keys: str) -> list[str]:
        """The members under any of these keys, sorted."""
        return sorted({member for key in keys for member in self._sets.get(key, ())})

    def count(self, key: str) -> int:
        """How many members are under this key."""
        return len(self._sets.get(key, ()))
