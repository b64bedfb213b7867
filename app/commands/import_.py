"""periop import"""

from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option, Typer

from .flags.common import Broker, Database, Json, SettingsFile

if TYPE_CHECKING:
    from ...feeds.importers.intake import Intake
    from ...feeds.recording import Recording

app = Typer()

_REJECTIONS_SHOWN = 20


class ImportFormat(StrEnum):
    """The kinds of source that can be imported. The command's help describes each."""

    CSV = "csv"
    VITAL = "vital"
    VITALDB = "vitaldb"
    PHYSIONET = "physionet2012"
    EXPORT = "export"


@app.command("import")
def import_(
    source: Annotated[ImportFormat, Argument(metavar="FORMAT", case_sensitive=False)],
    paths: Annotated[list[Path], Argument(exists=True, metavar="PATH", help="Files or folders.")],
    mapping: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="For csv: names, units and time zone, in TOML.")
    ] = None,
    publish: Annotated[bool, Option("--publish", help="Send to Kafka, for the workers to score.")] = False,
    rejected: Annotated[Path | None, Option(dir_okay=False, help="List all rejections in this CSV.")] = None,
    database: Database = None,
    broker: Broker = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Read files into the archive, or onto the input topics.

    \b
    csv            a hospital's own tables, as CSV, xlsx or Parquet
    vital          Vital Recorder files, with VitalDB's clinical_data.csv if they are its cases
    vitaldb        VitalDB's clinical_data.csv
    physionet2012  sets of the PhysioNet Challenge 2012, and their Outcomes files
    export         folders that periop export wrote
    """
    import json
    from dataclasses import asdict

    from ...feeds.archiving import Archived, archive_journals, archive_recordings
    from ...feeds.export.reading import read_export
    from ...feeds.importers.intake import Intake
    from ...feeds.stream import Published, publish_recordings
    from ...streams.kafka.wall_clock import wall_clock
    from ..settings import Settings

    if mapping and source is not ImportFormat.CSV:
        raise BadParameter("only csv has a mapping", param_hint="--mapping")
    if publish and source is ImportFormat.EXPORT:
        raise BadParameter("import an export into an archive, then replay --publish", param_hint="--publish")
    settings = Settings.load(settings_file, broker=broker, database=database)
    done: Archived | Published
    with Intake.open(wall_clock(), rejected) as intake:
        if publish:
            done = publish_recordings(_read(source, paths, mapping, intake), settings.cluster())
        else:
            key = settings.key()
            archive = settings.archive(create=True)
            if source is ImportFormat.EXPORT:
                journals = (journal for path in paths for journal in read_export(path, key, intake.now))
                done = archive_journals(journals, archive, key)
            else:
                recordings = _read(source, paths, mapping, intake)
                done = archive_recordings(recordings, archive, source.value, key, intake.now)
    if as_json:
        listed = [fault._asdict() for fault in intake.first_rejections]
        report = {"rejected": intake.rejected, "rejections": listed, "notes": intake.notes}
        print(json.dumps(asdict(done) | report))
    else:
        print(done.summary())
        _print_rejections(intake, rejected)
    if isinstance(done, Archived):
        done.raise_if_refused()


def _read(
    source: ImportFormat, paths: list[Path], mapping: Path | None, intake: "Intake"
) -> Iterable["Recording"]:
    """The recordings in the files, by the format's importer. An export has journals, and is read apart."""
    from ...feeds.importers.hospital import Mapping, read_hospital
    from ...feeds.importers.physionet2012 import read_physionet2012
    from ...feeds.importers.vital import read_vital
    from ...feeds.importers.vitaldb import read_vitaldb
    from ..settings import read_toml

    if source is ImportFormat.CSV:
        return read_hospital(paths, read_toml(mapping, Mapping) if mapping else Mapping(), intake)
    readers = {
        ImportFormat.VITAL: read_vital,
        ImportFormat.VITALDB: read_vitaldb,
        ImportFormat.PHYSIONET: read_physionet2012,
    }
    return readers[source](paths, intake)


def _print_rejections(intake: "Intake", listing: Path | None) -> None:
    """Print the first few rejections, where to find the rest, and the importer's notes."""
    from ..display.display_text import printable

    if intake.rejected:
        print(f"{intake.rejected:,} values or rows rejected:")
    for fault in intake.first_rejections[:_REJECTIONS_SHOWN]:
        print(printable(f"  {fault}"))
    if intake.rejected > _REJECTIONS_SHOWN:
        print(f"  all are in {listing}" if listing else "  and more: --rejected FILE lists them all")
    for note in intake.notes:
        print(printable(f"note: {note}"))
