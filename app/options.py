"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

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
