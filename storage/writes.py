"""Writing to the archive. Every write can be repeated without effect."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any, cast

import psycopg
from sqlalchemy import Connection, Table
from sqlalchemy.exc import DBAPIError

from ..schemas import internal, wire
from ..schemas.dead_letters import DeadLetter
from ..schemas.journal import JournalEntry
from ..schemas.outcomes import topic_of
from ..schemas.outputs import AlertEvent, BundleCopy, GraphNode, Notice, Output, RiskEvent, SetupEvent
from ..schemas.record import as_datetime
from . import tables
from .operations import note_operations
from .statements import insert_new

SqlRow = tuple[Any, ...]
"""In the order of its table's columns."""

_TABLES = {AlertEvent: tables.alerts, Notice: tables.notices, SetupEvent: tables.setups}


def table_for(event: Output) -> Table:
    """The table that archives a score, an alert, a notice or a setup. Shadow scores have their own."""
    if not isinstance(event, RiskEvent):
        return _TABLES[type(event)]
    if event.shadow:
        return tables.shadow_risk
    return tables.metadata.tables[topic_of(event.outcome)]


class Batch:
    """Rows to write in one transaction. Pass `payload` where the encoded record is already at hand."""

    def __init__(self) -> None:
        self._rows: dict[Table, list[SqlRow]] = defaultdict(list)
        self._journal = self._rows[tables.journal]
        self._entries: list[JournalEntry] = []

    def add_entry(self, offset: int, entry: JournalEntry, payload: bytes | None = None) -> None:
        """Add the journal entry at this offset. Writing it also updates its row in `operations`."""
        sample_count = entry.samples.count if entry.samples else 0
        payload = payload or internal.encode(entry)
        row = entry.operation_id, offset, entry.received_at, sample_count, len(entry.facts), payload
        self._journal.append(row)
        self._entries.append(entry)

    def add_output(self, event: Output, payload: bytes | None = None) -> None:
        """Add a score, an alert, a notice or a setup. A graph node goes to `add_node`."""
        table = table_for(event)
        self._rows[table].append((*_fields_getter(table)(event), payload or wire.encode(event)))

    def add_node(self, graph_offset: int, node: GraphNode, payload: bytes | None = None) -> None:
        """Add a node of a patient graph, with its offset in the graph topic."""
        row = graph_offset, node.bundle, node.operation_id, payload or wire.encode(node)
        self._rows[tables.graph_nodes].append(row)

    def add_bundle(self, copy: BundleCopy) -> None:
        self._rows[tables.bundles].append((copy.digest, wire.encode(copy)))

    def add_dead_letter(self, letter: DeadLetter) -> None:
        row_of = attrgetter(*tables.dead_letters.columns.keys())
        self._rows[tables.dead_letters].append(row_of(letter))

    def write(self, connection: Connection) -> None:
        """Write the rows in the caller's transaction, passing over any that are already there."""
        for table in tables.metadata.sorted_tables:
            rows = self._rows.get(table)
            if rows:
                _write_rows(connection, table, rows)
        note_operations(connection, self._entries)


@cache
def _fields_getter(table: Table) -> Callable[[Output], SqlRow]:
    """What reads an event's value for each of the table's columns but the last, which is the payload."""
    return attrgetter(*table.columns.keys()[:-1])


def _write_rows(connection: Connection, table: Table, rows: list[SqlRow]) -> None:
    """Write with COPY where that works, and otherwise with an INSERT that skips repeats."""
    if connection.dialect.name == "postgresql" and _try_copy(connection, table, rows):
        return
    names = table.columns.keys()
    insert_new(connection, table, [dict(zip(names, row, strict=True)) for row in rows])


def _try_copy(connection: Connection, table: Table, rows: list[SqlRow]) -> bool:
    """Write the rows with PostgreSQL's COPY. False, with none written, if it met anything amiss.

    COPY is several times as fast as INSERT, but cannot skip a repeat.
    """
    quote = connection.dialect.identifier_preparer.quote
    columns = _columns_to_copy(table, rows)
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


def _columns_to_copy(table: Table, rows: list[SqlRow]) -> list[list[Any]]:
    """The rows' values column by column, with times as datetimes. Each distinct time is converted once."""
    columns = []
    for index, column in enumerate(table.columns):
        values = list(map(itemgetter(index), rows))
        if isinstance(column.type, tables.InstantColumn):
            moments = {at: as_datetime(at) for at in set(values)}
            values = list(map(moments.__getitem__, values))
        columns.append(values)
    return columns
