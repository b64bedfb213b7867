"""Pieces of SQL that the archive's readers and writers share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Table
from sqlalchemy.dialects import postgresql, sqlite

IDS_PER_QUERY = 500


def insert_new(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert the rows whose keys are not there yet."""
    insert = postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert
    if rows:
        connection.execute(insert(table).on_conflict_do_nothing(), rows)


def id_chunks(ids: Collection[str], size: int = IDS_PER_QUERY) -> Iterator[list[str]]:
    """The ids in their order, a few at a time: a statement takes only so many parameters."""
    listed = list(ids)
    return (listed[first : first + size] for first in range(0, len(listed), size))
