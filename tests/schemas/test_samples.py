"""Blocks of samples keep every reading under its own channel, however they are aligned, joined and split."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from periop.schemas.samples import MAX_PACKED_BYTES, Block

NAMES = st.sampled_from(["heart_rate", "spo2", "etco2", "temperature", "bis"])
READINGS = st.lists(st.tuples(st.integers(0, 99), st.dictionaries(NAMES, st.integers(1, 200))), max_size=5)


def block_of(readings):
    names = dict.fromkeys(name for _, values in readings for name in values)
    columns = {name: [values.get(name, np.nan) for _, values in readings] for name in names}
    return Block.of_columns([at for at, _ in readings], columns)


def readings_of(block):
    columns = block.columns()
    return [
        (at, {name: values[row] for name, values in columns.items() if not np.isnan(values[row])})
        for row, at in enumerate(block.rows["at"].tolist())
    ]


@given(st.lists(READINGS, max_size=4))
def test_joining_keeps_each_reading_under_its_channel(parts):
    joined = Block.joined([block_of(part) for part in parts])
    everything = [reading for part in parts for reading in part]
    assert readings_of(joined) == everything
    assert readings_of(joined.in_time_order().between(20, 70)) == sorted(
        (reading for reading in everything if 20 <= reading[0] < 70), key=lambda reading: reading[0]
    )


@given(READINGS)
def test_aligning_leaves_out_only_the_channels_not_asked_for(readings):
    aligned = block_of(readings).aligned(("temperature", "etco2"))
    assert readings_of(aligned) == [
        (at, {k: v for k, v in values.items() if k != "bis"}) for at, values in readings
    ]


def test_splitting_gives_pieces_that_fit_and_join_up_again():
    block = Block.of_columns(np.arange(9_000), {"bis": np.arange(9_000)})
    pieces = list(block.split("vitals"))
    assert len(pieces) == 3 and all(len(piece.packed) <= MAX_PACKED_BYTES for piece in pieces)
    assert Block.joined([piece.block for piece in pieces]).rows.tobytes() == block.rows.tobytes()
