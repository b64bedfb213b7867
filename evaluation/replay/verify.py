"""Comparing a replay with what was published."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec
from sqlalchemy import func, select

from ...schemas.journal import Journalled
from ...schemas.outputs import AlertEvent, Notice, Output, RiskEvent
from ...schemas.record import MINUTE, SECOND
from ...storage import tables
from ...storage.writes import table_for
from ...streams.engine.settings import REVISION
from .lineage import MAX_LINEAGES, Change, follow, lineages, missing_bundles, recorded
from .pool import OnOperationsDone, map_chunks
from .source import ReplaySource

TOLERANCE = 1e-5
IN_FLIGHT = 10 * MINUTE
"""For this long after an entry is journalled, its events may still be on their way to the archive."""
SECOND_LOOK_AFTER_S = 2

ComparedEvent = RiskEvent | AlertEvent | Notice
_COMPARED: dict[Any, type[ComparedEvent]] = {
    tables.pain_risk: RiskEvent,
    tables.surgical_risk: RiskEvent,
    tables.shadow_risk: RiskEvent,
    tables.alerts: AlertEvent,
    tables.notices: Notice,
}


class Mismatch(NamedTuple):
    """An event on which the archive and the replay disagree.

    It is `missing` if only the replay gives it, and `extra` if only the archive has it.
    """

    operation_id: str
    journal_offset: int
    table: str
    event_id: str
    kind: Literal["different", "missing", "extra"]
    detail: str

    def __str__(self) -> str:
        return (
            f"operation {self.operation_id}, journal offset {self.journal_offset}, "
            f"{self.table} event {self.event_id}: {self.detail}"
        )


@dataclass
class Verdict:
    """How a replay compares with what was published, for one operation or summed over many."""

    operations: int = 0
    """Those that were replayed."""
    never_scored: int = 0
    """Operations with nothing published, such as imported ones."""
    compared: int = 0
    pending: int = 0
    """Events that the archive has yet to get, or whose journal entry it has yet to get."""
    kinds: Counter[str] = field(default_factory=Counter)
    first: Mismatch | None = None
    missing_bundles: Counter[str] = field(default_factory=Counter)
    """For each digest, how many operations could not be replayed without it."""
    other_revision: int = 0
    """Operations that another revision of the engine scored."""
    erased: int = 0
    """Operations removed from the archive. A score that had one as a neighbour cannot be made again."""

    @property
    def mismatched(self) -> int:
        return self.kinds.total()

    @property
    def passed(self) -> bool:
        """Whether nothing differed, and no bundle was missing."""
        return not self.mismatched and not self.missing_bundles

    @property
    def verified(self) -> bool:
        """Whether it passed and compared something. Finding no fault in no events shows nothing."""
        return self.passed and self.compared > 0

    def add(self, other: "Verdict") -> None:
        self.operations += other.operations
        self.never_scored += other.never_scored
        self.compared += other.compared
        self.pending += other.pending
        self.other_revision += other.other_revision
        self.kinds += other.kinds
        self.first = self.first or other.first
        self.missing_bundles += other.missing_bundles

    def figures(self) -> dict[str, Any]:
        """The verdict as plain values, ready for JSON."""
        return {
            "verified": self.verified,
            "operations": self.operations,
            "never_scored": self.never_scored,
            "compared": self.compared,
            "mismatched": self.mismatched,
            **{kind: self.kinds[kind] for kind in ("different", "missing", "extra")},
            "pending": self.pending,
            "missing_bundles": dict(self.missing_bundles),
            "other_revision": self.other_revision,
            "erased": self.erased,
            "first_difference": self.first._asdict() if self.first else None,
        }


def verify(
    source: ReplaySource,
    operation_ids: Sequence[str],
    processes: int | None = None,
    progress: OnOperationsDone | None = None,
) -> Verdict:
    """Replay the operations as they were scored, and compare every event with the archive's.

    An operation that fails while its events may still be on their way gets a second look.
    """
    with source.archive.engine.connect() as connection:
        erased = connection.scalar(select(func.count()).select_from(tables.erased))
    total = Verdict(erased=erased or 0)
    doubtful = []
    for verdicts in map_chunks(_Check(source), operation_ids, processes, progress):
        for operation_id, verdict, in_flight in verdicts:
            if in_flight and not verdict.passed:
                doubtful.append(operation_id)
            else:
                total.add(verdict)
    if doubtful:
        # Topics reach the archive apart, so a score may be there before its setup, bundle or graph node.
        time.sleep(SECOND_LOOK_AFTER_S)
        for verdicts in map_chunks(_Check(source.reopened()), doubtful, processes):
            for _, verdict, _ in verdicts:
                total.add(verdict)
    return total


@dataclass
class _Check:
    """A job for `map_chunks` that verifies each operation."""

    source: ReplaySource

    def __call__(self, operation_ids: Sequence[str]) -> list[tuple[str, Verdict, bool]]:
        """Each operation's verdict, and whether its journal is still growing."""
        source = self.source
        recent = round(time.time() * SECOND) - IN_FLIGHT
        # Effects are read before their causes, so that a cause is the less likely to be absent.
        published = self._published(operation_ids)
        changes = recorded(source, operation_ids)
        scored = [key for key in operation_ids if changes[key] or published[key]]
        journals = {journal[0].entry.operation_id: journal for journal in source.archive.journals(scored)}
        missing = {key: missing_bundles(source, changes[key]) for key in journals}
        runnable = [key for key in journals if changes[key] and not missing[key]]
        replayed = follow(source, [(journals[key], next(lineages(changes[key]))) for key in runnable])

        verdicts = []
        for key in operation_ids:
            journal = journals.get(key)
            if journal is None:
                verdict = Verdict(never_scored=0 if key in scored else 1, pending=len(published[key]))
            elif missing[key]:
                verdict = Verdict(missing_bundles=Counter(missing[key]))
            else:
                verdict = _judge(journal, published[key], [replayed.get(key, [])], recent)
                if not verdict.passed and len(changes[key]) > 1:
                    verdict = _judge(journal, published[key], self._branches(journal, changes[key]), recent)
            if any(setup.revision != REVISION for _, setup in changes[key]):
                verdict.other_revision = 1
            in_flight = journal is not None and journal[-1].entry.received_at > recent
            verdicts.append((key, verdict, in_flight))
        return verdicts

    def _published(self, operation_ids: Sequence[str]) -> dict[str, list[ComparedEvent]]:
        """The archive's scores, alerts and notices, by operation. One that has none gives an empty list."""
        published: dict[str, list[ComparedEvent]] = defaultdict(list)
        for table, kind in _COMPARED.items():
            for event in self.source.archive.events(table, kind, operation_ids):
                published[event.operation_id].append(event)
        return published

    def _branches(self, journal: list[Journalled], changes: list[Change]) -> list[list[Output]]:
        """What the journal gives along each of its lineages, up to `MAX_LINEAGES` of them."""
        branches: list[list[Output]] = []
        for lineage in islice(lineages(changes), MAX_LINEAGES):
            branches.extend(follow(self.source, [(journal, lineage)]).values())
        return branches


