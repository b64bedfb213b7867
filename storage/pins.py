"""What must never change under stored data. The first value seen is pinned, and any other is refused."""

from collections.abc import Mapping

from sqlalchemy import Connection, Engine, inspect, select

from ..schemas.patients import pseudonym
from ..schemas.record import InvalidInput
from . import tables
from .statements import insert_new

Pins = Mapping[str, str]
"""The value of each pinned thing, by the name that an error gives it."""

KEY = "pseudonym key"


def key_pin(key: bytes) -> Pins:
    """The pin for a pseudonym key: a fingerprint that tells keys apart without giving the key away."""
    # No patient id has a control character, so this is no patient's pseudonym.
    return {KEY: pseudonym("\0fingerprint", key)[:16]}


def refuse_changes(pinned: Pins, present: Pins, holder: str) -> None:
    """Raise `InvalidInput` if a present value differs from its pin. `holder` names the stored data."""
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
    """The archive's pins. A database without their table has none."""
    with engine.connect() as connection:
        if not inspect(connection).has_table(tables.pins.name):
            return {}
        return _read_pins(connection)


def pin_archive(engine: Engine, present: Pins) -> None:
    """Pin what is new, unless anything has changed."""
    rows = [{"name": name, "value": value} for name, value in sorted(present.items())]
    with engine.begin() as connection:
        insert_new(connection, tables.pins, rows)
        refuse_changes(_read_pins(connection), present, "the archive")


def _read_pins(connection: Connection) -> Pins:
    return {row.name: row.value for row in connection.execute(select(tables.pins))}
