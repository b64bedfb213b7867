"""periop erase, periop prune"""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option, Typer, confirm, echo

from .flags.common import Broker, Database, Json, SettingsFile

if TYPE_CHECKING:
    from ...streams.operating.maintenance import Removal
    from ..settings import Settings

app = Typer()

Yes = Annotated[bool, Option("--yes", help="Do not ask first.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would go.")]


@app.command()
def erase(
    patient: Annotated[list[str] | None, Option(help="The id as the HIS sends it. Repeatable.")] = None,
    operation: Annotated[list[str] | None, Option(help="One that names no patient. Repeatable.")] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    broker: Broker = None,
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Erase a patient from the archive and the patient graph, for good."""
    from ...streams.operating.maintenance import erasure_of
    from ..settings import Settings

    patient_ids = patient or []
    operation_ids = operation or []
    ids = patient_ids + operation_ids
    if not ids or not all(name.strip() for name in ids):
        raise BadParameter("give --patient or --operation, with an id")
    settings = Settings.load(settings_file, broker=broker, database=database)
    archive = settings.archive()
    key = settings.key() if patient_ids else b""
    removal = erasure_of(archive, patient_ids, operation_ids, key)
    for line in _listing(removal):
        echo(line, err=as_json)
    _carry_out(removal, settings, yes=yes, dry_run=dry_run, as_json=as_json)


@app.command()
def prune(
    keep_days: Annotated[
        int | None,
        Option(min=1, max=36_500, help="Remove operations whose last input is older. Default: keep all."),
    ] = None,
    keep_dead_letter_days: Annotated[int, Option(min=0, max=36_500, help="Remove older dead letters.")] = 30,
    yes: Yes = False,
    dry_run: DryRun = False,
    broker: Broker = None,
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Remove what is past keeping from the archive and the patient graph."""
    from ...schemas.record import DAY
    from ...streams.kafka.wall_clock import wall_clock
    from ...streams.operating.maintenance import pruning_of
    from ..settings import Settings

    settings = Settings.load(settings_file, broker=broker, database=database)
    now = wall_clock()
    operations_before = now - keep_days * DAY if keep_days else None
    letters_before = now - keep_dead_letter_days * DAY
    removal = pruning_of(settings.archive(), operations_before, letters_before)
    _carry_out(removal, settings, yes=yes, dry_run=dry_run, as_json=as_json)


def _listing(removal: "Removal") -> Iterator[str]:
    """A line for each operation that would go, and for each that names the patient but stays."""
    from ...schemas.record import as_datetime
    from ...storage.archive import Selection
    from ...streams.operating.maintenance import SPARED_BECAUSE
    from ..display.display_text import printable

    if removal.operation_ids:
        for row in removal.archive.operations(Selection(operation_ids=removal.operation_ids)):
            began = f"{as_datetime(row.began_at):%Y-%m-%d %H:%M} UTC"
            yield printable("  ".join(filter(None, (row.operation_id, began, row.location, row.procedure))))
    for operation_id in removal.spared:
        yield printable(f"keeping {operation_id}, {SPARED_BECAUSE}")


def _carry_out(removal: "Removal", settings: "Settings", *, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Ask, remove, and report what went. A dry run only reports."""
    import asyncio

    from ...streams.kafka.wall_clock import wall_clock

    counts = {"operations": len(removal.operation_ids), "dead_letters": removal.count_letters()}
    what = "{operations:,} operations and {dead_letters:,} dead letters".format(**counts)
    report: dict[str, object] = {**counts}
    if removal.for_good:
        report |= {"operation_ids": removal.operation_ids, "kept": removal.spared}
    if dry_run:
        print(json.dumps(report | {"removed": False}) if as_json else f"would remove {what}")
        return
    if any(counts.values()) and not yes:
        confirm(f"Remove {what}? This cannot be undone.", abort=True, err=True)
    nodes = asyncio.run(removal.carry_out(settings.cluster(), wall_clock()))
    summary = f"removed {what}, and {nodes:,} nodes of the live graph"
    print(json.dumps(report | {"graph_nodes": nodes, "removed": True}) if as_json else summary)
