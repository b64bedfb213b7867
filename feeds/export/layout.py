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
"""Goes before an extra channel's name, so that it cannot be taken for another column."""

Encoding = Literal["parquet", "csv", "avro"]
INSTANT = pa.timestamp("ms", "UTC")


class ExportManifest(msgspec.Struct, frozen=True):
    """What an export holds, with each table's count of rows and digest.

    It is written last, so that an export that was interrupted has none.
    """

    format: int
    encoding: Encoding
    operations: int
    extra_channels: tuple[str, ...]
    rows: dict[str, int]
    sha256: dict[str, str]


def table_path(folder: Path, table: str, encoding: Encoding) -> Path:
    """Where an export keeps a table, such as `vitals.parquet` in its folder."""
    return folder / f"{table}.{encoding}"


def _column_type(kind: inspect.Type) -> Any:
    """The Arrow type for a field of a record. It is None for a list or a map, which a cell holds as JSON."""
    match kind:
        case inspect.UnionType():
            members = (member for member in kind.types if not isinstance(member, inspect.NoneType))
            return _column_type(next(members))
        case inspect.Metadata():
            is_instant = kind.extra and "logicalType" in kind.extra["avro"]
            return INSTANT if is_instant else _column_type(kind.type)
        case inspect.StrType() | inspect.EnumType():
            return pa.string()
        case inspect.IntType():
            return pa.int64()
        case inspect.FloatType():
            return pa.float64()
        case inspect.BoolType():
            return pa.bool_()
    return None


def _fields(record: type) -> list[tuple[str, Any]]:
    """The name and `_column_type` of each of a record's fields."""
    info: Any = inspect.type_info(record)
    return [(field.name, _column_type(field.type)) for field in getattr(info, "type", info).fields]


_ENVELOPE = {
    "event_id": pa.string(), "patient_id": pa.string(), "occurred_at": INSTANT, "recorded_at": INSTANT,
    "revision": pa.int64(),
}  # fmt: skip
_BODIES = {kind: _fields(body) for body, kind in BODY_FIELDS.items()}


def schemas(extra_channels: Iterable[str]) -> dict[str, Any]:
    """The Arrow schema of each table, by name. `events` has a column for each field of each kind of fact."""
    entry = {"operation_id": pa.string(), "entry": pa.int64()}
    score = {"operation_id": pa.string(), "sequence": pa.int64(), "event_time": INSTANT}
    channels = (*CHANNELS, *(OTHER + name for name in extra_channels))
    bodies = {
        f"{kind}_{name}": column_type or pa.string()
        for kind, fields in _BODIES.items()
        for name, column_type in fields
    }
    arrival = {"received_at": INSTANT, "serial": pa.int64(), "replaces_from": INSTANT, "replaces_to": INSTANT}
    probability = {"probability": pa.float64()}

    def texts(*names: str) -> dict[str, Any]:
        return dict.fromkeys(names, pa.string())

    columns = {
        "journal": entry | arrival,
        "vitals": entry | {"observed_at": INSTANT} | dict.fromkeys(channels, pa.float32()),
        "events": entry | _ENVELOPE | texts("kind") | bodies,
        "risks": score | texts("outcome", "reason", "trigger", "phase", "bundle", "provenance") | probability,
        "alerts": score | texts("subject", "state", "cause") | probability,
    }
    return {table: pa.schema(fields) for table, fields in columns.items()}


def event_row(event: HisEvent) -> dict[str, Any]:
    """An event's cells in the `events` table: its envelope, its kind, and the columns of that kind alone."""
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
