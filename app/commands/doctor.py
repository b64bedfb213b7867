"""periop doctor"""

import json
from typing import Annotated

from typer import Exit, Option, Typer

from .flags.common import Broker, Database, Json, PolicyFile, SettingsFile

app = Typer()


@app.command()
def doctor(
    model: Annotated[
        list[str] | None, Option(metavar="BUNDLE", help="A bundle to check, as given to run.")
    ] = None,
    policy: PolicyFile = None,
    broker: Broker = None,
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Check the setup and say how to fix it. Changes nothing; exits 1 if there is a fault."""
    import logging

    from ..service.doctor import Examination
    from ..settings import Settings

    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # it would report each failure again
    settings = Settings.load(settings_file, broker=broker, database=database)
    findings = Examination(settings, model or [], policy).findings
    faults = sum(finding.level == "fault" for finding in findings)
    if as_json:
        print(json.dumps({"faults": faults, "findings": [finding._asdict() for finding in findings]}))
    else:
        for check, level, detail, fix in findings:
            print(f"{level:8}{check:13}{detail}")
            if fix:
                print(f"{'':16}fix: {fix}")
    raise Exit(1 if faults else 0)
