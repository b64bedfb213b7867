"""periop run"""

from enum import StrEnum
from typing import Annotated

from typer import Option, Typer

from ..options import Broker, Database, PolicyFile, SettingsFile

app = Typer()


class Role(StrEnum):
    sequencer = "sequencer"
    scorer = "scorer"
    sink = "sink"


@app.command()
def run(
    model: Annotated[
        list[str] | None,
        Option(metavar="BUNDLE", help="A bundle's folder, or shipped:NAME. One per outcome."),
    ] = None,
    shadow: Annotated[
        list[str] | None, Option(metavar="BUNDLE", help="Scored and archived, but never published as live.")
    ] = None,
    role: Annotated[list[Role] | None, Option(help="Run only these stages. Default: all.")] = None,
    policy: PolicyFile = None,
    broker: Broker = None,
    database: Database = None,
    settings_file: SettingsFile = None,
) -> None:
    """Run the workers until SIGINT or SIGTERM."""
    from ..serve import serve, worker_for
    from ..settings import Settings

    settings = Settings.load(settings_file, broker=broker, database=database)
    serve(worker_for(settings, set(role or Role), model or [], shadow or [], policy))
