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
    new_id: str
    operation_id: str
    patient: str
    last_offset: int
    """What the workers archive during the export is left out of it."""


def export(
    archive: Archive,
    operations: Sequence[OperationRow],
    folder: Path,
    encoding: Encoding,
    source_of: Callable[[list[Journalled]], str],
    progress: Callable[[int], None],
) -> ExportManifest:
    """Each journal is read twice, and `progress` told each time: columns and merges must be known first."""
    if folder.exists() and any(folder.iterdir()):
        raise InvalidInput("bad-setting", f"{folder} is not empty: name a new folder")
    deidentifier, plan, extra = _survey(archive, operations, source_of, progress)
    layout, counts = schemas(extra), Counter[str]()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    paths = {name: table_path(folder, name, encoding) for name in layout}
    with ExitStack() as stack:
        write = {n: stack.enter_context(table_writer(paths[n], layout[n], encoding)) for n in layout}
        for first in range(0, len(plan), _OPERATIONS_AT_ONCE):
            chunk = plan[first : first + _OPERATIONS_AT_ONCE]
            for name, table in _tables(archive, chunk, deidentifier, layout, extra):
                write[name](table)
                counts[name] += len(table)
            progress(len(chunk))
    digests = {name: digest(path) for name, path in paths.items()}
    manifest = ExportManifest(
        formats.EXPORT.version, encoding, len(plan), extra, {name: counts[name] for name in layout}, digests
    )
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
    return manifest


def digest(path: Path) -> str:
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
        key = journal[0].entry.operation_id
        surveyed.append((key, source_of(journal), journal[-1].offset))
        for _, entry in journal:
            extra.update(entry.samples.extra_channels if entry.samples else ())
            together.update(MergedIds(patients[key], other) for f in entry.facts for other in ids_in(f.event))
        progress(1)
    deidentifier = Deidentifier(Identities(together))
    plan = [
        _ExportedOperation(deidentifier.operation_id(key, source), key, patients[key], last_offset)
        for key, source, last_offset in surveyed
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
    rows: dict[str, list[dict[str, Any]]] = {"journal": [], "events": []}
    planned, vitals = {item.operation_id: item for item in chunk}, []
    for journal in archive.journals(list(planned)):
        item = planned[journal[0].entry.operation_id]
        entries = [entry for offset, entry in journal if offset <= item.last_offset]
        shift, named = deidentifier.shift(item.patient), {"operation_id": item.new_id}
        rows["journal"] += (named | row for row in _entry_rows(entries, shift))
        rows["events"] += (
            named | {"entry": n} | event_row(e) for n, e in deidentifier.events(entries, shift)
        )
        vitals.append(_vitals(item.new_id, entries, shift, extra, layout["vitals"]))
    yield "vitals", pa.concat_tables(vitals) if vitals else layout["vitals"].empty_table()
    for name, sources in _SCORES.items():
        rows[name] = _scores(archive, sources, layout[name].names, planned, deidentifier)
    yield from ((name, pa.Table.from_pylist(held, layout[name])) for name, held in rows.items())


def _entry_rows(entries: list[JournalEntry], shift: int) -> Iterator[dict[str, Any]]:
    lag = arrival_lag(entries)
    # Serials run through the whole archive, so they too would put the operations in order.
    serials = {old: new for new, old in enumerate(sorted({0, *(entry.serial for entry in entries)}))}
    for number, entry in enumerate(entries):
        row = {
            "entry": number,
            "received_at": entry.received_at - lag + shift,
            "serial": serials[entry.serial],
        }
        if entry.samples and (span := entry.samples.replaces):
            row |= {"replaces_from": span.start + shift, "replaces_to": span.end + shift}
        yield row


def _vitals(new_id: str, entries: list[JournalEntry], shift: int, extra: tuple[str, ...], schema: Any) -> Any:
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
    with archive.engine.connect() as connection:
        queries = (select(*(t.c[n] for n in names)).where(t.c.operation_id.in_(planned)) for t in sources)
        rows = [row._asdict() for query in queries for row in connection.execute(query)]
    rows.sort(key=lambda row: (planned[row["operation_id"]], row["sequence"]))
    sent = Counter[str]()
    for row in rows:
        item = planned[row["operation_id"]]
        sent[item.new_id] += 1
        at = row["event_time"] + deidentifier.shift(item.patient)
        row |= {"operation_id": item.new_id, "sequence": sent[item.new_id], "event_time": at}
    return rows
