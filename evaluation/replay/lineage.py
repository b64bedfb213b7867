"""Running journals under the setups that scored them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from operator import attrgetter
from typing import NamedTuple

import msgspec

from ...schemas.journal import Journalled
from ...schemas.outputs import Output, SetupEvent
from ...schemas.record import NEVER
from ...storage import tables
from ...streams.engine import Setup
from ...streams.engine.operation import Operation
from .source import MissingBundle, ReplaySource

MAX_LINEAGES = 256


class Change(NamedTuple):
    """From this journal offset on, this setup scores."""

    offset: int
    setup: Setup


Lineage = Sequence[Change]


def recorded(source: ReplaySource, operation_ids: Sequence[str]) -> dict[str, list[Change]]:
    """The changes of setup that are on record for each operation, in order of offset.

    An operation that no worker has scored has none.
    """
    changes: dict[str, list[Change]] = {operation_id: [] for operation_id in operation_ids}
    for event in source.archive.events(tables.setups, SetupEvent, operation_ids):
        setup = msgspec.json.decode(event.setup, type=Setup)
        changes[event.operation_id].append(Change(event.journal_offset, setup))
    return changes


def missing_bundles(source: ReplaySource, changes: Sequence[Change]) -> set[str]:
    """The digests of the bundles that these changes name, and that the source cannot find."""
    missing = set()
    for digest in {digest for _, setup in changes for digest in (*setup.models, *setup.shadows)}:
        try:
            source.model(digest)
        except MissingBundle:
            missing.add(digest)
    return missing


def lineages(changes: Sequence[Change]) -> Iterator[Lineage]:
    """The courses that workers may have taken through these changes, the fullest first.

    A worker that crashes has published past its last checkpoint. Its successor starts from the checkpoint,
    perhaps under another setup, so a setup may have run on past the next one or have been a dead end.
    """
    for length in range(len(changes), 0, -1):
        for lineage in combinations(changes, length):
            rising = all(one.offset < other.offset for one, other in pairwise(lineage))
            if rising and lineage[0].offset == changes[0].offset:
                yield lineage


def follow(
    source: ReplaySource, runs: Sequence[tuple[Sequence[Journalled], Lineage]]
) -> dict[str, list[Output]]:
    """What each operation's journal gives along its lineage. Those under one setup are scored together."""
    outputs: dict[str, list[Output]] = {journal[0].entry.operation_id: [] for journal, _ in runs}
    operations: dict[str, Operation] = {}
    for stage in range(max((len(lineage) for _, lineage in runs), default=0)):
        batches: dict[bytes, tuple[Setup, list[Journalled]]] = {}
        for journal, lineage in runs:
            if stage < len(lineage):
                setup = lineage[stage].setup
                _, entries = batches.setdefault(msgspec.json.encode(setup), (setup, []))
                entries.extend(_entries_in_stage(journal, lineage, stage))
        for setup, entries in batches.values():
            engine = source.engine(setup)
            engine.operations = operations
            for output in engine.fold(entries):
                outputs[output.operation_id].append(output)
    return outputs


def _entries_in_stage(journal: Sequence[Journalled], lineage: Lineage, stage: int) -> Sequence[Journalled]:
    """The part of a journal from one change of setup up to the next."""
    end = lineage[stage + 1].offset if stage + 1 < len(lineage) else NEVER
    first = bisect_left(journal, lineage[stage].offset, key=attrgetter("offset"))
    last = bisect_left(journal, end, key=attrgetter("offset"))
    return journal[first:last]
