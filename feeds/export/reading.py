"""From an export to journals, entry for entry, so that a replay sees all as the workers saw it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...schemas import formats
from ...schemas.checks import checked
from ...schemas.journal import Fact, JournalEntry, Journalled
from ...schemas.record import InvalidInput
from ...schemas.samples import Block, Rows, Samples, Span, row_type
from ...schemas.vitals import CHANNELS
from .encodings import table_batches
from .layout import MANIFEST, OTHER, ExportManifest, row_event, schemas, table_path
from .writing import digest

SOURCE = "export"
_INPUTS = ("journal", "events", "vitals")


def read_export(folder: Path, key: bytes, now: int) -> Iterator[list[Journalled]]:
    """Each operation's journal, from an export of any known format."""
    manifest = _manifest(folder)
    for stored in _operations(folder, manifest):
        tables = formats.EXPORT.lifted(manifest.format, stored)
        facts: dict[int, list[Fact]] = defaultdict(list)
        if "events" in tables:
            for offset, row in enumerate(tables["events"].to_pylist()):
                event = checked(row_event(row), key=key, now=now)
                facts[row["entry"]].append(Fact(SOURCE, 0, offset, event))
        rows: dict[int, Rows] = {}
        extra: tuple[str, ...] = ()
        if "vitals" in tables:
            rows, extra = _rows_by_entry(tables["vitals"], manifest.extra_channels)
        entries = tables["journal"].to_pylist()
        yield [_entry(row, facts[row["entry"]], rows.get(row["entry"]), extra) for row in entries]


def _operations(folder: Path, manifest: ExportManifest) -> Iterator[dict[str, Any]]:
    """Each operation's part of the input tables. They share one order, but only `journal` has them all."""
    layout = schemas(manifest.extra_channels)
    parts = {}
    for name in _INPUTS:
        path = table_path(folder, name, manifest.encoding)
        parts[name] = _by_operation(table_batches(path, layout[name], manifest.encoding))
    journals = parts.pop("journal")
    waiting = {name: next(part, None) for name, part in parts.items()}
    for operation_id, entries in journals:
        tables = {"journal": entries}
        for name, next_part in waiting.items():
            if next_part is None:
                continue
            owner_id, table = next_part
            if owner_id == operation_id:
                tables[name] = table
                waiting[name] = next(parts[name], None)
        yield tables


def _manifest(folder: Path) -> ExportManifest:
    """The export's manifest. An export that is unfinished, or whose input tables have changed, is refused."""
    try:
        stored = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict)
        formats.EXPORT.require(stored["format"], str(folder))
        manifest = msgspec.convert(stored, ExportManifest)
    except (OSError, KeyError, msgspec.DecodeError):
        cause = f"{folder} is not a finished export: it has no sound {MANIFEST}"
        raise InvalidInput("bad-file", cause) from None
    for name in _INPUTS:
        path = table_path(folder, name, manifest.encoding)
        if digest(path) != manifest.sha256.get(name):
            advice = "import the original, or read edited tables with periop import csv and a mapping"
            raise InvalidInput("bad-file", f"{path} has changed since it was exported: {advice}")
    return manifest


def _by_operation(batches: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Each operation's id and its rows as one table. Its rows are adjacent, but may span batches."""

    def runs() -> Iterator[tuple[str, Any]]:
        for batch in batches:
            encoded = pc.run_end_encode(batch["operation_id"])
            ends = encoded.run_ends.to_pylist()
            for operation_id, start, end in zip(encoded.values.to_pylist(), [0, *ends], ends, strict=False):
                yield operation_id, batch[start:end]

    for operation_id, parts in groupby(runs(), key=lambda run: run[0]):
        yield operation_id, pa.Table.from_batches([batch for _, batch in parts])


def _rows_by_entry(table: Any, all_extra: tuple[str, ...]) -> tuple[dict[int, Rows], tuple[str, ...]]:
    """One operation's samples by entry number, and those of the export's extra channels that it uses."""
    channels = {name: table[name].to_numpy() for name in CHANNELS}
    for name in all_extra:
        if table[OTHER + name].null_count < len(table):
            channels[name] = table[OTHER + name].to_numpy()
    rows, extra = Block.of_columns(table["observed_at"].to_numpy(), channels)
    numbers, starts = np.unique(table["entry"].to_numpy(), return_index=True)
    return dict(zip(numbers.tolist(), np.split(rows, starts[1:]), strict=True)), extra


def _entry(row: dict[str, Any], facts: list[Fact], rows: Rows | None, extra: tuple[str, ...]) -> Journalled:
    """The entry for a row of `journal`. One that replaces a span with no samples keeps an empty pack."""
    span = None if row["replaces_from"] is None else Span(row["replaces_from"], row["replaces_to"])
    if rows is None and span:
        rows = np.empty(0, row_type(len(extra)))
    samples = None if rows is None else Samples.of(SOURCE, rows, extra, span)
    entry = JournalEntry(row["operation_id"], row["received_at"], samples, tuple(facts), serial=row["serial"])
    return Journalled(row["entry"], entry)
