"""Reads for following the archive as it grows. Each uses an index, so none slows as the archive fills."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Select, and_, func, or_, select

from ..schemas import internal
from ..schemas.journal import JournalEntry, Journalled
from . import tables
from .archive import Archive

_IDS_PER_QUERY = 50
_operation = tables.operations.c
_journal = tables.journal.c


class JournalHead(NamedTuple):
    """An operation, and how far its journal has come."""

    operation_id: str
    location: str | None
    procedure: str | None
    began_at: int
    last_at: int
    offset: int
    """That of its newest journal entry, or -1 if it has none."""


def heads(archive: Archive, *, since: int | None = None, ids: Collection[str] = ()) -> list[JournalHead]:
    """The operations with data from `since` on, and those named."""
    found: list[JournalHead] = []
    if since is not None:
        found += _read_heads(archive, _select_heads().where(_operation.last_at >= since))
    others = set(ids) - {head.operation_id for head in found}
    if others:
        found += _read_heads(archive, _select_heads().where(_operation.operation_id.in_(others)))
    return found


def latest(archive: Archive, count: int, before: JournalHead | None = None) -> list[JournalHead]:
    """A page of operations, those with the newest data first. `before` is the last of the previous page."""
    query = _select_heads().order_by(_operation.last_at.desc(), _operation.operation_id.desc()).limit(count)
    if before:
        older = or_(_operation.last_at < before.last_at, _operation.operation_id < before.operation_id)
        query = query.where(_operation.last_at <= before.last_at, older)
    return _read_heads(archive, query)


def entries_after(
    archive: Archive, offsets: Mapping[str, int], *, facts_only: bool = False
) -> Iterator[Journalled]:
    """Each operation's entries after its offset, in order."""
    query = select(_journal.journal_offset, _journal.payload).order_by(_journal.journal_offset)
    if facts_only:
        query = query.where(tables.HAS_FACTS)
    tails = [
        and_(_journal.operation_id == operation_id, _journal.journal_offset > offset)
        for operation_id, offset in offsets.items()
    ]
    for first in range(0, len(tails), _IDS_PER_QUERY):
        with archive.engine.connect() as connection:
            rows = connection.execute(query.where(or_(*tails[first : first + _IDS_PER_QUERY]))).all()
        yield from (Journalled(offset, internal.decode(payload, JournalEntry)) for offset, payload in rows)


def _select_heads() -> Select[Any]:
    """A query of every operation, with the fields of `Head` as its columns."""
    newest = select(func.coalesce(func.max(_journal.journal_offset), -1))
    return select(
        _operation.operation_id,
        _operation.location,
        _operation.procedure,
        func.coalesce(_operation.in_room_at, _operation.first_at),
        _operation.last_at,
        newest.where(_journal.operation_id == _operation.operation_id).scalar_subquery(),
    )


def _read_heads(archive: Archive, query: Select[Any]) -> list[JournalHead]:
    with archive.engine.connect() as connection:
        return [JournalHead._make(row) for row in connection.execute(query)]
