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

from ...schemas.checks import checked
from ...schemas.journal import Fact, JournalEntry, Journalled, Rows, Samples, Span, row_type
from ...schemas.record import InvalidInput
from ...schemas.vitals import CHANNELS
from .encodings import table_batches
from .layout import FORMAT, MANIFEST, OTHER, Manifest, row_event, schemas, table_path
from .writing import digest

SOURCE = "export"
_INPUTS = ("journal", "events", "vitals")


def read_export(folder: Path, key: bytes, now: int) -> Iterator[list[Journalled]]:
    manifest = _manifest(folder)
    layout = schemas(manifest.extra_channels)
    journals, events, vitals = (
        _by_operation(
            table_batches(table_path(folder, name, manifest.encoding), layout[name], manifest.encoding)
        )
        for name in _INPUTS
    )
    # The tables list the operations in one order, but an operation need not be in the last two.
    next_events, next_vitals = next(events, None), next(vitals, None)
    for operation_id, entries in journals:
        facts, rows, extra = defaultdict[int, list[Fact]](list), dict[int, Rows](), tuple[str, ...]()
        if next_events and next_events[0] == operation_id:
            for offset, row in enumerate(next_events[1].to_pylist()):
                facts[row["entry"]].append(Fact(SOURCE, 0, offset, checked(row_event(row), key=key, now=now)))
            next_events = next(events, None)
        if next_vitals and next_vitals[0] == operation_id:
            rows, extra = _rows_by_entry(next_vitals[1], manifest.extra_channels)
            next_vitals = next(vitals, None)
        yield [_entry(row, facts[row["entry"]], rows.get(row["entry"]), extra) for row in entries.to_pylist()]


def _manifest(folder: Path) -> Manifest:
    try:
        manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
    except (OSError, msgspec.DecodeError):
        cause = f"{folder} is not a finished export: it has no sound {MANIFEST}"
        raise InvalidInput("bad-file", cause) from None
    if manifest.format != FORMAT:
        raise InvalidInput("bad-file", f"{folder} has format {manifest.format}, from a later periop: upgrade")
    for name in _INPUTS:
        if digest(path := table_path(folder, name, manifest.encoding)) != manifest.sha256.get(name):
            advice = "import the original, or read edited tables with periop import csv and a mapping"
            raise InvalidInput("bad-file", f"{path} has changed since it was exported: {advice}")
    return manifest


def _by_operation(batches: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    def runs() -> Iterator[tuple[str, Any]]:
        for batch in batches:
            encoded = pc.run_end_encode(batch["operation_id"])
            ends = encoded.run_ends.to_pylist()
            for key, start, end in zip(encoded.values.to_pylist(), [0, *ends], ends, strict=False):
                yield key, batch[start:end]

    for key, parts in groupby(runs(), key=lambda run: run[0]):
        yield key, pa.Table.from_batches([batch for _, batch in parts])


def _rows_by_entry(table: Any, all_extra: tuple[str, ...]) -> tuple[dict[int, Rows], tuple[str, ...]]:
    extra = tuple(name for name in all_extra if table[OTHER + name].null_count < len(table))
    rows = np.zeros(len(table), row_type(len(extra)))
    rows["at"], rows["offset"] = table["observed_at"].to_numpy(), np.arange(len(table))
    for column, name in enumerate((*CHANNELS, *(OTHER + name for name in extra))):
        rows["values"][:, column] = table[name].to_numpy()
    numbers, starts = np.unique(table["entry"].to_numpy(), return_index=True)
    return dict(zip(numbers.tolist(), np.split(rows, starts[1:]), strict=True)), extra


def _entry(row: dict[str, Any], facts: list[Fact], rows: Rows | None, extra: tuple[str, ...]) -> Journalled:
    span = None if row["replaces_from"] is None else Span(row["replaces_from"], row["replaces_to"])
    if rows is None and span:
        rows = np.empty(0, row_type(len(extra)))
    samples = None if rows is None else Samples.of(SOURCE, rows, extra, span)
    entry = JournalEntry(row["operation_id"], row["received_at"], samples, tuple(facts), serial=row["serial"])
    return Journalled(row["entry"], entry)
