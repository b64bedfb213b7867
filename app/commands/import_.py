"""periop import"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from ..options import Broker, Database, Json, SettingsFile

if TYPE_CHECKING:
    from ...feeds.importers.intake import Intake
    from ...streams.packing import Recording
    from ..settings import Settings

app = Typer(
    name="import", help="Read files into the archive, or onto the input topics.", no_args_is_help=True
)

Paths = Annotated[list[Path], Argument(exists=True, metavar="PATH...", help="Files or folders.")]
Publish = Annotated[bool, Option("--publish", help="Send to Kafka, for the workers to score and archive.")]
Rejected = Annotated[Path | None, Option(dir_okay=False, help="Write every rejected row to this CSV file.")]

_SHOWN = 20


@app.command()
def physionet2012(
    paths: Paths,
    publish: Publish = False,
    rejected: Rejected = None,
    database: Database = None,
    broker: Broker = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """The PhysioNet Challenge 2012: sets, as archives or folders, and their Outcomes files."""
    from ...feeds.importers.physionet2012 import read_physionet2012
    from ..settings import Settings

    settings = Settings.load(settings_file, broker=broker, database=database)
    _load(
        "physionet2012",
        lambda intake: read_physionet2012(paths, intake),
        settings,
        publish,
        rejected,
        as_json,
    )


@app.command()
def vitaldb(
    paths: Paths,
    publish: Publish = False,
    rejected: Rejected = None,
    database: Database = None,
    broker: Broker = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """VitalDB's case table, clinical_data.csv, or the folder that holds it."""
    from ...feeds.importers.vitaldb import read_vitaldb
    from ..settings import Settings

    settings = Settings.load(settings_file, broker=broker, database=database)
    _load("vitaldb", lambda intake: read_vitaldb(paths, intake), settings, publish, rejected, as_json)


@app.command()
def csv(
    paths: Paths,
    mapping: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="A TOML file of names, units and the time zone."),
    ] = None,
    publish: Publish = False,
    rejected: Rejected = None,
    database: Database = None,
    broker: Broker = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """A hospital's own tables of cases, vitals, labs, doses and outcomes: CSV, xlsx or Parquet."""
    from ...feeds.importers.hospital import Mapping, read_hospital
    from ..settings import Settings, read_toml

    settings = Settings.load(settings_file, broker=broker, database=database)
    layout = read_toml(mapping, Mapping) if mapping else Mapping()
    _load("csv", lambda intake: read_hospital(paths, layout, intake), settings, publish, rejected, as_json)


@app.command()
def vital(
    paths: Paths,
    publish: Publish = False,
    rejected: Rejected = None,
    database: Database = None,
    broker: Broker = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Vital Recorder files. Add VitalDB's clinical_data.csv to join them to their cases."""
    from ...feeds.importers.vital import read_vital
    from ..settings import Settings

    settings = Settings.load(settings_file, broker=broker, database=database)
    _load("vital", lambda intake: read_vital(paths, intake), settings, publish, rejected, as_json)


@app.command()
def export(
    folders: Annotated[list[Path], Argument(exists=True, file_okay=False, metavar="FOLDER...")],
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """What periop export wrote, in any of its formats."""
    import json
    from dataclasses import asdict

    from ...feeds.archiving import archive_journals
    from ...feeds.export.reading import read_export
    from ...feeds.stream import wall_clock
    from ..settings import Settings

    settings = Settings.load(settings_file, database=database)
    key, now = settings.key(), wall_clock()
    journals = (journal for folder in folders for journal in read_export(folder, key, now))
    done = archive_journals(journals, settings.archive(create=True), key)
    print(json.dumps(asdict(done)) if as_json else done.summary())
    done.raise_if_refused()


def _load(
    source: str,
    read: Callable[["Intake"], Iterable["Recording"]],
    settings: "Settings",
    publish: bool,
    rejected: Path | None,
    as_json: bool,
) -> None:
    import json
    from dataclasses import asdict

    from ...feeds.archiving import Archived, archive_recordings
    from ...feeds.importers.intake import Intake
    from ...feeds.stream import Published, publish_recordings, wall_clock

    done: Archived | Published
    with Intake.open(wall_clock(), rejected) as intake:
        if publish:
            done = publish_recordings(read(intake), settings.cluster())
        else:
            key = settings.key()
            done = archive_recordings(read(intake), settings.archive(create=True), source, key, intake.now)
    if as_json:
        listed = [fault._asdict() for fault in intake.first_rejections]
        print(
            json.dumps(
                asdict(done) | {"rejected": intake.rejected, "rejections": listed, "notes": intake.notes}
            )
        )
    else:
        print(f"{done.summary()}; {intake.rejected:,} values or rows rejected")
        for fault in intake.first_rejections[:_SHOWN]:
            print(f"  {fault}")
        if intake.rejected > _SHOWN:
            print(f"  all are in {rejected}" if rejected else "  and more: --rejected FILE lists them all")
        for note in intake.notes:
            print(f"note: {note}")
    if isinstance(done, Archived):
        done.raise_if_refused()
