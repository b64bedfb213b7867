"""The sequencer's side of matching: packing what it forwards into records of a safe size."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import msgspec
import numpy as np

from ...schemas.journal import Fact
from ...schemas.record import NEVER
from ...schemas.samples import Block
from ...schemas.unmatched import Pack, Source, Unmatched

SLICE_SAMPLES = 3_000
MAX_RECORD_BYTES = 500_000

Sourced = tuple[Source, Block]
"""One source's samples, in time order."""


def forwarded(
    topic: str, facts: Sequence[Fact], sourced: Sequence[Sourced], now: int, graph_version: int
) -> Iterator[Unmatched]:
    """The records that take these facts and samples to the matcher.

    Facts go first: the more of the chart is known, the fewer samples have to be moved later.
    """
    parts: list[Fact | Pack] = []
    size = 0

    def record() -> Unmatched:
        its_facts = tuple(part for part in parts if isinstance(part, Fact))
        its_packs = tuple(part for part in parts if isinstance(part, Pack))
        return Unmatched(now, its_facts, its_packs, graph_version)

    groups: list[Sequence[Fact | Pack]] = [facts, *_slices(topic, sourced)]
    for group in groups:
        sizes = [len(msgspec.msgpack.encode(part)) for part in group]
        for i, part in enumerate(group):
            # A group starts a new record unless all of it fits in this one.
            needed = sum(sizes) if i == 0 else sizes[i]
            if parts and size + needed > MAX_RECORD_BYTES:
                yield record()
                parts = []
                size = 0
            parts.append(part)
            size += sizes[i]
    if parts:
        yield record()


def _slices(topic: str, sourced: Sequence[Sourced]) -> Iterator[list[Pack]]:
    """The samples in slices of about `SLICE_SAMPLES`, oldest first.

    They are cut by time, not by source, so that two devices on one patient stay in step.
    """
    if not sourced:
        return
    times = np.sort(np.concatenate([block.rows["at"] for _, block in sourced]))
    starts = times[::SLICE_SAMPLES].tolist()
    for start, end in pairwise([*starts, NEVER]):
        yield [
            Pack(source, samples)
            for source, block in sourced
            for samples in block.between(start, end).split(topic)
        ]
