"""Finding dead letters in the archive, and remembering which have been sent again."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import ColumnElement, Engine, and_, func, select

from ..schemas.dead_letters import DeadLetter
from . import tables
from .statements import insert_new

_LETTER = tables.dead_letters.c
_RETRY = tables.retries.c
_JOINED = tables.dead_letters.outerjoin(
    tables.retries, and_(*(column == _LETTER[column.name] for column in tables.retries.primary_key))
)


@dataclass(frozen=True)
class DeadLetterFilter:
    """Which dead letters to read.

    An empty field selects all, but those that have been sent again are left out without `retried_too`.
    """

    reasons: Collection[str] = ()
    topics: Collection[str] = ()
    since: int | None = None
    until: int | None = None
    offset: int | None = None
    retried_too: bool = False

    def conditions(self) -> list[ColumnElement[bool]]:
        """The filter in SQL, for a query of the dead letters joined with their retries."""
        conditions: list[ColumnElement[bool]] = []
        if not self.retried_too:
            conditions.append(_RETRY.retried_at.is_(None))
        if self.reasons:
            conditions.append(_LETTER.reason.in_(self.reasons))
        if self.topics:
            conditions.append(_LETTER.topic.in_(self.topics))
        if self.since is not None:
            conditions.append(_LETTER.failed_at >= self.since)
        if self.until is not None:
            conditions.append(_LETTER.failed_at < self.until)
        if self.offset is not None:
            conditions.append(_LETTER.source_offset == self.offset)
        return conditions


class ArchivedDeadLetter(NamedTuple):
    """An archived dead letter, and when it was sent again if it has been."""

    letter: DeadLetter
    retried_at: int | None


def count_by_reason(engine: Engine, which: DeadLetterFilter) -> dict[str, int]:
    """How many of the selected dead letters have each reason, commonest first."""
    query = select(_LETTER.reason, func.count()).select_from(_JOINED).where(*which.conditions())
    with engine.connect() as connection:
        rows = connection.execute(query.group_by(_LETTER.reason).order_by(func.count().desc()))
        return {row[0]: row[1] for row in rows}


def newest(engine: Engine, which: DeadLetterFilter, limit: int) -> list[ArchivedDeadLetter]:
    """Up to `limit` of the selected dead letters, the latest to fail first."""
    query = select(tables.dead_letters, _RETRY.retried_at).select_from(_JOINED).where(*which.conditions())
    query = query.order_by(_LETTER.failed_at.desc(), _LETTER.source_offset.desc()).limit(limit)
    with engine.connect() as connection:
        rows = connection.execute(query)
        return [ArchivedDeadLetter(DeadLetter(*letter), retried_at) for *letter, retried_at in rows]


def resendable(
    engine: Engine, which: DeadLetterFilter, topics: Collection[str], limit: int
) -> list[DeadLetter]:
    """The selected dead letters that hold a record for one of these topics, in the order first sent."""
    query = select(tables.dead_letters).select_from(_JOINED).where(*which.conditions())
    query = query.where(_LETTER.topic.in_(topics), _LETTER.value.is_not(None))
    with engine.connect() as connection:
        rows = connection.execute(query.order_by(*tables.dead_letters.primary_key).limit(limit))
        return [DeadLetter(*row) for row in rows]


def mark_retried(engine: Engine, letters: Sequence[DeadLetter], now: int) -> None:
    """Record that these letters were sent again. One that already was keeps its earlier time."""
    rows = [
        {
            "topic": letter.topic,
            "partition": letter.partition,
            "source_offset": letter.source_offset,
            "retried_at": now,
        }
        for letter in letters
    ]
    with engine.begin() as connection:
        insert_new(connection, tables.retries, rows)
