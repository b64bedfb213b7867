"""The journal's and the matcher's records: archives hold them for years."""

import json
from base64 import b64decode
from hashlib import sha256

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect
from msgspec.structs import astuple

from periop.schemas import formats, his, internal, wire
from periop.schemas.journal import Fact, JournalEntry
from periop.schemas.record import InvalidInput
from periop.schemas.samples import Samples, Span, row_type
from periop.schemas.unmatched import Pack, Source, Unmatched
from periop.schemas.vitals import VitalsSample
from periop.streams.engine import operation
from periop.streams.matching import core

ROWS = np.array([(60_000, 7, 1, [120, 80, 93, *[np.nan] * 5, 98, 36.5])], row_type(1))
SAMPLES = Samples.of("vitals", ROWS, ("temperature",), Span(60_000, 120_000))
FACT = Fact("his", 2, 9, his.HisEvent.of(his.Milestone(his.Step.IN_ROOM, "OR 1"), "e", 5, operation_id="op"))
ENTRY = JournalEntry("op", 61_000, SAMPLES, (FACT,), 3, 4)
UNMATCHED = Unmatched(61_000, (FACT,), (Pack(Source("OR 1", "p", "d"), SAMPLES),), 3)

STORED = {
    "JOURNAL": (JournalEntry, ["b868b3c0ce096acd"]),
    "UNMATCHED": (Unmatched, ["cdc0edcc304ca10d"]),
    "SNAPSHOT": (operation._SNAPSHOT_DECODER.type, ["adb98a9d31977c1a"]),
    "CHECKPOINT": (core._State, ["423e7e561c3cfb81"]),
    "EXPORT": (his.HisEvent, ["c50512e8df902f9e"]),
}
"""A digest of the fields in each version of a format. Add one, never change one."""
WRITTEN = [
    (
        ENTRY,
        "wXBKAZaib3DN7kiWpnZpdGFsc83qYM3qYMQ8YOoAAAAAAAAHAAAAAAAAAAEAAAAAAPBCAACgQgAAukIAAMB/AADAfwAAwH8A"
        "AMB/AADAfwAAxEIAABJCkat0ZW1wZXJhdHVyZZLN6mDOAAHUwJGUo2hpcwIJ3gAVqGV2ZW50X2lkoWWrb2NjdXJyZWRfYXQF"
        "rG9wZXJhdGlvbl9pZKJvcKpwYXRpZW50X2lkwKtyZWNvcmRlZF9hdMCocmV2aXNpb24Ap3BhdGllbnTAp2Jvb2tpbmfAqmFz"
        "c2Vzc21lbnTAo2xhYsCkZG9zZcClZmx1aWTAqW1pbGVzdG9uZYKkc3RlcKdJTl9ST09NqGxvY2F0aW9upE9SIDGkcGFpbsCo"
        "aWN1X3N0YXnAqWRpc2NoYXJnZcClZGVhdGjAqWZvbGxvd191cMCsY2FuY2VsbGF0aW9uwKVtZXJnZcCqd2l0aGRyYXdhbMAD"
        "BA==",
    ),
    (
        UNMATCHED,
        "wXBVAZTN7kiRlKNoaXMCCd4AFahldmVudF9pZKFlq29jY3VycmVkX2F0BaxvcGVyYXRpb25faWSib3CqcGF0aWVudF9pZMCr"
        "cmVjb3JkZWRfYXTAqHJldmlzaW9uAKdwYXRpZW50wKdib29raW5nwKphc3Nlc3NtZW50wKNsYWLApGRvc2XApWZsdWlkwKlt"
        "aWxlc3RvbmWCpHN0ZXCnSU5fUk9PTahsb2NhdGlvbqRPUiAxpHBhaW7AqGljdV9zdGF5wKlkaXNjaGFyZ2XApWRlYXRowKlm"
        "b2xsb3dfdXDArGNhbmNlbGxhdGlvbsClbWVyZ2XAqndpdGhkcmF3YWzAkZKTpE9SIDGhcKFklqZ2aXRhbHPN6mDN6mDEPGDq"
        "AAAAAAAABwAAAAAAAAABAAAAAADwQgAAoEIAALpCAADAfwAAwH8AAMB/AADAfwAAwH8AAMRCAAASQpGrdGVtcGVyYXR1cmWS"
        "zepgzgAB1MAD",
    ),
]


@pytest.mark.parametrize(("record", "written"), WRITTEN, ids=["entry-1", "unmatched-1"])
def test_what_each_format_wrote_still_reads(record, written):
    assert internal.decode(b64decode(written), type(record)) == record
    assert internal.decode(internal.encode(record), type(record)) == record


def fields_of(node):
    """The names and types of all that a record holds. Fields stored by position have no names."""
    if isinstance(node, inspect.Metadata):
        return fields_of(node.type)
    if isinstance(node, inspect.StructType | inspect.NamedTupleType):
        named = not getattr(node, "array_like", True)
        return [(field.name if named else "", fields_of(field.type)) for field in node.fields]
    if isinstance(node, inspect.EnumType):
        return [symbol.value for symbol in node.cls]
    if isinstance(node, inspect.Type):
        return [type(node).__name__, *map(fields_of, astuple(node))]
    return [*map(fields_of, node)] if isinstance(node, tuple) else node


@pytest.mark.parametrize("name", STORED)
def test_the_fields_change_only_with_the_format(name):
    kind, digests = STORED[name]
    fields = json.dumps(fields_of(inspect.type_info(kind)))
    assert sha256(fields.encode()).hexdigest()[:16] == digests[getattr(formats, name).version - 1]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"", "wrong-record"),
        (b"\xc1pJ", "wrong-record"),
        (wire.encode(VitalsSample(0, "op")), "wrong-record"),
        (internal.encode(UNMATCHED), "wrong-record"),
        (internal.encode(ENTRY)[:-1], "corrupt"),
        (internal.encode(ENTRY) + b"\0", "corrupt"),
        (b"\xc1pJ\1\x97\xa2op\0\xc0\x90\0\0" + b"\x91" * 100_000 + b"\0", "corrupt"),
        (b"\xc1pJ" + bytes([formats.JOURNAL.version + 1]), "unknown-schema"),
    ],
    ids=range(8),
)
def test_anything_else_is_refused_with_its_reason(message, reason):
    with pytest.raises(InvalidInput) as refusal:
        internal.decode(message, JournalEntry)
    assert refusal.value.reason == reason


@settings(max_examples=500)
@given(st.data())
def test_a_damaged_entry_is_refused_or_has_whole_samples(data):
    message = bytearray(internal.encode(ENTRY))
    at = data.draw(st.integers(4, len(message) - 1))
    message[at : at + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    try:
        entry = internal.decode(bytes(message), JournalEntry)
    except InvalidInput as fault:
        assert fault.reason == "corrupt"
    else:
        assert entry.samples is None or len(entry.samples.rows) == entry.samples.count


@pytest.mark.parametrize("column", [None, 0, 9])
def test_samples_have_values_if_any_channel_of_any_row_has_one(column):
    rows = ROWS.repeat(3)
    rows["values"] = np.nan
    if column is not None:
        rows["values"][2, column] = 0
    assert Samples.of("vitals", rows, ("temperature",)).has_values == (column is not None)
