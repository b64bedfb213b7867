"""The archive, as the rest of periop uses it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeVar

from sqlalchemy import ColumnElement, Engine, Table, func, select

from ..models.bundle import Bundle
from ..schemas import internal, wire
from ..schemas.journal import JournalEntry, Journalled
from ..schemas.outputs import BundleCopy, GraphNode
from ..schemas.record import Record
from . import tables
from .database import connect, migrate

R = TypeVar("R", bound=Record)

_IDS_PER_QUERY = 50


@dataclass(frozen=True)
class Selection:
    """Which operations to read. An empty field selects all; the times bound when an operation began."""

    since: int | None = None
    until: int | None = None
    locations: Sequence[str] = ()
    procedures: Sequence[str] = ()
    operation_ids: Sequence[str] = ()


class OperationRow(NamedTuple):
    """One archived operation. It began on entering the room, or else at its first input."""

    operation_id: str
    patient_id: str | None
    location: str | None
    procedure: str | None
    began_at: int


class Archive:
    """Reads of a PostgreSQL or SQLite archive. Writes go through `writes.Batch`, on its `engine`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @classmethod
    def open(cls, url: str, *, create: bool = False) -> "Archive":
        """Connect, and bring the tables up to date. Only `create` makes a SQLite file that is not there."""
        engine = connect(url, create=create)
        migrate(engine)
        return cls(engine)

    def operations(self, selection: Selection | None = None) -> list[OperationRow]:
        """The selected operations, or all of them, in the order that they began."""
        selection = selection or Selection()
        column = tables.operations.c
        began = func.coalesce(column.in_room_at, column.first_at)
        query = select(column.operation_id, column.patient_id, column.location, column.procedure, began)
        if selection.since is not None:
            query = query.where(began >= selection.since)
        if selection.until is not None:
            query = query.where(began < selection.until)
        if selection.operation_ids:
            query = query.where(column.operation_id.in_(selection.operation_ids))
        if selection.locations:
            query = query.where(_is_one_of(column.location, selection.locations))
        if selection.procedures:
            query = query.where(_is_one_of(column.procedure, selection.procedures))
        query = query.order_by(began, column.operation_id)
        with self.engine.connect() as connection:
            return [OperationRow(*row) for row in connection.execute(query)]

    def journals(
        self, operation_ids: Sequence[str], *, facts_only: bool = False
    ) -> Iterator[list[Journalled]]:
        """Each operation's journal in turn, holding only a few in memory.

        `facts_only` leaves out entries without HIS events. An operation with no entries is passed over.
        """
        column = tables.journal.c
        query = select(column.operation_id, column.journal_offset, column.payload)
        query = query.order_by(column.operation_id, column.journal_offset)
        if facts_only:
            query = query.where(tables.HAS_FACTS)
        for first in range(0, len(operation_ids), _IDS_PER_QUERY):
            ids = operation_ids[first : first + _IDS_PER_QUERY]
            with self.engine.connect() as connection:
                rows = connection.execute(query.where(column.operation_id.in_(ids))).all()
            rows_of = {name: list(group) for name, group in groupby(rows, key=lambda row: row[0])}
            for operation_id in ids:
                if operation_id in rows_of:
                    yield [
                        Journalled(offset, internal.decode(payload, JournalEntry))
                        for _, offset, payload in rows_of[operation_id]
                    ]

    def events(self, table: Table, kind: type[R], operation_ids: Sequence[str]) -> list[R]:
        """What was published about these operations, in order within each."""
        _, operation_id, order, *_ = table.columns
        query = select(table.c.payload).where(operation_id.in_(operation_ids)).order_by(operation_id, order)
        with self.engine.connect() as connection:
            return [wire.decode(payload, kind) for payload in connection.scalars(query)]

    def nodes(self, bundle: str) -> list[tuple[int, GraphNode]]:
        """A bundle's graph nodes with their offsets, in order."""
        column = tables.graph_nodes.c
        query = select(column.graph_offset, column.payload).where(column.bundle == bundle)
        with self.engine.connect() as connection:
            rows = connection.execute(query.order_by(column.graph_offset))
            return [(offset, wire.decode(payload, GraphNode)) for offset, payload in rows]

    def bundle(self, digest: str) -> Bundle | None:
        """The bundle with this digest, or None if no scorer has run with it."""
        column = tables.bundles.c
        with self.engine.connect() as connection:
            payload = connection.scalar(select(column.payload).where(column.digest == digest))
        return Bundle.from_copy(wire.decode(payload, BundleCopy)) if payload else None


def _is_one_of(column: ColumnElement[str], names: Sequence[str]) -> ColumnElement[bool]:
    """The condition that the column holds one of these names, in upper or lower case."""
    return func.lower(column).in_([func.lower(name) for name in names])
