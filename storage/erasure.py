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
from . import tables
from .operations import events_of
from .statements import id_chunks, insert_new

_OPERATION_TABLES = [
    table
    for table in tables.metadata.sorted_tables
    if "operation_id" in table.c and table is not tables.erased
]


def erased_among(connection: Connection, operation_ids: Collection[str]) -> set[str]:
    """Which of these operations have been erased, and so must not be stored again.

    Ask in the transaction that writes: an erasure then waits for it, and so cannot miss its rows.
    """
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
        identities = Identities.across(ownerships.values())
        searched |= unsearched
        unsearched = {alias for patient_id in searched for alias in identities.group(patient_id)} - searched
    patients = set(map(identities.survivor, pseudonyms))
    theirs = {name for name, ownership in ownerships.items() if ownership.patient(identities) in patients}
    return Mentions(sorted(theirs), sorted(ownerships.keys() - theirs))


def _ownerships_naming(connection: Connection, patient_ids: set[str]) -> dict[str, Ownership]:
    """The ownership of each operation whose journal holds any of these patient ids, by operation id."""
    column = tables.journal.c
    holding = or_(*(_holds(connection, column.payload, patient_id) for patient_id in patient_ids))
    found = connection.scalars(select(column.operation_id).where(tables.HAS_FACTS, holding).distinct()).all()
    return {name: Ownership.of_journal(events) for name, events in events_of(connection, found).items()}


def operations_before(connection: Connection, at: int) -> list[str]:
    """The ids of the operations whose every input, follow-up included, tells of a time before `at`."""
    column = tables.operations.c
    return list(connection.scalars(select(column.operation_id).where(column.last_at < at)))


def mark_erased(connection: Connection, operation_ids: Collection[str], now: int) -> None:
    """Mark these operations as erased.

    From now on the sink stores nothing about them, though Kafka may deliver it again.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(text("LOCK TABLE erased IN ACCESS EXCLUSIVE MODE"))
    rows = [{"operation_id": operation_id, "erased_at": now} for operation_id in operation_ids]
    insert_new(connection, tables.erased, rows)


def delete_operations(connection: Connection, operation_ids: Collection[str]) -> int:
    """Delete these operations from every table but `erased`, and return how many rows went."""
    deleted = 0
    for ids in id_chunks(operation_ids):
        for table in _OPERATION_TABLES:
            deleted += connection.execute(delete(table).where(table.c.operation_id.in_(ids))).rowcount
    return deleted


def letters_naming(connection: Connection, ids: Collection[str]) -> ColumnElement[bool]:
    """The condition that selects the dead letters that now hold any of these ids.

    A dead letter may not decode, so its bytes are searched: for an id as an Avro string, or as a word.
    """
    letter = tables.dead_letters.c
    primary_key = tuple(tables.dead_letters.primary_key)
    holding = or_(
        *(_holds(connection, column, name) for name in ids for column in (letter.key, letter.value))
    )
    search = _whole_id_pattern(ids).search
    candidates = connection.execute(select(letter.key, letter.value, *primary_key).where(holding))
    found = [tuple(place) for key, value, *place in candidates if search(key or b"") or search(value or b"")]
    return tuple_(*primary_key).in_(found)


def _whole_id_pattern(ids: Collection[str]) -> re.Pattern[bytes]:
    """A pattern for any of these ids as an Avro string or as a word, and so not as part of a longer id."""
    forms: list[bytes] = []
    for name in ids:
        avro = BytesIO()
        schemaless_writer(avro, "string", name)
        forms.append(re.escape(avro.getvalue()))
        forms.append(rb"(?<![\w-])%b(?![\w-])" % re.escape(name.encode()))
    return re.compile(b"|".join(forms))


def count_letters(connection: Connection, which: ColumnElement[bool]) -> int:
    """How many dead letters meet a condition, such as one from `letters_naming`."""
    return connection.scalar(select(func.count()).select_from(tables.dead_letters).where(which)) or 0


def delete_letters(connection: Connection, which: ColumnElement[bool]) -> None:
    """Delete the dead letters that meet a condition, and the record of any retries of them."""
    connection.execute(delete(tables.dead_letters).where(which))
    same_letter = (column == tables.dead_letters.c[column.name] for column in tables.retries.primary_key)
    connection.execute(delete(tables.retries).where(~exists().where(*same_letter)))


def _holds(connection: Connection, column: ColumnElement[bytes], name: str) -> ColumnElement[bool]:
    """The condition that a binary column has this text anywhere in it."""
    find = func.pg_catalog.position if connection.dialect.name == "postgresql" else func.instr
    return find(column, literal(name.encode(), LargeBinary)) > 0
