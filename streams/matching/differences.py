"""What each of a patient's operations should hold, and the facts to journal so that it does."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ...schemas.event_routing import operations_reached
from ...schemas.his import HisEvent, Withdrawal
from ...schemas.journal import Fact
from ...schemas.kinds import kind_of
from ...schemas.timeline import supersedes
from .outline import Outline
from .records import KnownOperation, UnassignedEvent


def route(
    facts: list[Fact], wanted: dict[str, dict[str, Fact]], operations: Mapping[str, KnownOperation]
) -> None:
    """Add each fact to `wanted`, which is by operation and then by event id, wherever it reaches."""
    if not facts:
        return
    timelines = {}
    for operation_id, so_far in wanted.items():
        known = operations[operation_id].own | so_far
        events = (fact.event for fact in known.values())
        timelines[operation_id] = Outline.of(operation_id, events).timeline
    for fact in facts:
        for operation_id in operations_reached(fact.event, timelines):
            if fact.event.event_id not in operations[operation_id].own:
                wanted[operation_id][fact.event.event_id] = fact


def send_difference(
    operation: KnownOperation,
    wanted: dict[str, Fact],
    group: frozenset[str],
    unassigned: Mapping[str, list[UnassignedEvent]],
) -> Iterator[Fact]:
    """The facts to journal so that the operation holds `wanted`. They are recorded as sent.

    An event that was sent and is no longer wanted goes back to the operation's own revision of it, or
    else is withdrawn.
    """
    for event_id in sorted({*wanted, *operation.sent}):
        held = operation.holds(event_id)
        want = wanted.get(event_id) or operation.own.get(event_id) or withdrawn(operation.sent[event_id])
        if operation.sealed and not (_is_follow_up(held) or _is_follow_up(want)):
            continue
        revision = max(want.event.revision, held.event.revision if held else 0)
        event = replace(want.event, operation_id=operation.operation_id, revision=revision)
        unused = [other for other in unassigned.get(event_id, ()) if not other.used]
        if held is None or not _say_the_same(held.event, event):
            # The engine keeps the highest revision, so giving or taking back needs one above its own.
            if held and held.event.revision == revision:
                event = replace(event, revision=revision + 1)
            held = replace(want, event=event)
            operation.sent[event_id] = held
            yield held
            for other in unused:
                other.used = other.fact == want

        # The other revisions go too, for the engine to note as repeated or superseded.
        for other in unused:
            addressed = replace(other.fact.event, operation_id=operation.operation_id)
            same_patient = addressed.patient_id is None or addressed.patient_id in group
            if not other.used and same_patient and not supersedes(addressed, held.event):
                other.used = True
                yield replace(other.fact, event=addressed)


def withdrawn(fact: Fact) -> Fact:
    """The fact as a withdrawal of its event, with the same id, times and revision."""
    event = fact.event
    taken_back = HisEvent.of(Withdrawal(), event.event_id, event.occurred_at, revision=event.revision)
    return replace(fact, event=replace(taken_back, recorded_at=event.recorded_at))


def _is_follow_up(fact: Fact | None) -> bool:
    return fact is not None and kind_of(fact.event).follow_up


def _say_the_same(held: HisEvent, wanted: HisEvent) -> bool:
    """Whether sending `wanted` would tell the engine nothing. One withdrawal is as good as another."""
    return held == wanted or bool(held.withdrawal and wanted.withdrawal)
