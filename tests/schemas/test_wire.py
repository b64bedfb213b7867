"""Encoding, other writers' schemas, and the checks on what they decode to."""

import json
import subprocess
import sys
from datetime import date
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from periop.schemas import his, wire
from periop.schemas.avsc import avro_schema
from periop.schemas.checks import checked
from periop.schemas.journal import Fact
from periop.schemas.record import InvalidInput
from periop.schemas.units import ANALYTES
from periop.schemas.vitals import CHANNELS, VitalsSample
from periop.streams.matching.refusals import refused_fact
from support import writing
from support.theatre import KEY, T0
from support.writing import FORGED, Written

longs, texts = st.integers(-(2**63), 2**63 - 1), st.text(max_size=12)
singles, doubles = st.floats(width=32, allow_nan=False), st.floats(allow_nan=False) | st.floats(0, 200)
samples = st.builds(
    VitalsSample,
    longs,
    *[st.none() | texts] * 4,
    *[st.none() | singles] * len(CHANNELS),
    st.none() | st.dictionaries(texts, singles, max_size=3),
)
bodies = st.one_of(
    st.builds(his.PatientFacts, doubles, st.sampled_from(his.Sex), st.none() | doubles),
    st.builds(his.Booking, texts, st.tuples(texts), texts, st.none() | longs),
    st.builds(his.Assessment, st.integers(0, 7), measures=st.dictionaries(texts, doubles, max_size=2)),
    *(
        st.builds(his.LabResult, st.just(name), doubles, st.just(a.unit))
        for name, a in [*ANALYTES.items()][:2]
    ),
    st.builds(his.LabResult, texts, doubles, texts),
    st.builds(his.DrugDose, texts | st.just("fentanyl"), doubles, texts | st.just("mcg"), st.none() | texts),
    st.builds(his.Fluid, st.sampled_from(his.FluidKind), doubles),
    st.builds(his.Milestone, st.sampled_from(his.Step), st.none() | texts),
    st.builds(his.PainScore, doubles),
    st.builds(his.PatientMerge, st.just("MRN-2")),
    st.just(his.Withdrawal()),
)
events = st.builds(
    his.HisEvent.of,
    bodies,
    texts | st.just("private:MRN-1"),
    longs | st.integers(0, T0),
    patient_id=st.just("MRN-1"),
    revision=longs | st.just(0),
)


@given(samples | events)
def test_a_record_comes_back_as_it_went(record):
    assert wire.decode_any(wire.encode(record)) == record


@given(samples | events, st.data())
def test_a_message_cut_short_or_with_a_tail_is_refused(record, data):
    message = wire.encode(record)
    for damaged in (message[: data.draw(st.integers(0, len(message) - 1))], message + b"\0"):
        with pytest.raises(InvalidInput):
            wire.decode_any(damaged)


@settings(max_examples=400)
@given(events)
def test_an_event_is_refused_or_loses_its_patient_ids_and_can_be_sent_again(event):
    try:
        standard = checked(event, T0, KEY)
    except InvalidInput:
        return
    assert b"MRN" not in wire.encode(standard)
    assert checked(refused_fact(Fact("his", 0, 0, standard), "", "").record, T0, KEY) == standard


def sample_schema(*more, time="long"):
    fields = [
        {"name": "observed_at", "type": time},
        *({"name": f"f{i}", "type": t} for i, t in enumerate(more)),
    ]
    return {"type": "record", "name": "VitalsSample", "namespace": "theirs", "fields": fields}


def record(name, *types):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": f"f{i}", "type": t} for i, t in enumerate(types)],
    }


@pytest.mark.parametrize(("unit", "scale"), [("millis", 1), ("micros", 10**3), ("nanos", 10**6)])
def test_every_time_is_read_in_the_writers_unit(unit, scale):
    schema = json.loads(
        json.dumps(avro_schema(his.HisEvent)).replace("timestamp-millis", f"timestamp-{unit}")
    )
    written = Written(schema)
    for at in (T0, None):
        event = his.HisEvent.of(his.Booking(scheduled_at=at), "e", T0, recorded_at=at)
        fields = msgspec.to_builtins(event) | {
            "occurred_at": (T0 + 1) * scale - 1,
            "recorded_at": at and at * scale,
        }
        fields["booking"]["scheduled_at"] = at and at * scale
        assert wire.decode_any(written.message(fields), written) == event


def test_a_writer_may_add_drop_and_reorder_fields():
    schema = sample_schema(
        {"type": "int", "logicalType": "date"}, record("Extra", {"type": "map", "values": "long"})
    )
    schema["fields"].insert(0, {"name": "spo2", "type": "int"})
    written = Written(schema)
    message = written.message({"spo2": 97, "observed_at": T0, "f0": date.min, "f1": {"f0": {"a": 1}}})
    assert wire.decode_any(message, written) == VitalsSample(T0, spo2=97)


def nested(depth):
    return {"type": "map", "values": nested(depth - 1)} if depth else "long"


def doubling(depth):
    return record(f"R{depth}", doubling(depth - 1), f"R{depth - 1}") if depth else record("R0", "null")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (sample_schema({"type": "array", "items": "null"}), "array of values that take no bytes"),
        (sample_schema({"type": "array", "items": record("Empty")}), "array of values that take no bytes"),
        (
            sample_schema({"type": "array", "items": {"type": "fixed", "name": "F", "size": 0}}),
            "not valid|no bytes",
        ),
        (sample_schema({"type": "map", "values": record("Wide", *["null"] * 99)}), "too many values"),
        (sample_schema(doubling(14)), "too many values"),
        (sample_schema(["null", "VitalsSample"]), "recursive"),
        (sample_schema(nested(17)), "nests more than 16"),
        (sample_schema() | {"doc": "x" * 300_000}, "over the limit"),
        (sample_schema("nonsense"), "not valid Avro"),
        (sample_schema(time={"type": "long", "logicalType": "local-timestamp-millis"}), "no zone"),
        (sample_schema(time={"type": "int", "logicalType": "date"}), "one kind of timestamp"),
        (record("VitalsSample", "long"), "lacks VitalsSample.observed_at"),
        (record("Invoice", "long"), "Invoice"),
        ("string", "no record"),
    ],
)
def test_a_schema_past_the_limits_is_refused_with_the_cause(schema, cause):
    with pytest.raises(InvalidInput, match=cause):
        Written(schema)


def test_a_field_of_the_wrong_type_is_refused():
    written = Written(sample_schema(time="string"))
    with pytest.raises(InvalidInput, match="does not fit"):
        wire.decode_any(written.message({"observed_at": "noon"}), written)


@pytest.mark.parametrize("kind", ["string", "bytes", {"type": "array", "items": "float"}, nested(1)])
def test_a_forged_length_is_refused(kind):
    written = Written(sample_schema(kind, "long"))
    for length in FORGED[:9]:
        with pytest.raises(InvalidInput):
            wire.decode_any(b"\0\2" + length + b"\2a\2\2\2\2\2", written)


def test_no_damaged_record_crashes_hangs_or_vanishes():
    count = 100_000
    run = subprocess.run(
        [sys.executable, "-m", writing.__name__, str(count)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    fates = json.loads(run.stdout)["fates"]
    assert "LOST" not in fates and sum(fates.values()) == count
    assert min(fates["journalled"], fates["corrupt"]) > count / 50
