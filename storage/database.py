"""Opening the archive, and bringing its schema up to date."""

from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine, create_engine, event, make_url, select, text
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, StatementError

from ..schemas.record import InvalidInput
from .operations import describe_operations
from .tables import operations

_MIGRATION_LOCK = 0x70657269  # any number that all workers share
_DESCRIBED_AS_NOW = "0004"
"""The first format whose `operations` table follows today's rules. An older one is filled in again."""
_TIMEOUTS = {"connect_timeout": "5", "keepalives_idle": "30", "tcp_user_timeout": "60000"}
"""So that a server that has vanished is an error, not a wait without end."""
_UNESCAPED = "--database has a bad host or port: in a password, write @ as %40, : as %3A and / as %2F"


def connect(url: str, *, create: bool = False) -> Engine:
    """`url` is a SQLAlchemy URL. Only `create` makes a SQLite file, so that a mistyped path is an error."""
    try:
        address = make_url(url)
    except ValueError:  # it would quote the port, which is then the end of a password
        raise InvalidInput("bad-setting", _UNESCAPED) from None
    if "@" in (address.host or "") + (address.database or "") and address.host:
        raise InvalidInput("bad-setting", _UNESCAPED)
    if address.get_backend_name() in ("postgres", "postgresql"):
        address = address.set(drivername="postgresql+psycopg")  # whichever it names: COPY needs this one
    backend = address.get_backend_name()
    if backend not in ("postgresql", "sqlite"):
        raise InvalidInput("bad-setting", f"the archive needs PostgreSQL or SQLite, not {backend}")
    if backend == "postgresql":
        address = address.update_query_dict({k: v for k, v in _TIMEOUTS.items() if k not in address.query})
    # An error must not quote a statement's parameters: they are patient data.
    engine = create_engine(address, hide_parameters=True, pool_pre_ping=True)
    if backend == "sqlite":
        if not create and not Path(address.database or "").is_file():
            raise InvalidInput("bad-setting", f"there is no archive at {address.database}: check --database")
        event.listen(engine, "connect", _share_sqlite)
    return engine


def _share_sqlite(connection: Any, _: object) -> None:
    connection.execute("PRAGMA busy_timeout = 60000")
    connection.execute("PRAGMA journal_mode = WAL")


def refuses_row(error: Exception) -> bool:
    """Whether a write failed for what it held, and so would fail again however long one waited."""
    if isinstance(error, DataError | IntegrityError):
        return True
    if isinstance(error, DBAPIError):
        return (getattr(error.orig, "sqlstate", None) or "").startswith("54")  # a limit, as on a key's size
    return isinstance(
        error, StatementError | OverflowError | UnicodeError
    )  # a value that SQL has no form for


def first_line(error: DBAPIError) -> str:
    """The database's own words, without the later lines, which may quote a row."""
    return str(error.orig).partition("\n")[0]


def _migrations() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
    return config


def archive_format(connection: Connection) -> str | None:
    """None for a database with no archive in it yet. One from a later periop is refused."""
    found = MigrationContext.configure(connection).get_current_revision()
    if found and found not in {
        s.revision for s in ScriptDirectory.from_config(_migrations()).walk_revisions()
    }:
        raise InvalidInput(
            "bad-setting", f"the archive has format {found}, from a later periop: upgrade this one"
        )
    return found


def migrate(engine: Engine) -> None:
    """Create the archive, or lift one of an older format to the current one."""
    config = _migrations()
    with engine.begin() as connection:
        if engine.dialect.name == "postgresql":
            connection.execute(text("SELECT pg_advisory_xact_lock(:lock)"), {"lock": _MIGRATION_LOCK})
        found = archive_format(connection)
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
        if found and found < _DESCRIBED_AS_NOW:
            describe_operations(connection, connection.scalars(select(operations.c.operation_id)).all())
