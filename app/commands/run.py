"""periop run"""

from enum import StrEnum
from typing import Annotated

from typer import Option, Typer

from .flags.common import Broker, Database, PolicyFile, SettingsFile

app = Typer()


class Role(StrEnum):
    """The stages that a worker can run. The matcher runs with the sequencer."""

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
    http: Annotated[
        str | None,
        Option(
            envvar="PERIOP_HTTP",
            metavar="[HOST:]PORT",
            help="For /live, /ready and /metrics. Default: 127.0.0.1:9464.",
        ),
    ] = None,
    max_open_operations: Annotated[
        int | None,
        Option(
            envvar="PERIOP_MAX_OPEN_OPERATIONS",
            min=2,
            help="For each scorer, bookings included. Default: 50,000.",
        ),
    ] = None,
    accept_lost_state: Annotated[
        bool,
        Option("--accept-lost-state", help="Go on after losing a changelog that cannot be rebuilt exactly."),
    ] = False,
    broker: Broker = None,
    database: Database = None,
    settings_file: SettingsFile = None,
) -> None:
    """Run the workers until SIGINT or SIGTERM."""
    from ..service.serve import serve, worker_for
    from ..settings import Settings

    settings = Settings.load(settings_file, broker=broker, database=database)
    roles = set(role or Role)
    worker = worker_for(settings, roles, model or [], shadow or [], policy, max_open_operations)
    worker.accept_lost_state = accept_lost_state
    serve(worker, http)
