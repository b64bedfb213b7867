import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from periop.schemas import wire
from periop.schemas.columns import column_types, decode_columns
from periop.schemas.his import HisEvent
from periop.schemas.vitals import VitalsSample

texts, numbers = st.none() | st.text(max_size=9), st.floats(width=32, allow_nan=False)
samples = st.builds(
    VitalsSample,
    st.integers(-(2**63), 2**63 - 1),
    texts,
    location=texts,
    heart_rate=st.none() | numbers,
    other=st.none() | st.dictionaries(st.text(max_size=3), numbers, max_size=3),
)


def as_samples(columns):
    return msgspec.convert(columns.to_pylist(maps_as_pydicts="strict"), list[VitalsSample])


@given(st.lists(samples, min_size=1, max_size=5))
def test_columns_hold_what_was_sent(sent):
    columns = decode_columns([wire.encode(sample) for sample in sent], VitalsSample)
    assert as_samples(columns) == sent
    assert columns.schema == column_types(VitalsSample)


@settings(max_examples=500)
@given(samples, st.integers(0, 60), st.integers(0, 3), st.binary(max_size=10))
def test_a_damaged_message_is_declined_or_read_as_fastavro_reads_it(sample, at, cut, patch):
    sound = wire.encode(sample)
    messages = [sound, sound[:at] + patch + sound[at + cut :], sound]
    if (columns := decode_columns(messages, VitalsSample)) is not None:
        assert repr(as_samples(columns)) == repr([wire.decode(m, VitalsSample) for m in messages])


def test_another_kind_of_record_is_declined():
    assert decode_columns([wire.encode(HisEvent("e", 0))], VitalsSample) is None
