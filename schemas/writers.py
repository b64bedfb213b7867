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

NamedTypes = dict[str, Any]
"""A schema's records, enums and fixed types, by full name."""
Convert = Callable[[Any], Any]


class _SchemaCost(NamedTuple):
    """How much work a type can ask of a reader. The defaults are those of a number or a string."""

    depth: int = 0
    sizeless: int = -1
    """Its values of no size, less its values that take bytes."""
    takes_bytes: bool = True


_SIZELESS = _SchemaCost(depth=0, sizeless=1, takes_bytes=False)


def resolution_for(text: str, references: Sequence[str] = ()) -> SchemaResolution:
    """How to read what the schema in `text` wrote. Raises `InvalidInput` if periop cannot, or will not.

    `references` are the schemas whose names this one uses, each after those that it uses itself.
    """
    if sum(map(len, (text, *references))) > MAX_SCHEMA_BYTES:
        raise _refused(f"is over the limit of {MAX_SCHEMA_BYTES} bytes")
    their_names: NamedTypes = {}
    try:
        for part in (*references, text):
            theirs: Any = fastavro.parse_schema(json.loads(part), their_names, _ignore_default_error=True)
        bare, _ = _bare(theirs, their_names, {})
        writer: Any = fastavro.parse_schema(bare)
    except InvalidInput:
        raise
    except Exception as error:  # fastavro raises whatever a malformed schema happens to trip
        raise _refused(f"is not valid Avro ({type(error).__name__})") from error
    kind = _record_kind(writer)
    ours, our_names, reader = _contract(kind)
    convert = _conversion(kind.__name__, theirs, their_names, ours, our_names)
    if to_parsing_canonical_form(writer) == to_parsing_canonical_form(current_schema(kind)):
        return SchemaResolution(kind, current_schema(kind), None, convert)
    return SchemaResolution(kind, writer, reader, convert)


def _refused(why: str) -> InvalidInput:
    return InvalidInput("bad-schema", f"the writer's schema {why}")


def _record_kind(writer: Any) -> type[Record]:
    """Which of periop's records the writer's schema is of, going by its name in any namespace."""
    name = writer.get("name", "").rpartition(".")[2] if isinstance(writer, dict) else ""
    if name not in _KINDS or writer["type"] != "record":
        raise InvalidInput(
            "wrong-record", f"the writer's schema is of {name or 'no record'}, not of periop's"
        )
    return _KINDS[name]


@cache
def _contract(kind: type[Record]) -> tuple[Any, NamedTypes, Any]:
    """Our schema, its named types, and a form of it that also takes a double where it has a float."""
    named: NamedTypes = {}
    ours = fastavro.parse_schema(json.loads(current_file(kind).read_text()), named)
    bare, _ = _bare(ours, named, {})
    lenient = json.dumps(bare).replace('"float"', '"double"')
    return ours, named, fastavro.parse_schema(json.loads(lenient))


def _bare(node: Any, named: NamedTypes, costs: dict[str, _SchemaCost | None]) -> tuple[Any, _SchemaCost]:
    """The schema with its references filled in and without logical types, and its cost.

    `costs` gathers that of each named type. It holds None for a record whose fields are still being walked.
    """
    if isinstance(node, str):
        if node in costs:
            return node, _known_cost(node, costs)
        node = named.get(node, node)
    if isinstance(node, list):
        branches = [_bare(branch, named, costs) for branch in node]
        depth = max(cost.depth for _, cost in branches)
        return [branch for branch, _ in branches], _SchemaCost(depth)
    avro_type = node if isinstance(node, str) else node["type"]
    bare: Any
    if avro_type in ("array", "map"):
        key = "items" if avro_type == "array" else "values"
        item, item_cost = _bare(node[key], named, costs)
        if avro_type == "array" and not item_cost.takes_bytes:
            raise _refused("has an array of values that take no bytes")
        bare = {"type": avro_type, key: item}
        cost = _SchemaCost(item_cost.depth + 1)
    elif avro_type in ("record", "error"):
        costs[node["name"]] = None
        fields = [_bare(field["type"], named, costs) for field in node["fields"]]
        bare = _bare_record(node, [field_type for field_type, _ in fields])
        cost = _record_cost([field_cost for _, field_cost in fields])
        costs[node["name"]] = cost
    elif avro_type in ("enum", "fixed"):
        bare = _only(node, "type", "name", "symbols", "size", "default")
        cost = _SchemaCost() if node.get("size", 1) > 0 else _SIZELESS
        costs[node["name"]] = cost
    else:
        bare = avro_type
        cost = _SIZELESS if avro_type == "null" else _SchemaCost()
    _check_cost(cost)
    return bare, cost


