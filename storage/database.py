"""Opening the archive, and bringing its schema up to date."""

from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from sqlalchemy import Engine, create_engine, event, make_url, text

from ..schemas.record import InvalidInput

_MIGRATION_LOCK = 0x70657269  # any number that all workers share


def connect(url: str, *, create: bool = False) -> Engine:
    """`url` is a SQLAlchemy URL. Only `create` makes a SQLite file, so that a mistyped path is an error."""
    address = make_url(url)
    if address.drivername in ("postgres", "postgresql"):
        address = address.set(drivername="postgresql+psycopg")
    backend = address.get_backend_name()
    if backend not in ("postgresql", "sqlite"):
        raise InvalidInput("bad-setting", f"the archive needs PostgreSQL or SQLite, not {backend}")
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


def migrate(engine: Engine) -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
    with engine.begin() as connection:
        if engine.dialect.name == "postgresql":
            connection.execute(text("SELECT pg_advisory_xact_lock(:lock)"), {"lock": _MIGRATION_LOCK})
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
