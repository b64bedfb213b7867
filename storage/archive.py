"""The archive, as the rest of periop uses it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeVar

from sqlalchemy import Engine, Table, func, select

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
    """Which operations. An empty field selects all; the times bound when an operation began."""

    since: int | None = None
    until: int | None = None
    locations: Sequence[str] = ()
    procedures: Sequence[str] = ()
    operation_ids: Sequence[str] = ()


class OperationRow(NamedTuple):
    operation_id: str
    patient_id: str | None
    location: str | None
    procedure: str | None
    began_at: int


class Archive:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @classmethod
    def open(cls, url: str, *, create: bool = False) -> "Archive":
        engine = connect(url, create=create)
        migrate(engine)
        return cls(engine)

    def operations(self, selection: Selection | None = None) -> list[OperationRow]:
        """In the order that they began."""
        chosen, column = selection or Selection(), tables.operations.c
        began = func.coalesce(column.in_room_at, column.first_at)
        query = select(column.operation_id, column.patient_id, column.location, column.procedure, began)
        if chosen.since is not None:
            query = query.where(began >= chosen.since)
        if chosen.until is not None:
            query = query.where(began < chosen.until)
        if chosen.operation_ids:
            query = query.where(column.operation_id.in_(chosen.operation_ids))
        for text, wanted in ((column.location, chosen.locations), (column.procedure, chosen.procedures)):
            if wanted:
                query = query.where(func.lower(text).in_([func.lower(name) for name in wanted]))
        with self.engine.connect() as connection:
            return [
                OperationRow(*row) for row in connection.execute(query.order_by(began, column.operation_id))
            ]

    def journals(
        self, operation_ids: Sequence[str], *, facts_only: bool = False
    ) -> Iterator[list[Journalled]]:
        """Each operation's journal in turn, holding only a few in memory."""
        column = tables.journal.c
        query = select(column.operation_id, column.journal_offset, column.payload)
        query = query.order_by(column.operation_id, column.journal_offset)
        if facts_only:
            query = query.where(tables.HAS_FACTS)
        for first in range(0, len(operation_ids), _IDS_PER_QUERY):
            ids = operation_ids[first : first + _IDS_PER_QUERY]
            with self.engine.connect() as connection:
                rows = connection.execute(query.where(column.operation_id.in_(ids))).all()
            found = {key: list(group) for key, group in groupby(rows, key=lambda row: row[0])}
            for key in ids:
                if key in found:
                    yield [
                        Journalled(offset, internal.decode(data, JournalEntry))
                        for _, offset, data in found[key]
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
        """A bundle that a scorer has run with."""
        with self.engine.connect() as connection:
            payload = connection.scalar(
                select(tables.bundles.c.payload).where(tables.bundles.c.digest == digest)
            )
        return Bundle.from_copy(wire.decode(payload, BundleCopy)) if payload else None
