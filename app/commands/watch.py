"""periop watch"""

from enum import StrEnum
from typing import Annotated

from typer import BadParameter, Option, Typer

from .flags.common import Broker, Json, SettingsFile
from .flags.selection import OperationIds, Theatres

app = Typer()


class WatchFormat(StrEnum):
    """How events are shown: in a live table, or a line each as periop's own JSON or as FHIR."""

    TABLE = "table"
    JSON = "json"
    FHIR = "fhir"


@app.command()
def watch(
    form: Annotated[
        WatchFormat | None,
        Option(
            "--format", case_sensitive=False, help="Default: a table on a terminal, otherwise JSON lines."
        ),
    ] = None,
    as_json: Json = False,
    theatres: Theatres = None,
    operation_ids: OperationIds = None,
    outcomes: Annotated[
        list[str] | None, Option("--outcome", help="Only this outcome, or monitor. Repeatable.")
    ] = None,
    alerts: Annotated[bool, Option("--alerts", help="Only alerts.")] = False,
    min_risk: Annotated[
        float | None, Option(min=0, max=1, help="Only scores from this up, and alerts.")
    ] = None,
    from_start: Annotated[
        bool, Option("--from-start", help="Lines: begin with all that Kafka holds.")
    ] = False,
    group: Annotated[
        str | None, Option(help="Lines: keep a place under this name, and resume from it.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Lines: stop after this many.")] = None,
    broker: Broker = None,
    settings_file: SettingsFile = None,
) -> None:
    """Follow risks and alerts, as a live table, JSON lines or FHIR R4 RiskAssessments."""
    import asyncio
    import sys

    from ...schemas.outcomes import OUTCOMES
    from ...schemas.outputs import MONITOR
    from ..display.watching import Filter, print_lines, show_table
    from ..settings import Settings

    if group == "":
        raise BadParameter("it needs a name, or no place would be kept", param_hint="--group")
    wants_lines = as_json or from_start or group or limit
    if form is None:
        form = WatchFormat.TABLE if sys.stdout.isatty() and not wants_lines else WatchFormat.JSON
    subjects = [name.lower() for name in outcomes or ()]
    unknown = set(subjects) - {*OUTCOMES, MONITOR}
    if unknown:
        raise BadParameter(f"--outcome {min(unknown)} is none of {', '.join([*OUTCOMES, MONITOR])}")
    if form is WatchFormat.TABLE and wants_lines:
        raise BadParameter("--json, --from-start, --group and --limit are for lines, not for the table")
    if form is WatchFormat.FHIR and alerts:
        raise BadParameter("--format fhir gives scores, so --alerts would leave nothing")

    cluster = Settings.load(settings_file, broker=broker).cluster()
    wanted = Filter(
        theatres=theatres or (),
        operation_ids=operation_ids or (),
        subjects=subjects,
        alerts_only=alerts,
        min_risk=min_risk,
    )
    if form is WatchFormat.TABLE:
        asyncio.run(show_table(cluster, wanted))
    else:
        fhir = form is WatchFormat.FHIR
        since = 0 if from_start and not group else None  # a new group begins there in any case
        asyncio.run(print_lines(cluster, wanted, fhir=fhir, group=group, since=since, limit=limit))
