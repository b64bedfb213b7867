"""What an export holds. `journal` numbers each operation's entries, and `vitals` and `events` fill them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec
import pyarrow as pa
from msgspec import inspect

from ...schemas.his import BODY_FIELDS, HisEvent
from ...schemas.vitals import CHANNELS

MANIFEST = "manifest.json"
OTHER = "other_"
"""Before an extra channel's name, so that it cannot be taken for another column."""

Encoding = Literal["parquet", "csv", "avro"]
INSTANT = pa.timestamp("ms", "UTC")


class ExportManifest(msgspec.Struct, frozen=True):
    """Written last, so that an export that was interrupted has none."""

    format: int
    encoding: Encoding
    operations: int
    extra_channels: tuple[str, ...]
    rows: dict[str, int]
    sha256: dict[str, str]


def table_path(folder: Path, table: str, encoding: Encoding) -> Path:
    return folder / f"{table}.{encoding}"


def _column_type(kind: inspect.Type) -> Any:
    """None for a list or a map, which a cell holds as JSON."""
    match kind:
        case inspect.UnionType():
            return _column_type(next(t for t in kind.types if not isinstance(t, inspect.NoneType)))
        case inspect.Metadata():
            return INSTANT if kind.extra and "logicalType" in kind.extra["avro"] else _column_type(kind.type)
    simple = {inspect.IntType: pa.int64(), inspect.FloatType: pa.float64(), inspect.BoolType: pa.bool_()}
    return pa.string() if isinstance(kind, inspect.StrType | inspect.EnumType) else simple.get(type(kind))


def _fields(record: type) -> list[tuple[str, Any]]:
    info: Any = inspect.type_info(record)
    return [(field.name, _column_type(field.type)) for field in getattr(info, "type", info).fields]


_ENVELOPE = {
    "event_id": pa.string(), "patient_id": pa.string(), "occurred_at": INSTANT, "recorded_at": INSTANT,
    "revision": pa.int64(),
}  # fmt: skip
_BODIES = {kind: _fields(body) for body, kind in BODY_FIELDS.items()}


def schemas(extra_channels: Iterable[str]) -> dict[str, Any]:
    entry = {"operation_id": pa.string(), "entry": pa.int64()}
    score = {"operation_id": pa.string(), "sequence": pa.int64(), "event_time": INSTANT}
    channels = (*CHANNELS, *(OTHER + name for name in extra_channels))
    bodies = {f"{kind}_{name}": t or pa.string() for kind, fields in _BODIES.items() for name, t in fields}
    probability = {"probability": pa.float64()}

    def texts(*names: str) -> dict[str, Any]:
        return dict.fromkeys(names, pa.string())

    columns = {
        "journal": entry
        | {"received_at": INSTANT, "serial": pa.int64(), "replaces_from": INSTANT, "replaces_to": INSTANT},
        "vitals": entry | {"observed_at": INSTANT} | dict.fromkeys(channels, pa.float32()),
        "events": entry | _ENVELOPE | texts("kind") | bodies,
        "risks": score | texts("outcome", "reason", "trigger", "phase", "bundle", "provenance") | probability,
        "alerts": score | texts("subject", "state", "cause") | probability,
    }
    return {table: pa.schema(fields) for table, fields in columns.items()}


def event_row(event: HisEvent) -> dict[str, Any]:
    body = event.body
    kind = BODY_FIELDS[type(body)]
    row = {name: getattr(event, name) for name in _ENVELOPE} | {"kind": kind}
    for name, column_type in _BODIES[kind]:
        value = getattr(body, name)
        row[f"{kind}_{name}"] = msgspec.json.encode(value).decode() if column_type is None else value
    return row


def row_event(row: dict[str, Any]) -> HisEvent:
    """The event in a row. A field that is newer than the export has no column, and takes its default."""
    kind = row["kind"]
    body = {}
    for name, column_type in _BODIES[kind]:
        column = f"{kind}_{name}"
        if column in row:
            body[name] = msgspec.json.decode(row[column]) if column_type is None else row[column]
    envelope = {name: row[name] for name in ("operation_id", *_ENVELOPE) if name in row}
    return msgspec.convert(envelope | {kind: body}, HisEvent)
