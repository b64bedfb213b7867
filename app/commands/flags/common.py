"""Flags that several commands share."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

SettingsFile = Annotated[
    Path | None,
    Option(
        "--settings", envvar="PERIOP_SETTINGS", exists=True, dir_okay=False, help="A TOML file of settings."
    ),
]
Broker = Annotated[str | None, Option(help="Kafka's host:port. Default: PERIOP_BROKER, or localhost:9092.")]
Database = Annotated[str | None, Option(help="The archive's SQLAlchemy URL. Default: PERIOP_DATABASE.")]
Json = Annotated[bool, Option("--json", help="Report as JSON.")]
PolicyFile = Annotated[
    Path | None,
    Option("--policy", envvar="PERIOP_POLICY", exists=True, dir_okay=False, help="A TOML alert policy."),
]
TlsCert = Annotated[Path | None, Option(exists=True, dir_okay=False, help="Serve TLS with this chain (PEM).")]
TlsKey = Annotated[Path | None, Option(exists=True, dir_okay=False, help="Its key, if in a file of its own.")]


def time_option(meaning: str) -> Any:
    """A flag that takes a date or time in ISO 8601. Its help begins with `meaning`."""

    def parse(text: str) -> datetime:
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            raise BadParameter(f"write {text!r} as 2026-03-02, or as 2026-03-02T08:00+01:00") from None

    return Option(parser=parse, metavar="TIME", help=f"{meaning} ISO 8601, in UTC unless it has an offset.")


def milliseconds(at: datetime) -> int:
    """What a `time_option` gave, in milliseconds since the epoch. With no offset it is taken as UTC."""
    from ....schemas.record import instant

    return instant(at.replace(tzinfo=at.tzinfo or UTC))
