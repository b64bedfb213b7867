"""Opening the archive, and bringing its schema up to date."""

from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url, select, text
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
    """An engine for the PostgreSQL or SQLite database at a SQLAlchemy URL.

    Only `create` makes a SQLite file, so that a mistyped path is an error.
    """
    address = _address(url)
    # An error must not quote a statement's parameters: they are patient data.
    engine = create_engine(address, hide_parameters=True, pool_pre_ping=True)
    if address.get_backend_name() == "sqlite":
        if not create and not Path(address.database or "").is_file():
            raise InvalidInput("bad-setting", f"there is no archive at {address.database}: check --database")
        event.listen(engine, "connect", _share_sqlite)
    return engine


def _address(url: str) -> URL:
    """The URL, checked. One for PostgreSQL gets periop's driver, and any timeouts that it does not set."""
    try:
        address = make_url(url)
    except ValueError:  # it would quote the port, which is then the end of a password
        raise InvalidInput("bad-setting", _UNESCAPED) from None
    if address.host and "@" in address.host + (address.database or ""):
        raise InvalidInput("bad-setting", _UNESCAPED)
    backend = address.get_backend_name()
    if backend == "sqlite":
        return address
    if backend not in ("postgres", "postgresql"):
        raise InvalidInput("bad-setting", f"the archive needs PostgreSQL or SQLite, not {backend}")
    address = address.set(drivername="postgresql+psycopg")  # whichever it names: COPY needs this one
    timeouts = {name: value for name, value in _TIMEOUTS.items() if name not in address.query}
    return address.update_query_dict(timeouts)


def _share_sqlite(connection: Any, _: object) -> None:
    """Let other processes use the file too: readers do not block a writer, and writers wait their turn."""
    connection.execute("PRAGMA busy_timeout = 60000")
    connection.execute("PRAGMA journal_mode = WAL")


def refuses_row(error: Exception) -> bool:
    """Whether a write failed for what it held, and so would fail again however long one waited."""
    if isinstance(error, DataError | IntegrityError):
        return True
    if isinstance(error, DBAPIError):
        sqlstate = getattr(error.orig, "sqlstate", None) or ""
        return sqlstate.startswith("54")  # a limit, as on a key's size
    # These are raised for a value that SQL has no form for.
    return isinstance(error, StatementError | OverflowError | UnicodeError)


def first_line(error: DBAPIError) -> str:
    """The database's own words, without the later lines, which may quote a row."""
    return str(error.orig).partition("\n")[0]


def _alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
    return config


def archive_format(connection: Connection) -> str | None:
    """The archive's format, which is its Alembic revision.

    None for a database with no archive in it yet. One from a later periop is refused.
    """
    found = MigrationContext.configure(connection).get_current_revision()
    if found and found not in _known_formats():
        raise InvalidInput(
            "bad-setting", f"the archive has format {found}, from a later periop: upgrade this one"
        )
    return found


def _known_formats() -> set[str]:
    scripts = ScriptDirectory.from_config(_alembic_config())
    return {script.revision for script in scripts.walk_revisions()}


def migrate(engine: Engine) -> None:
    """Create the archive, or lift one of an older format to the current one."""
    config = _alembic_config()
    with engine.begin() as connection:
        if engine.dialect.name == "postgresql":
            connection.execute(text("SELECT pg_advisory_xact_lock(:lock)"), {"lock": _MIGRATION_LOCK})
        found = archive_format(connection)
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
        if found and found < _DESCRIBED_AS_NOW:
            operation_ids = connection.scalars(select(operations.c.operation_id)).all()
            describe_operations(connection, operation_ids)
