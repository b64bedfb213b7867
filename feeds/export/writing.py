"""From the archive to an export, a few operations at a time."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from sqlalchemy import Table, select

from ...schemas import formats
from ...schemas.journal import JournalEntry, Journalled
from ...schemas.patients import Identities, MergedIds, ids_in
from ...schemas.record import InvalidInput
from ...schemas.samples import Block, ExtraChannels
from ...storage import tables
from ...storage.archive import Archive, OperationRow
from .deidentifier import Deidentifier, arrival_lag
from .encodings import table_writer
from .layout import MANIFEST, Encoding, ExportManifest, event_row, schemas, table_path

_OPERATIONS_AT_ONCE = 50
_SCORES = {"risks": (tables.pain_risk, tables.surgical_risk), "alerts": (tables.alerts,)}


class _ExportedOperation(NamedTuple):
    """One operation in the plan of an export. Plans sort by the new id."""

    new_id: str
    operation_id: str
    patient: str
    last_offset: int
    """Where its journal ended when surveyed. What the workers archive during the export is left out of it."""


def export(
    archive: Archive,
    operations: Sequence[OperationRow],
    folder: Path,
    encoding: Encoding,
    source_of: Callable[[list[Journalled]], str],
    progress: Callable[[int], None],
) -> ExportManifest:
    """Write the operations, de-identified, to a folder that is new or empty, and return the manifest.

    Each journal is read twice, and `progress` told each time: columns and merges must be known first.
    """
    if folder.exists() and any(folder.iterdir()):
        raise InvalidInput("bad-setting", f"{folder} is not empty: name a new folder")
    deidentifier, plan, extra = _survey(archive, operations, source_of, progress)
    layout = schemas(extra)
    counts = dict.fromkeys(layout, 0)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    paths = {name: table_path(folder, name, encoding) for name in layout}
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(table_writer(paths[name], schema, encoding))
            for name, schema in layout.items()
        }
        for first in range(0, len(plan), _OPERATIONS_AT_ONCE):
            chunk = plan[first : first + _OPERATIONS_AT_ONCE]
            for name, table in _tables(archive, chunk, deidentifier, layout, extra):
                writers[name](table)
                counts[name] += len(table)
            progress(len(chunk))
    manifest = ExportManifest(
        format=formats.EXPORT.version,
        encoding=encoding,
        operations=len(plan),
        extra_channels=extra,
        rows=counts,
        sha256={name: digest(path) for name, path in paths.items()},
    )
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
    return manifest


def digest(path: Path) -> str:
    """A file's SHA-256 in hexadecimal, as the manifest lists it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _survey(
    archive: Archive,
    operations: Sequence[OperationRow],
    source_of: Callable[[list[Journalled]], str],
    progress: Callable[[int], None],
) -> tuple[Deidentifier, list[_ExportedOperation], ExtraChannels]:
    """Read every journal for what must be known before a row is written."""
    patients = {row.operation_id: row.patient_id or row.operation_id for row in operations}
    extra: set[str] = set()
    # Ids that meet in one journal, even by mistake, share their shift: two would give each other away.
    together: set[MergedIds] = set()
    surveyed = []
    for journal in archive.journals(list(patients)):
        operation_id = journal[0].entry.operation_id
        surveyed.append((operation_id, source_of(journal), journal[-1].offset))
        for _, entry in journal:
            if entry.samples:
                extra.update(entry.samples.extra_channels)
            for fact in entry.facts:
                for other in ids_in(fact.event):
                    together.add(MergedIds(patients[operation_id], other))
        progress(1)
    deidentifier = Deidentifier(Identities(together))
    plan = [
        _ExportedOperation(
            new_id=deidentifier.operation_id(operation_id, source),
            operation_id=operation_id,
            patient=patients[operation_id],
            last_offset=last_offset,
        )
        for operation_id, source, last_offset in surveyed
    ]
    plan.sort()  # by the new ids: the archive's order would date the operations
    return deidentifier, plan, tuple(sorted(extra))


