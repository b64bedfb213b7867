"""Writes the .avsc contracts from the typed records: `python -m periop.schemas.avsc`.

A released file is never edited. When a record's fields have changed, this writes its next version; the old
file stays, so that everything written under it still decodes.
"""

import inspect
import json
from enum import Enum
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect as types

from .his import HisEvent
from .outputs import AlertEvent, BundleCopy, GraphNode, Notice, RiskEvent, SetupEvent
from .record import Record
from .vitals import VitalsSample

FOLDER = Path(__file__).parent / "avro"

CONTRACTS: dict[type[Record], int] = {
    kind: len(list(FOLDER.glob(f"{kind.__name__}.v*.avsc")))
    for kind in (VitalsSample, HisEvent, RiskEvent, AlertEvent, Notice, SetupEvent, GraphNode, BundleCopy)
}
"""Each contract's current version, which is that of its newest file."""

_PRIMITIVES = {
    types.NoneType: "null",
    types.BoolType: "boolean",
    types.IntType: "long",
    types.FloatType: "double",
    types.StrType: "string",
    types.BytesType: "bytes",
}


def current_file(kind: type[Record]) -> Path:
    """The contract's newest .avsc file, which is the schema that periop writes with."""
    return FOLDER / f"{kind.__name__}.v{CONTRACTS[kind]}.avsc"


def avro_schema(kind: type[Record]) -> dict[str, Any]:
    """The Avro schema of the record as its class defines it now, whether or not that has been released."""
    return {"namespace": "periop", **_avro(types.type_info(kind), set())}


def _avro(info: types.Type, defined: set[type]) -> Any:
    """The Avro form of one type.

    `defined` gathers the records and enums already spelt out, since Avro wants only the name after that.
    """
    match info:
        case types.Metadata(extra={"avro": avro}):
            return avro
        case types.Metadata():
            return _avro(info.type, defined)
        case types.UnionType():
            branches = [_avro(branch, defined) for branch in info.types]
            return sorted(branches, key=lambda branch: branch != "null")  # a default must fit the first
        case types.VarTupleType():
            return {"type": "array", "items": _avro(info.item_type, defined)}
        case types.DictType():
            return {"type": "map", "values": _avro(info.value_type, defined)}
        case types.EnumType() | types.StructType() if info.cls in defined:
            return info.cls.__name__
        case types.EnumType():
            defined.add(info.cls)
            symbols = [symbol.name for symbol in info.cls]
            return {"type": "enum", "name": info.cls.__name__, "symbols": symbols, "default": "UNKNOWN"}
        case types.StructType():
            defined.add(info.cls)
            return {
                "type": "record",
                "name": info.cls.__name__,
                "doc": " ".join((inspect.getdoc(info.cls) or "").split()),
                "fields": [_field(field, defined) for field in info.fields],
            }
    return _PRIMITIVES[type(info)]


def _field(field: types.Field, defined: set[type]) -> dict[str, Any]:
    """The Avro form of a record's field, with its description and default if it has them."""
    avro = {"name": field.name, "type": _avro(field.type, defined)}
    if isinstance(field.type, types.Metadata) and field.type.extra_json_schema:
        avro["doc"] = field.type.extra_json_schema["description"]
    if not field.required:
        avro["default"] = _default(field)
    return avro


def _default(field: types.Field) -> Any:
    """An optional field's default, as Avro spells it in JSON."""
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    if isinstance(default, Enum):
        return default.name
    return [] if default == () else default


def write_contract(kind: type[Record]) -> None:
    """Write the record's next version, unless it is what the newest file says."""
    schema = avro_schema(kind)
    if CONTRACTS[kind] and json.loads(current_file(kind).read_text()) == schema:
        return
    file = FOLDER / f"{kind.__name__}.v{CONTRACTS[kind] + 1}.avsc"
    file.write_text(json.dumps(schema, indent=2) + "\n")
    print(f"wrote {file.name}")


if __name__ == "__main__":
    for record in CONTRACTS:
        write_contract(record)
