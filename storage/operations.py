"""The `operations` table, by which people select operations. No score reads it."""

from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, case, func, select
from sqlalchemy.dialects import postgresql, sqlite

from ..schemas.his import HisEvent, Step
from ..schemas.journal import JournalEntry
from .tables import operations

_DESCRIBING = ("patient_id", "location", "procedure", "in_room_at")


class _Row(msgspec.Struct, gc=False):
    operation_id: str
    first_at: int
    last_at: int
    patient_id: str | None = None
    location: str | None = None
    procedure: str | None = None
    in_room_at: int | None = None

    def take(self, event: HisEvent) -> None:
        self.first_at, self.last_at = (
            min(self.first_at, event.occurred_at),
            max(self.last_at, event.occurred_at),
        )
        self.patient_id = event.patient_id or self.patient_id
        if event.booking:
            self.procedure = event.booking.procedure or self.procedure
            if self.in_room_at is None or not self.location:  # the room entered outranks the plan
                self.location = event.booking.location or self.location
        elif event.milestone and event.milestone.step is Step.IN_ROOM:
            self.in_room_at = event.occurred_at
            self.location = event.milestone.location or self.location


def describe_operations(connection: Connection, entries: Iterable[JournalEntry]) -> None:
    """Merge what these entries say into the table. Rows are locked in one order, so sinks cannot deadlock."""
    if not (rows := [row for _, row in sorted(_rows(entries).items())]):
        return
    if connection.dialect.name != "postgresql":
        connection.execute(_merging(sqlite.insert(operations)), list(map(msgspec.structs.asdict, rows)))
        return
    # One statement for them all: a live poll has as many operations as it has entries.
    arrays = (
        bindparam(
            None, [getattr(row, column.name) for row in rows], postgresql.ARRAY(column.type, dimensions=1)
        )
        for column in operations.columns
    )
    names = operations.columns.keys()
    given = select(func.unnest(*arrays).table_valued(*names).render_derived())
    connection.execute(_merging(postgresql.insert(operations).from_select(names, given)))


def _rows(entries: Iterable[JournalEntry]) -> dict[str, _Row]:
    rows: dict[str, _Row] = {}
    for entry in entries:
        name, samples = entry.operation_id, entry.samples
        if samples:
            if (row := rows.get(name)) is None:
                row = rows[name] = _Row(name, samples.first_at, samples.last_at)
            if samples.first_at < row.first_at:
                row.first_at = samples.first_at
            if samples.last_at > row.last_at:
                row.last_at = samples.last_at
        for fact in entry.facts:
            at = fact.event.occurred_at
            rows.setdefault(name, _Row(name, at, at)).take(fact.event)
    return rows


def _merging(statement: postgresql.Insert | sqlite.Insert) -> Any:
    old, new = operations.c, statement.excluded
    only_planned = old.in_room_at.is_not(None) & new.in_room_at.is_(None)
    merged = {
        **{name: func.coalesce(new[name], old[name]) for name in _DESCRIBING},
        "location": case(
            (only_planned, func.coalesce(old.location, new.location)),
            else_=func.coalesce(new.location, old.location),
        ),
        "first_at": case((new.first_at < old.first_at, new.first_at), else_=old.first_at),
        "last_at": case((new.last_at > old.last_at, new.last_at), else_=old.last_at),
    }
    return statement.on_conflict_do_update(index_elements=["operation_id"], set_=merged)
