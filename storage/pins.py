"""What must never change under stored data. The first value seen is pinned, and any other is refused."""

from collections.abc import Mapping

from sqlalchemy import Connection, Engine, inspect, select

from ..schemas.patients import pseudonym
from ..schemas.record import InvalidInput
from . import tables
from .statements import insert_new

Pins = Mapping[str, str]

KEY = "pseudonym key"


def key_pin(key: bytes) -> Pins:
    # No patient id has a control character, so this is no patient's pseudonym.
    return {KEY: pseudonym("\0fingerprint", key)[:16]}


def refuse_changes(pinned: Pins, present: Pins, holder: str) -> None:
    for name, value in present.items():
        if pinned.get(name, value) == value:
            continue
        if name == KEY:
            raise InvalidInput(
                "key-changed",
                f"PERIOP_PSEUDONYM_KEY is not the key that {holder} was written with, so each patient would "
                "become two: put the earlier key back",
            )
        raise InvalidInput(
            "topic-changed",
            f"the {name} is now {value}, but {holder} was written with {pinned[name]}, so offsets no longer "
            "mean the same records: check --broker, the prefix and --database, or start afresh with a new "
            "prefix and an empty database, keeping the old archive for replay",
        )


def pinned_in(engine: Engine) -> Pins:
    with engine.connect() as connection:
        if not inspect(connection).has_table(tables.pins.name):
            return {}
        return _read(connection)


def pin_archive(engine: Engine, present: Pins) -> None:
    """Pin what is new, unless anything has changed."""
    with engine.begin() as connection:
        insert_new(connection, tables.pins, [{"name": n, "value": v} for n, v in sorted(present.items())])
        refuse_changes(_read(connection), present, "the archive")


def _read(connection: Connection) -> Pins:
    return {row.name: row.value for row in connection.execute(select(tables.pins))}
