"""Reading what someone else's schema wrote.

A body is at most 64 kB, but that bounds the work only if the schema makes each value cost bytes. So a schema
is refused if it can describe much with nothing: by recursion, by deep nesting or by values of no size.
"""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import fastavro
from fastavro.schema import to_parsing_canonical_form

from .avsc import CONTRACTS, current_file
from .record import InvalidInput, Record
from .wire import SchemaResolution, current_schema

MAX_SCHEMA_BYTES = 262_144
MAX_DEPTH = 16
MAX_SIZELESS = 16
"""How far a record's values of no size, such as nulls, may outnumber the rest."""

_KINDS = {kind.__name__: kind for kind in CONTRACTS}
_PER_MILLISECOND = {None: 1, "timestamp-millis": 1, "timestamp-micros": 10**3, "timestamp-nanos": 10**6}

Named = dict[str, Any]
Convert = Callable[[Any], Any]


class _SchemaCost(NamedTuple):
    depth: int = 0
    sizeless: int = -1
    takes_bytes: bool = True


def resolution_for(text: str, references: Sequence[str] = ()) -> SchemaResolution:
    """`references` are the schemas whose names this one uses, each after those that it uses itself."""
    if sum(map(len, (text, *references))) > MAX_SCHEMA_BYTES:
        raise _refused(f"is over the limit of {MAX_SCHEMA_BYTES} bytes")
    named: Named = {}
    try:
        for part in (*references, text):
            root: Any = fastavro.parse_schema(json.loads(part), named, _ignore_default_error=True)
        writer: Any = fastavro.parse_schema(_bare(root, named, {})[0])
    except InvalidInput:
        raise
    except Exception as error:  # fastavro raises whatever a malformed schema happens to trip
        raise _refused(f"is not valid Avro ({type(error).__name__})") from error
    name = writer.get("name", "").rpartition(".")[2] if isinstance(writer, dict) else ""
    if name not in _KINDS or writer["type"] != "record":
        raise InvalidInput(
            "wrong-record", f"the writer's schema is of {name or 'no record'}, not of periop's"
        )
    kind = _KINDS[name]
    ours, our_names, reader = _contract(kind)
    convert = _conversion(name, root, named, ours, our_names)
    if to_parsing_canonical_form(writer) == to_parsing_canonical_form(current_schema(kind)):
        return SchemaResolution(kind, current_schema(kind), None, convert)
    return SchemaResolution(kind, writer, reader, convert)


def _refused(why: str) -> InvalidInput:
    return InvalidInput("bad-schema", f"the writer's schema {why}")


@cache
def _contract(kind: type[Record]) -> tuple[Any, Named, Any]:
    """Our schema, its named types, and a form of it that also takes a double where it has a float."""
    named: Named = {}
    ours = fastavro.parse_schema(json.loads(current_file(kind).read_text()), named)
    lenient = json.dumps(_bare(ours, named, {})[0]).replace('"float"', '"double"')
    return ours, named, fastavro.parse_schema(json.loads(lenient))


def _bare(node: Any, named: Named, shapes: dict[str, _SchemaCost | None]) -> tuple[Any, _SchemaCost]:
    """The schema with its references filled in and without logical types, and its shape."""
    if isinstance(node, str) and node in shapes:
        if (known := shapes[node]) is None:
            raise _refused(f"is recursive: {node} contains itself")
        return node, known
    node = named.get(node, node) if isinstance(node, str) else node
    if isinstance(node, list):
        branches = [_bare(branch, named, shapes) for branch in node]
        return [branch for branch, _ in branches], _SchemaCost(max(shape.depth for _, shape in branches))
    kind = node if isinstance(node, str) else node["type"]
    bare: Any
    if kind in ("array", "map"):
        key = "items" if kind == "array" else "values"
        inner, shape = _bare(node[key], named, shapes)
        if kind == "array" and not shape.takes_bytes:
            raise _refused("has an array of values that take no bytes")
        bare, shape = {"type": kind, key: inner}, _SchemaCost(shape.depth + 1)
    elif kind in ("record", "error"):
        shapes[node["name"]] = None
        fields = [(field, *_bare(field["type"], named, shapes)) for field in node["fields"]]
        kept = [{k: f[k] for k in ("name", "default") if k in f} | {"type": inner} for f, inner, _ in fields]
        bare = {"type": "record", "name": node["name"], "fields": kept}
        shape = shapes[node["name"]] = _SchemaCost(
            1 + max((shape.depth for *_, shape in fields), default=0),
            1 + sum(shape.sizeless for *_, shape in fields),
            any(shape.takes_bytes for *_, shape in fields),
        )
    elif kind in ("enum", "fixed"):
        bare = {key: node[key] for key in ("type", "name", "symbols", "size", "default") if key in node}
        shape = shapes[node["name"]] = _SchemaCost() if node.get("size", 1) > 0 else _SchemaCost(0, 1, False)
    else:
        bare, shape = kind, _SchemaCost(0, 1, False) if kind == "null" else _SchemaCost()
    if shape.depth > MAX_DEPTH:
        raise _refused(f"nests more than {MAX_DEPTH} deep")
    if shape.sizeless > MAX_SIZELESS:
        raise _refused("has too many values that take no bytes")
    return bare, shape


def _branches(node: Any, named: Named) -> list[dict[str, Any]]:
    nodes = (
        named.get(n, {"type": n}) if isinstance(n, str) else n
        for n in (node if isinstance(node, list) else [node])
    )
    return [n for n in nodes if n["type"] != "null"]


def _conversion(field: str, theirs: Any, named: Named, ours: Any, our_names: Named) -> Convert | None:
    """What turns the writer's times into milliseconds, if anything has to. Avro itself ignores the unit."""
    (wanted,) = _branches(ours, our_names)
    if wanted.get("logicalType") == "timestamp-millis":
        return _scaling(field, {branch.get("logicalType") for branch in _branches(theirs, named)})
    for given in _branches(theirs, named):
        if given["type"] == wanted["type"] == "array":
            each = _conversion(field, given["items"], named, wanted["items"], our_names)
            return each and partial(_of_each, each)
        if given["type"] == wanted["type"] == "record" and _short(given) == _short(wanted):
            return _record_conversion(given, named, wanted, our_names)
    return None


def _of_each(convert: Convert, items: list[Any] | None) -> list[Any] | None:
    return items and list(map(convert, items))


def _short(record: dict[str, Any]) -> str:
    return str(record["name"]).rpartition(".")[2]


def _record_conversion(given: Any, named: Named, wanted: Any, our_names: Named) -> Convert | None:
    types, steps = {field["name"]: field["type"] for field in given["fields"]}, {}
    for field in wanted["fields"]:
        if (name := field["name"]) not in types:
            if "default" not in field:
                raise _refused(f"lacks {_short(wanted)}.{name}")
        elif step := _conversion(name, types[name], named, field["type"], our_names):
            steps[name] = step
    if not steps:
        return None
    return lambda fields: fields and fields | {name: step(fields[name]) for name, step in steps.items()}


def _scaling(field: str, units: set[str | None]) -> Convert | None:
    if any(unit and unit.startswith("local-") for unit in units):
        raise InvalidInput(
            "naive-time", f"{field} is a local time with no zone: send timestamp-millis in UTC"
        )
    if len(units) > 1 or not units <= _PER_MILLISECOND.keys():
        raise _refused(f"does not give {field} as one kind of timestamp")
    divisor = _PER_MILLISECOND[units.pop()] if units else 1
    return None if divisor == 1 else lambda at: at and at // divisor
