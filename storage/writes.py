"""Writing to the archive. Every write can be repeated without effect."""

from collections import defaultdict
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, cast

import psycopg
from sqlalchemy import Connection, Table, case, func
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError

from ..schemas import wire
from ..schemas.dead_letters import DeadLetter
from ..schemas.his import Step
from ..schemas.journal import JournalEntry, Journalled
from ..schemas.outputs import AlertEvent, BundleCopy, GraphNode, Notice, Output, RiskEvent, SetupEvent
from ..schemas.record import as_datetime
from . import tables

Row = dict[str, Any]

_TABLES = {AlertEvent: tables.alerts, Notice: tables.notices, SetupEvent: tables.setups}
_DESCRIBING = ("patient_id", "location", "procedure", "in_room_at")


def table_for(event: Output) -> Table:
    if not isinstance(event, RiskEvent):
        return _TABLES[type(event)]
    if event.shadow:
        return tables.shadow_risk
    return tables.pain_risk if event.outcome == "pain" else tables.surgical_risk


def _copied(connection: Connection, table: Table, rows: list[Row]) -> bool:
    """COPY is several times as fast as INSERT, but cannot skip a repeat. False if it met anything amiss."""
    quote = connection.dialect.identifier_preparer.quote
    columns = [list(map(itemgetter(column.name), rows)) for column in table.columns]
    for i, column in enumerate(table.columns):
        if isinstance(column.type, tables.Instant):
            moments = {at: as_datetime(at) for at in set(columns[i])}
            columns[i] = list(map(moments.__getitem__, columns[i]))
    names = ", ".join(quote(column.name) for column in table.columns)
    driver = cast(psycopg.Connection[Any], connection.connection.driver_connection)
    try:
        with (
            connection.begin_nested(),
            driver.cursor().copy(f"COPY {quote(table.name)} ({names}) FROM STDIN (FORMAT BINARY)") as copy,
        ):
            copy.set_types([column.type.compile(connection.dialect).lower() for column in table.columns])
            for row in zip(*columns, strict=True):
                copy.write_row(row)
    except (psycopg.IntegrityError, psycopg.DataError):
        return False
    except psycopg.Error as error:
        raise DBAPIError.instance(None, None, error, psycopg.Error, hide_parameters=True) from error
    return True


class Batch:
    """Rows to write in one transaction. Pass `payload` where the encoded record is already at hand."""

    def __init__(self) -> None:
        self.rows: dict[Table, list[Row]] = defaultdict(list)
        self._operations: dict[str, Row] = {}

    def add_entry(self, journalled: Journalled, payload: bytes | None = None) -> None:
        offset, entry = journalled
        self.rows[tables.journal].append(
            {
                "operation_id": entry.operation_id,
                "journal_offset": offset,
                "received_at": entry.received_at,
                "samples": entry.samples.count if entry.samples else 0,
                "facts": len(entry.facts),
                "payload": payload or wire.encode(entry),
            }
        )
        if not entry.is_clock:
            self._describe(entry)

    def add_output(self, event: Output, payload: bytes | None = None) -> None:
        table = table_for(event)
        row = {name: getattr(event, name) for name in table.columns.keys()[:-1]}
        self.rows[table].append(row | {"payload": payload or wire.encode(event)})

    def add_node(self, graph_offset: int, node: GraphNode, payload: bytes | None = None) -> None:
        row = {"graph_offset": graph_offset, "bundle": node.bundle, "operation_id": node.operation_id}
        self.rows[tables.graph_nodes].append(row | {"payload": payload or wire.encode(node)})

    def add_bundle(self, copy: BundleCopy) -> None:
        self.rows[tables.bundles].append({"digest": copy.digest, "payload": wire.encode(copy)})

    def add_dead_letter(self, letter: DeadLetter) -> None:
        self.rows[tables.dead_letters].append(letter._asdict())

    def extend(self, entries: Iterable[Journalled] = (), outputs: Iterable[Output] = ()) -> "Batch":
        for journalled in entries:
            self.add_entry(journalled)
        for event in outputs:
            if not isinstance(event, GraphNode):  # a node belongs to no version until it has an offset
                self.add_output(event)
        return self

    def write(self, connection: Connection) -> None:
        insert = postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert
        for table in tables.metadata.sorted_tables:
            rows = self.rows.get(table)
            if rows and not (insert is postgresql.insert and _copied(connection, table, rows)):
                connection.execute(insert(table).on_conflict_do_nothing(), rows)
        if self._operations:
            statement = insert(tables.operations)
            old, new = tables.operations.c, statement.excluded
            merged = {
                **{name: func.coalesce(new[name], old[name]) for name in _DESCRIBING},
                "location": case(
                    (
                        old.in_room_at.is_not(None) & new.in_room_at.is_(None),
                        func.coalesce(old.location, new.location),
                    ),
                    else_=func.coalesce(new.location, old.location),
                ),
                "first_at": case((new.first_at < old.first_at, new.first_at), else_=old.first_at),
                "last_at": case((new.last_at > old.last_at, new.last_at), else_=old.last_at),
            }
            upsert = statement.on_conflict_do_update(index_elements=["operation_id"], set_=merged)
            connection.execute(upsert, [row for _, row in sorted(self._operations.items())])

    def _describe(self, entry: JournalEntry) -> None:
        """Keep up the row by which people select operations. No score reads it."""
        times = [fact.event.occurred_at for fact in entry.facts]
        if entry.samples:
            times += entry.samples.first_at, entry.samples.last_at
        row = self._operations.get(entry.operation_id)
        if row is None:
            row = dict.fromkeys(_DESCRIBING) | {"operation_id": entry.operation_id}
            self._operations[entry.operation_id] = row
        else:
            times += row["first_at"], row["last_at"]
        row["first_at"], row["last_at"] = min(times), max(times)
        for event in (fact.event for fact in entry.facts):
            row["patient_id"] = event.patient_id or row["patient_id"]
            if event.booking:
                row["procedure"] = event.booking.procedure or row["procedure"]
                if row["in_room_at"] is None or not row["location"]:  # the room entered outranks the plan
                    row["location"] = event.booking.location or row["location"]
            elif event.milestone and event.milestone.step is Step.IN_ROOM:
                row["in_room_at"] = event.occurred_at
                row["location"] = event.milestone.location or row["location"]