def _tables(
    archive: Archive,
    chunk: list[_ExportedOperation],
    deidentifier: Deidentifier,
    layout: dict[str, Any],
    extra: tuple[str, ...],
) -> Iterator[tuple[str, Any]]:
    """Each table's name, and its rows for these operations as an Arrow table."""
    planned = {operation.operation_id: operation for operation in chunk}
    rows: dict[str, list[dict[str, Any]]] = {"journal": [], "events": []}
    vitals = []
    for journal in archive.journals(list(planned)):
        operation = planned[journal[0].entry.operation_id]
        entries = [entry for offset, entry in journal if offset <= operation.last_offset]
        shift = deidentifier.shift(operation.patient)
        id_cell = {"operation_id": operation.new_id}
        for row in _entry_rows(entries, shift):
            rows["journal"].append(id_cell | row)
        for number, event in deidentifier.events(entries, shift):
            rows["events"].append(id_cell | {"entry": number} | event_row(event))
        vitals.append(_vitals(operation.new_id, entries, shift, extra, layout["vitals"]))
    yield "vitals", pa.concat_tables(vitals) if vitals else layout["vitals"].empty_table()
    for name, sources in _SCORES.items():
        rows[name] = _scores(archive, sources, layout[name].names, planned, deidentifier)
    for name, table_rows in rows.items():
        yield name, pa.Table.from_pylist(table_rows, layout[name])


def _entry_rows(entries: list[JournalEntry], shift: int) -> Iterator[dict[str, Any]]:
    """One operation's rows of `journal`, with times shifted, the arrival lag taken off and new serials."""
    lag = arrival_lag(entries)
    # Serials run through the whole archive, so they too would put the operations in order.
    old_serials = sorted({0, *(entry.serial for entry in entries)})
    serials = {old: new for new, old in enumerate(old_serials)}
    for number, entry in enumerate(entries):
        row = {
            "entry": number,
            "received_at": entry.received_at - lag + shift,
            "serial": serials[entry.serial],
        }
        span = entry.samples.replaces if entry.samples else None
        if span:
            row |= {"replaces_from": span.start + shift, "replaces_to": span.end + shift}
        yield row


def _vitals(new_id: str, entries: list[JournalEntry], shift: int, extra: tuple[str, ...], schema: Any) -> Any:
    """One operation's part of `vitals`: a row for each sample, with the number of the entry that held it."""
    packs = [(number, entry.samples) for number, entry in enumerate(entries) if entry.samples]
    block = Block.joined([pack.block for _, pack in packs], extra)
    numbers = np.array([number for number, _ in packs], np.int64).repeat([pack.count for _, pack in packs])
    channels = [pa.array(values, mask=np.isnan(values)) for values in block.columns().values()]
    return pa.table(
        [pa.repeat(new_id, len(numbers)), numbers, block.rows["at"] + shift, *channels], schema=schema
    )


def _scores(
    archive: Archive,
    sources: Sequence[Table],
    names: list[str],
    planned: dict[str, _ExportedOperation],
    deidentifier: Deidentifier,
) -> list[dict[str, Any]]:
    """The operations' archived scores or alerts under new ids and times, numbered afresh from 1 in each."""
    rows: list[dict[str, Any]] = []
    with archive.engine.connect() as connection:
        for source in sources:
            columns = [source.c[name] for name in names]
            query = select(*columns).where(source.c.operation_id.in_(planned))
            rows += [row._asdict() for row in connection.execute(query)]
    rows.sort(key=lambda row: (planned[row["operation_id"]], row["sequence"]))
    counts = Counter[str]()
    for row in rows:
        operation = planned[row["operation_id"]]
        counts[operation.new_id] += 1
        row["operation_id"] = operation.new_id
        row["sequence"] = counts[operation.new_id]
        row["event_time"] += deidentifier.shift(operation.patient)
    return rows