def _known_cost(name: str, costs: dict[str, _SchemaCost | None]) -> _SchemaCost:
    """The cost of a named type that has been met before. One that is met inside itself is refused."""
    cost = costs[name]
    if cost is None:
        raise _refused(f"is recursive: {name} contains itself")
    return cost


def _bare_record(record: dict[str, Any], field_types: list[Any]) -> dict[str, Any]:
    """The record with these types for its fields, which keep only their names and defaults."""
    fields = [
        _only(field, "name", "default") | {"type": field_type}
        for field, field_type in zip(record["fields"], field_types, strict=True)
    ]
    return {"type": "record", "name": record["name"], "fields": fields}


def _only(node: dict[str, Any], *keys: str) -> dict[str, Any]:
    """A copy of the node with whichever of these keys it has."""
    return {key: node[key] for key in keys if key in node}


def _record_cost(field_costs: list[_SchemaCost]) -> _SchemaCost:
    """The cost of a record with these fields. The record itself counts as one value of no size."""
    return _SchemaCost(
        depth=1 + max((cost.depth for cost in field_costs), default=0),
        sizeless=1 + sum(cost.sizeless for cost in field_costs),
        takes_bytes=any(cost.takes_bytes for cost in field_costs),
    )


def _check_cost(cost: _SchemaCost) -> None:
    if cost.depth > MAX_DEPTH:
        raise _refused(f"nests more than {MAX_DEPTH} deep")
    if cost.sizeless > MAX_SIZELESS:
        raise _refused("has too many values that take no bytes")


def _branches(node: Any, named: NamedTypes) -> list[dict[str, Any]]:
    """The definition of each type, other than null, that a value may have. Only a union has several."""
    union = node if isinstance(node, list) else [node]
    definitions = []
    for branch in union:
        definition = named.get(branch, {"type": branch}) if isinstance(branch, str) else branch
        if definition["type"] != "null":
            definitions.append(definition)
    return definitions


def _conversion(
    field: str, theirs: Any, their_names: NamedTypes, ours: Any, our_names: NamedTypes
) -> Convert | None:
    """What turns the writer's times into milliseconds, if anything has to. Avro itself ignores the unit."""
    (wanted,) = _branches(ours, our_names)
    branches = _branches(theirs, their_names)
    if wanted.get("logicalType") == "timestamp-millis":
        return _scaling(field, {branch.get("logicalType") for branch in branches})
    for given in branches:
        if given["type"] == wanted["type"] == "array":
            convert_item = _conversion(field, given["items"], their_names, wanted["items"], our_names)
            return partial(_convert_items, convert_item) if convert_item else None
        if given["type"] == wanted["type"] == "record" and _short_name(given) == _short_name(wanted):
            return _record_conversion(given, their_names, wanted, our_names)
    return None


def _convert_items(convert: Convert, items: list[Any] | None) -> list[Any] | None:
    return items and list(map(convert, items))


def _short_name(record: dict[str, Any]) -> str:
    """A record's name without its namespace."""
    return str(record["name"]).rpartition(".")[2]


def _record_conversion(
    given: Any, their_names: NamedTypes, wanted: Any, our_names: NamedTypes
) -> Convert | None:
    """What converts the times in a record's fields, if any need it. A missing required field is refused."""
    their_types = {field["name"]: field["type"] for field in given["fields"]}
    conversions: dict[str, Convert] = {}
    for field in wanted["fields"]:
        name = field["name"]
        if name in their_types:
            conversion = _conversion(name, their_types[name], their_names, field["type"], our_names)
            if conversion:
                conversions[name] = conversion
        elif "default" not in field:
            raise _refused(f"lacks {_short_name(wanted)}.{name}")
    if not conversions:
        return None

    def convert_record(fields: dict[str, Any] | None) -> dict[str, Any] | None:
        if not fields:
            return fields
        return fields | {name: convert(fields[name]) for name, convert in conversions.items()}

    return convert_record


def _scaling(field: str, units: set[str | None]) -> Convert | None:
    """What brings one timestamp to milliseconds, or None if it is in them already.

    `units` are the logical types that the writer allows it. There must be at most one, and not a local time.
    """
    if any(unit and unit.startswith("local-") for unit in units):
        raise InvalidInput(
            "naive-time", f"{field} is a local time with no zone: send timestamp-millis in UTC"
        )
    if len(units) > 1 or not units <= _PER_MILLISECOND.keys():
        raise _refused(f"does not give {field} as one kind of timestamp")
    divisor = _PER_MILLISECOND[units.pop()] if units else 1
    if divisor == 1:
        return None
    return lambda at: at and at // divisor
