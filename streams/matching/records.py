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
        """The revision that the engine has."""
        own, sent = self.own.get(event_id), self.sent.get(event_id)
        return own if sent is None or (own and supersedes(own.event, sent.event)) else sent


class UnassignedEvent(Struct, array_like=True):
    """One revision of an event that named no operation."""

    fact: Fact
    heard_at: int
    used: bool = False


def current(revisions: Iterable[UnassignedEvent]) -> list[UnassignedEvent]:
    """The highest revision. If patients share it, they only happen to share an id, and each keeps theirs."""
    best: dict[str | None, UnassignedEvent] = {}
    for loose in revisions:
        event = loose.fact.event
        if event.patient_id not in best or supersedes(event, best[event.patient_id].fact.event):
            best[event.patient_id] = loose
    top = max((loose.fact.event.revision for loose in best.values()), default=0)
    found = [loose for loose in best.values() if loose.fact.event.revision == top]
    return [loose for loose in found if loose.fact.event.patient_id is None] or found


class Index:
    """Sets by name. They come out sorted, so that a restored matcher does things in the same order."""

    def __init__(self) -> None:
        self._sets: dict[str, set[str]] = defaultdict(set)

    def add(self, names: Iterable[str | None], member: str) -> None:
        for name in filter(None, names):
            self._sets[name].add(member)

    def discard(self, names: Iterable[str | None], member: str) -> None:
        for name in filter(None, names):
            self._sets[name].discard(member)
            if not self._sets[name]:
                del self._sets[name]

    def of(self, *names: str) -> list[str]:
        return sorted({member for name in names for member in self._sets.get(name, ())})

    def count(self, name: str) -> int:
        return len(self._sets.get(name, ()))
