"""Taking operations out of the archive: one patient's, or all that are past keeping."""

import re
from collections.abc import Collection, Iterator
from io import BytesIO

from fastavro import schemaless_writer
from sqlalchemy import (
    ColumnElement,
    Connection,
    LargeBinary,
    delete,
    exists,
    func,
    literal,
    or_,
    select,
    text,
    tuple_,
)

from ..schemas import internal
from ..schemas.journal import JournalEntry
from . import tables
from .database import insert_new

_IDS_PER_QUERY = 500
_OF_OPERATIONS = [
    t for t in tables.metadata.sorted_tables if "operation_id" in t.c and t is not tables.erased
]


def erased_among(connection: Connection, operation_ids: Collection[str]) -> set[str]:
    """Ask in the transaction that writes: an erasure then waits for it, and so cannot miss its rows."""
    column = tables.erased.c.operation_id
    queries = (select(column).where(column.in_(ids)) for ids in _chunks(operation_ids))
    return {name for query in queries for name in connection.scalars(query)}


def operations_of(connection: Connection, pseudonyms: Collection[str]) -> list[str]:
    """A patient's operations, under these ids and any that were merged with them.

    An operation that was filed under the patient by mistake, and then corrected, is someone else's.
    """
    known, unsearched, column = set(pseudonyms), set(pseudonyms), tables.journal.c
    while unsearched:
        mentions = or_(*(_holds(connection, column.payload, name) for name in unsearched))
        merged: set[str] = set()
        for payload in connection.scalars(select(column.payload).where(column.facts > 0, mentions)):
            for event in (fact.event for fact in internal.decode(payload, JournalEntry).facts):
                if event.merge and event.patient_id:
                    pair = {event.patient_id, event.merge.former_patient_id}
                    merged |= pair if pair & known else set()
        known, unsearched = known | merged, merged - known
    row = tables.operations.c
    return sorted(connection.scalars(select(row.operation_id).where(row.patient_id.in_(known))))


def operations_before(connection: Connection, at: int) -> list[str]:
    """Those whose every input, follow-up included, tells of a time before `at`."""
    row = tables.operations.c
    return list(connection.scalars(select(row.operation_id).where(row.last_at < at)))


def bar(connection: Connection, operation_ids: Collection[str], now: int) -> None:
    """From now on the sink stores nothing about these operations, though Kafka may deliver it again."""
    if connection.dialect.name == "postgresql":
        connection.execute(text("LOCK TABLE erased IN ACCESS EXCLUSIVE MODE"))
    insert_new(
        connection, tables.erased, [{"operation_id": name, "erased_at": now} for name in operation_ids]
    )


def delete_operations(connection: Connection, operation_ids: Collection[str]) -> int:
    """Returns how many rows went."""
    return sum(
        connection.execute(delete(table).where(table.c.operation_id.in_(ids))).rowcount
        for ids in _chunks(operation_ids)
        for table in _OF_OPERATIONS
    )


def letters_naming(connection: Connection, ids: Collection[str]) -> ColumnElement[bool]:
    """A dead letter may not decode, so its bytes are searched: for an id as an Avro string, or as a word."""
    letter, place = tables.dead_letters.c, tuple(tables.dead_letters.primary_key)
    holding = or_(
        *(_holds(connection, column, name) for name in ids for column in (letter.key, letter.value))
    )
    forms: list[bytes] = []
    for name in ids:
        schemaless_writer(avro := BytesIO(), "string", name)
        forms += re.escape(avro.getvalue()), rb"(?<![\w-])%b(?![\w-])" % re.escape(name.encode())
    search = re.compile(b"|".join(forms)).search
    rows = connection.execute(select(letter.key, letter.value, *place).where(holding))
    return tuple_(*place).in_(
        [tuple(at) for key, value, *at in rows if search(key or b"") or search(value or b"")]
    )


def count_letters(connection: Connection, which: ColumnElement[bool]) -> int:
    return connection.scalar(select(func.count()).select_from(tables.dead_letters).where(which)) or 0


def delete_letters(connection: Connection, which: ColumnElement[bool]) -> None:
    connection.execute(delete(tables.dead_letters).where(which))
    same = (column == tables.dead_letters.c[column.name] for column in tables.retries.primary_key)
    connection.execute(delete(tables.retries).where(~exists().where(*same)))


def _holds(connection: Connection, column: ColumnElement[bytes], name: str) -> ColumnElement[bool]:
    find = func.pg_catalog.position if connection.dialect.name == "postgresql" else func.instr
    return find(column, literal(name.encode(), LargeBinary)) > 0


def _chunks(names: Collection[str]) -> Iterator[list[str]]:
    listed = list(names)
    return (listed[i : i + _IDS_PER_QUERY] for i in range(0, len(listed), _IDS_PER_QUERY))
