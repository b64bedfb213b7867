"""periop export"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from .flags.common import Database, Json, SettingsFile
from .flags.selection import OperationIds, Procedures, Since, Theatres, Until, select

app = Typer()


class ExportFormat(StrEnum):
    """The kinds of file that an export's tables can be written as."""

    PARQUET = "parquet"
    CSV = "csv"
    AVRO = "avro"


@app.command()
def export(
    folder: Annotated[Path, Argument(file_okay=False, help="A new or empty folder.")],
    encoding: Annotated[
        ExportFormat, Option("--format", case_sensitive=False, help="Of the tables.")
    ] = ExportFormat.PARQUET,
    since: Since = None,
    until: Until = None,
    theatres: Theatres = None,
    procedures: Procedures = None,
    operation_ids: OperationIds = None,
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Write operations as tables, with ids replaced and dates shifted for each patient."""
    import json

    from ...evaluation.provenance import source_of
    from ...feeds.export import writing
    from ..display.progress import progress_bar
    from ..settings import Settings

    archive = Settings.load(settings_file, database=database).archive()
    operations = select(archive, since, until, theatres, procedures, operation_ids)
    with progress_bar("Exporting", 2 * len(operations)) as progress:
        done = writing.export(archive, operations, folder, encoding.value, source_of, progress)
    if as_json:
        print(json.dumps({"operations": done.operations, "rows": done.rows}))
    else:
        counts = ", ".join(f"{name} {count:,}" for name, count in done.rows.items())
        print(f"{done.operations:,} operations written to {folder}; rows: {counts}")
