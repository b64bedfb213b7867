"""Taking operations out of the archive: one patient's, or all that are past keeping."""

import re
from collections.abc import Collection
from io import BytesIO
from typing import NamedTuple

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

from ..schemas.patients import Identities, Ownership
from ..schemas.timeline import standing
from . import tables
from .operations import events_of
from .statements import id_chunks, insert_new

_OF_OPERATIONS = [
    t for t in tables.metadata.sorted_tables if "operation_id" in t.c and t is not tables.erased
]


def erased_among(connection: Connection, operation_ids: Collection[str]) -> set[str]:
    """Ask in the transaction that writes: an erasure then waits for it, and so cannot miss its rows."""
    column = tables.erased.c.operation_id
    queries = (select(column).where(column.in_(ids)) for ids in id_chunks(operation_ids))
    return {name for query in queries for name in connection.scalars(query)}


class Mentions(NamedTuple):
    """The operations whose journals hold one of some patients' ids."""

    theirs: list[str]
    others: list[str]
    """Someone else's, or in dispute. Something of the patients' was filed under them, as by mistake."""


def operations_naming(connection: Connection, pseudonyms: Collection[str]) -> Mentions:
    """Find these patients' operations, under their own ids and any whose merge with them stands."""
    ownerships: dict[str, Ownership] = {}
    identities = Identities()
    searched: set[str] = set()
    unsearched = set(pseudonyms)
    while unsearched:
        ownerships |= _ownerships_naming(connection, unsearched)
        identities = Identities(merge for ownership in ownerships.values() for merge in ownership.merges)
        searched |= unsearched
        unsearched = {alias for patient_id in searched for alias in identities.group(patient_id)} - searched
    theirs = {name for name, ownership in ownerships.items() if _belongs_to(ownership, searched)}
    return Mentions(sorted(theirs), sorted(ownerships.keys() - theirs))


def _belongs_to(ownership: Ownership, patient_ids: set[str]) -> bool:
    return bool(ownership.patient_ids) and ownership.patient_ids <= patient_ids


def _ownerships_naming(connection: Connection, patient_ids: set[str]) -> dict[str, Ownership]:
    column = tables.journal.c
    holding = or_(*(_holds(connection, column.payload, patient_id) for patient_id in patient_ids))
    found = connection.scalars(select(column.operation_id).where(tables.HAS_FACTS, holding).distinct()).all()
    # An operation whose every event was withdrawn is still that of the patient whom they named.
    return {
        name: Ownership.of(standing(events) or [event for event in events if not event.merge])
        for name, events in events_of(connection, found).items()
    }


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
        for ids in id_chunks(operation_ids)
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
