"""The archive's tables. `payload` is the record as it was on Kafka; the other columns are for SQL users."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    DateTime,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    literal_column,
)

from ..schemas.record import as_datetime, instant

metadata = MetaData()


class InstantColumn(TypeDecorator[int]):
    """A timestamp in SQL, milliseconds in Python. SQLite keeps it in UTC without saying so."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: int | None, dialect: Dialect) -> datetime | None:
        return None if value is None else as_datetime(value)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> int | None:
        return None if value is None else instant(value.replace(tzinfo=value.tzinfo or UTC))


operations = Table(
    "operations",
    metadata,
    Column("operation_id", Text, primary_key=True),
    Column("patient_id", Text, index=True),
    Column("location", Text),
    Column("procedure", Text),
    Column("in_room_at", InstantColumn),
    Column("first_at", InstantColumn, nullable=False, index=True),
    Column("last_at", InstantColumn, nullable=False, index=True),
)

journal = Table(
    "journal",
    metadata,
    Column("operation_id", Text, primary_key=True),
    Column("journal_offset", BigInteger, primary_key=True, autoincrement=False),
    Column("received_at", InstantColumn, nullable=False),
    Column("samples", Integer, nullable=False),
    Column("facts", Integer, nullable=False),
    Column("payload", LargeBinary, nullable=False),
)

HAS_FACTS = journal.c.facts > literal_column("0")
"""Selects the entries that hold HIS events.

It has no parameter, so that a planner can tell that the index below serves.
"""
Index("ix_journal_facts", journal.c.operation_id, postgresql_where=HAS_FACTS, sqlite_where=HAS_FACTS)


def _event_table(name: str, order: str, *columns: Column[Any]) -> Table:
    """A table of published events, which the column named `order` sorts within an operation.

    `Archive.events` relies on the places of the first three columns, and `writes` on `payload` being last.
    """
    return Table(
        name,
        metadata,
        Column("event_id", Text, primary_key=True),
        Column("operation_id", Text, nullable=False),
        Column(order, BigInteger, nullable=False),
        *columns,
        Column("payload", LargeBinary, nullable=False),
        Index(f"ix_{name}_operation", "operation_id", order),
    )


def _risk_table(name: str) -> Table:
    return _event_table(
        name,
        "sequence",
        Column("event_time", InstantColumn, nullable=False),
        Column("outcome", Text, nullable=False),
        Column("probability", Double),
        Column("reason", Text),
        Column("trigger", Text, nullable=False),
        Column("phase", Text, nullable=False),
        Column("bundle", Text, nullable=False),
        Column("provenance", Text, nullable=False),
    )


pain_risk = _risk_table("pain_risk")
surgical_risk = _risk_table("surgical_risk")
shadow_risk = _risk_table("shadow_risk")

alerts = _event_table(
    "alerts",
    "sequence",
    Column("event_time", InstantColumn, nullable=False),
    Column("alert_id", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("cause", Text, nullable=False),
    Column("probability", Double),
    Column("risk_event_id", Text),
)

notices = _event_table(
    "notices",
    "journal_offset",
    Column("event_time", InstantColumn, nullable=False),
    Column("reason", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("count", Integer, nullable=False),
)

setups = _event_table("setups", "journal_offset", Column("setup", Text, nullable=False))

graph_nodes = Table(
    "graph_nodes",
    metadata,
    Column("graph_offset", BigInteger, primary_key=True, autoincrement=False),
    Column("bundle", Text, nullable=False),
    Column("operation_id", Text, nullable=False, index=True),
    Column("payload", LargeBinary, nullable=False),
)

bundles = Table(
    "bundles",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("payload", LargeBinary, nullable=False),
)

dead_letters = Table(
    "dead_letters",
    metadata,
    Column("topic", Text, primary_key=True),
    Column("partition", Integer, primary_key=True, autoincrement=False),
    Column("source_offset", BigInteger, primary_key=True, autoincrement=False),
    Column("failed_at", InstantColumn, nullable=False, index=True),
    Column("reason", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("key", LargeBinary),
    Column("value", LargeBinary),
)

retries = Table(
    "retries",
    metadata,
    Column("topic", Text, primary_key=True),
    Column("partition", Integer, primary_key=True, autoincrement=False),
    Column("source_offset", BigInteger, primary_key=True, autoincrement=False),
    Column("retried_at", InstantColumn, nullable=False),
)

erased = Table(
    "erased",
    metadata,
    Column("operation_id", Text, primary_key=True),
    Column("erased_at", InstantColumn, nullable=False),
)

pins = Table(
    "pins",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)
