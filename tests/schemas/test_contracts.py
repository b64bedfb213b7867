"""The .avsc files: in step with the records, and fully compatible with every released version."""

import json
from itertools import permutations

import avro.schema
import pytest
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType

from periop.schemas import his, wire
from periop.schemas.avsc import CONTRACTS, FOLDER, avro_schema, current_file
from periop.schemas.writers import resolution_for
from support.writing import Written

RELEASED = {
    "AlertEvent.v1": "54cbfd5daaa74266",
    "BundleCopy.v1": "c6200bdc9d5266a5",
    "GraphNode.v1": "c4c1aa04e1f0b640",
    "HisEvent.v1": "c572b59dfc1c8e9e",
    "Notice.v1": "91e638ce2bd65397",
    "RiskEvent.v1": "5c26250a6ecc11da",
    "SetupEvent.v1": "4a8d72c5ac3ad942",
    "VitalsSample.v1": "c9d4d1d1173a3449",
}
"""Each file's fingerprint. Archives hold these for years: add a line, never change one."""

kinds = pytest.mark.parametrize("kind", CONTRACTS, ids=lambda kind: kind.__name__)


def incompatibilities(texts):
    """As Apache Avro's own checker finds them, for each pair in both directions."""
    results = (
        ReaderWriterCompatibilityChecker().get_compatibility(*pair)
        for pair in permutations(map(avro.schema.parse, texts), 2)
    )
    return [r.messages for r in results if r.compatibility is not SchemaCompatibilityType.compatible]


def nodes(schema):
    if isinstance(schema, dict):
        yield schema
    if isinstance(schema, dict | list):
        for child in schema.values() if isinstance(schema, dict) else schema:
            yield from nodes(child)


@kinds
def test_the_file_is_in_step_with_the_record(kind):
    assert json.loads(current_file(kind).read_text()) == avro_schema(kind), (
        "run python -m periop.schemas.avsc"
    )


def test_no_released_file_has_changed_or_gone():
    parsed = {file.stem: avro.schema.parse(file.read_text()) for file in FOLDER.glob("*.avsc")}
    assert {name: schema.fingerprint("CRC-64-AVRO").hex() for name, schema in parsed.items()} == RELEASED


@kinds
def test_every_version_reads_every_other_and_keeps_its_units(kind):
    texts = [(FOLDER / f"{kind.__name__}.v{n}.avsc").read_text() for n in range(1, CONTRACTS[kind] + 1)]
    assert incompatibilities([*texts, json.dumps(avro_schema(kind))]) == []
    assert [resolution_for(text).convert for text in texts] == [None] * len(texts)


@pytest.mark.parametrize(("field", "fits"), [({"default": 0}, True), ({}, False)])
def test_the_check_tells_a_safe_change_from_a_breaking_one(field, fits):
    changed = avro_schema(his.HisEvent)
    changed["fields"].append({"name": "new", "type": "long", **field})
    assert (incompatibilities([current_file(his.HisEvent).read_text(), json.dumps(changed)]) == []) == fits


@kinds
def test_every_enum_has_its_own_default(kind):
    for enum in (node for node in nodes(avro_schema(kind)) if node.get("type") == "enum"):
        assert enum["default"] == "UNKNOWN" in enum["symbols"]


def test_a_later_symbol_reads_as_unknown():
    later = avro_schema(his.HisEvent)
    next(node for node in nodes(later) if node.get("name") == "Sex")["symbols"].insert(0, "WITHHELD")
    written = Written(later)
    message = written.message({"event_id": "e", "occurred_at": 1, "patient": {"sex": "WITHHELD"}})
    assert wire.decode(message, his.HisEvent, written).patient.sex is his.Sex.UNKNOWN