def _judge(
    journal: list[Journalled], published: list[ComparedEvent], branches: list[list[Output]], recent: int
) -> Verdict:
    """One operation's verdict.

    Each published event must come from some branch, and one branch must have been published whole.
    """
    replays = [
        {event.event_id: event for event in outputs if isinstance(event, ComparedEvent)}
        for outputs in branches
    ]
    comparable = [event for event in published if event.journal_offset <= journal[-1].offset]
    mismatches = []
    for event in comparable:
        mismatch = _unmatched(event, replays)
        if mismatch:
            mismatches.append(mismatch)

    ids = {event.event_id for event in published}
    unpublished = ([event for event in replay.values() if event.event_id not in ids] for replay in replays)
    absent = min(unpublished, key=len)
    lost = list(_overdue(absent, journal, published, recent)) if absent else []
    for event in lost:
        mismatches.append(_mismatch(event, "missing", "the replay gives it, the archive lacks it"))
    return Verdict(
        operations=1,
        compared=len(comparable) + len(lost),
        pending=len(published) - len(comparable) + len(absent) - len(lost),
        kinds=Counter(mismatch.kind for mismatch in mismatches),
        first=min(mismatches, default=None, key=lambda one: (one.journal_offset, one.kind != "different")),
    )


def _unmatched(event: ComparedEvent, replays: list[dict[str, ComparedEvent]]) -> Mismatch | None:
    """How a published event fails to match, or None if some replay gives the same event."""
    twins = [replay[event.event_id] for replay in replays if event.event_id in replay]
    if not twins:
        return _mismatch(event, "extra", "the archive has it, the replay does not give it")
    details = [_contrast(event, twin, "") for twin in twins]
    return _mismatch(event, "different", details[0]) if all(details) else None


def _overdue(
    absent: list[ComparedEvent], journal: list[Journalled], published: list[ComparedEvent], recent: int
) -> Iterator[ComparedEvent]:
    """The absent events that are not coming: those of entries no later than `recent`, and those overtaken.

    A topic keeps an operation's events in order, so none arrives after a later one.
    """
    received = {offset: entry.received_at for offset, entry in journal}
    reached = {table_for(event): event.journal_offset for event in published}
    for event in absent:
        offset = event.journal_offset
        if received[offset] <= recent or offset < reached.get(table_for(event), -1):
            yield event


def _contrast(published: Any, replayed: Any, path: str) -> str:
    """The first field in which they differ, in words; empty if there is none."""
    if published == replayed:
        return ""
    if isinstance(published, float) and isinstance(replayed, float):
        if abs(published - replayed) <= TOLERANCE:
            return ""
    elif isinstance(published, msgspec.Struct):
        details = (
            _contrast(getattr(published, name), getattr(replayed, name), f"{path}.{name}")
            for name in published.__struct_fields__
        )
        return next(filter(None, details), "")
    elif isinstance(published, tuple) and len(published) == len(replayed):
        items = enumerate(zip(published, replayed, strict=True))
        details = (_contrast(item, twin, f"{path}[{index}]") for index, (item, twin) in items)
        return next(filter(None, details), "")
    return f"{path.lstrip('.')} was published as {published}, and replays as {replayed}"


def _mismatch(event: ComparedEvent, kind: Literal["different", "missing", "extra"], detail: str) -> Mismatch:
    return Mismatch(
        operation_id=event.operation_id,
        journal_offset=event.journal_offset,
        table=table_for(event).name,
        event_id=event.event_id,
        kind=kind,
        detail=detail,
    )
