"""The `operations` table, by which people select operations. No score reads it.

A row's span of time only grows, so each batch widens it. The rest describes the events that stand, and is
worked out again from the journal whenever a batch may have changed it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, case, func, select, update
from sqlalchemy.dialects import postgresql, sqlite

from ..schemas import internal
from ..schemas.his import HisEvent
from ..schemas.journal import JournalEntry
from ..schemas.patients import Ownership
from ..schemas.timeline import Timeline, standing, transition_of
from .statements import id_chunks
from .tables import HAS_FACTS, journal, operations

_SPAN = (operations.c.operation_id, operations.c.first_at, operations.c.last_at)


def note_operations(connection: Connection, entries: Sequence[JournalEntry]) -> None:
    """Bring the table up to date with entries that this transaction has written to the journal."""
    _widen_spans(connection, _spans(entries))
    new_events: dict[str, list[HisEvent]] = defaultdict(list)
    for entry in entries:
        if entry.facts:
            new_events[entry.operation_id] += (fact.event for fact in entry.facts)
    column = operations.c
    for ids in id_chunks(new_events):
        owners = select(column.operation_id, column.patient_id).where(column.operation_id.in_(ids))
        changed = []
        for operation_id, owner in connection.execute(owners):
            if not all(_is_routine(event, owner) for event in new_events[operation_id]):
                changed.append(operation_id)
        describe_operations(connection, changed)


def describe_operations(connection: Connection, operation_ids: Collection[str]) -> None:
    """Set each operation's patient, theatre, procedure and entry to the room from its standing events."""
    statement = update(operations).where(operations.c.operation_id == bindparam("described"))
    for ids in id_chunks(operation_ids):
        events_by_id = events_of(connection, ids)
        rows = [{"described": name, **_description(events)} for name, events in events_by_id.items()]
        if rows:
            connection.execute(statement, rows)


def events_of(connection: Connection, operation_ids: Collection[str]) -> dict[str, list[HisEvent]]:
    """Every revision of every HIS event in these operations' journals."""
    query = select(journal.c.operation_id, journal.c.payload).where(HAS_FACTS)
    events: dict[str, list[HisEvent]] = defaultdict(list)
    for ids in id_chunks(operation_ids):
        for name, payload in connection.execute(query.where(journal.c.operation_id.in_(ids))):
            events[name] += (fact.event for fact in internal.decode(payload, JournalEntry).facts)
    return events


def _is_routine(event: HisEvent, owner: str | None) -> bool:
    """Whether an event is sure to leave the description as it is, as most doses and results do."""
    revises = event.revision > 0 or event.withdrawal is not None
    if revises or event.merge or transition_of(event):
        return False
    return event.patient_id in (None, owner)


def _description(revisions: Sequence[HisEvent]) -> dict[str, Any]:
    """The columns that describe an operation, from every revision of its events."""
    timeline = Timeline.of(standing(revisions))
    return {
        "patient_id": Ownership.of_journal(revisions).patient(),
        "location": timeline.theatre,
        "procedure": timeline.procedure,
        "in_room_at": timeline.in_room_at,
    }


def _spans(entries: Iterable[JournalEntry]) -> list[tuple[str, int, int]]:
    """Each operation with the first and last time that its entries tell of, in order of id."""
    times: dict[str, list[int]] = defaultdict(list)
    for entry in entries:
        if entry.samples:
            times[entry.operation_id] += entry.samples.first_at, entry.samples.last_at
        for fact in entry.facts:
            times[entry.operation_id].append(fact.event.occurred_at)
    return [(name, min(told), max(told)) for name, told in sorted(times.items())]


def _widen_spans(connection: Connection, spans: list[tuple[str, int, int]]) -> None:
    """Stretch each operation's row to cover its span, adding the row if it is new.

    This locks the rows, in one order: two sinks can neither deadlock nor describe an operation at once.
    """
    if not spans:
        return
    names = [column.name for column in _SPAN]
    if connection.dialect.name != "postgresql":
        rows = [dict(zip(names, span, strict=True)) for span in spans]
        connection.execute(_widening(sqlite.insert(operations)), rows)
        return
    # One statement for them all: a live poll has as many operations as it has entries.
    values_by_column = zip(*spans, strict=True)
    arrays = (
        bindparam(None, list(values), postgresql.ARRAY(column.type, dimensions=1))
        for column, values in zip(_SPAN, values_by_column, strict=True)
    )
    given = select(func.unnest(*arrays).table_valued(*names).render_derived())
    connection.execute(_widening(postgresql.insert(operations).from_select(names, given)))


def _widening(statement: postgresql.Insert | sqlite.Insert) -> Any:
    """The insert as an upsert, which keeps the earlier `first_at` and the later `last_at`."""
    old = operations.c
    new = statement.excluded
    wider = {
        "first_at": case((new.first_at < old.first_at, new.first_at), else_=old.first_at),
        "last_at": case((new.last_at > old.last_at, new.last_at), else_=old.last_at),
    }
    return statement.on_conflict_do_update(index_elements=["operation_id"], set_=wider)
