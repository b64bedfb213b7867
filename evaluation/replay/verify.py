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
        return not self.mismatched and not self.missing_bundles

    @property
    def verified(self) -> bool:
        """Finding no fault shows nothing unless something was compared."""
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
    with source.archive.engine.connect() as connection:
        total = Verdict(erased=connection.scalar(select(func.count()).select_from(tables.erased)) or 0)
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
    source: ReplaySource

    def __call__(self, operation_ids: Sequence[str]) -> list[tuple[str, Verdict, bool]]:
        """Each operation's verdict, and whether its journal is still growing."""
        source, recent = self.source, round(time.time() * SECOND) - IN_FLIGHT
        # Effects are read before their causes, so that a cause is the less likely to be absent.
        published: dict[str, list[ComparedEvent]] = defaultdict(list)
        for table, kind in _COMPARED.items():
            for event in source.archive.events(table, kind, operation_ids):
                published[event.operation_id].append(event)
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
                verdict = Verdict(never_scored=int(key not in scored), pending=len(published[key]))
            elif missing[key]:
                verdict = Verdict(missing_bundles=Counter(missing[key]))
            else:
                verdict = _judge(journal, published[key], [replayed.get(key, [])], recent)
                if not verdict.passed and len(changes[key]) > 1:
                    verdict = _judge(journal, published[key], self._branches(journal, changes[key]), recent)
            verdict.other_revision = int(any(setup.revision != REVISION for _, setup in changes[key]))
            verdicts.append((key, verdict, journal is not None and journal[-1].entry.received_at > recent))
        return verdicts

    def _branches(self, journal: list[Journalled], changes: list[Change]) -> list[list[Output]]:
        courses = islice(lineages(changes), MAX_LINEAGES)
        return [
            outputs for course in courses for outputs in follow(self.source, [(journal, course)]).values()
        ]


def _judge(
    journal: list[Journalled], published: list[ComparedEvent], branches: list[list[Output]], recent: int
) -> Verdict:
    """Each published event must come from some branch, and one branch must have been published whole."""
    replays = [{e.event_id: e for e in outputs if isinstance(e, ComparedEvent)} for outputs in branches]
    comparable = [event for event in published if event.journal_offset <= journal[-1].offset]
    differences = [found for event in comparable if (found := _unmatched(event, replays))]

    ids = {event.event_id for event in published}
    absent = min(([e for e in replay.values() if e.event_id not in ids] for replay in replays), key=len)
    lost = list(_overdue(absent, journal, published, recent)) if absent else []
    differences += (
        _difference(event, "missing", "the replay gives it, the archive lacks it") for event in lost
    )
    return Verdict(
        operations=1,
        compared=len(comparable) + len(lost),
        pending=len(published) - len(comparable) + len(absent) - len(lost),
        kinds=Counter(difference.kind for difference in differences),
        first=min(differences, default=None, key=lambda d: (d.journal_offset, d.kind != "different")),
    )


def _unmatched(event: ComparedEvent, replays: list[dict[str, ComparedEvent]]) -> Mismatch | None:
    twins = [replay[event.event_id] for replay in replays if event.event_id in replay]
    if not twins:
        return _difference(event, "extra", "the archive has it, the replay does not give it")
    details = [_contrast(event, twin, "") for twin in twins]
    return _difference(event, "different", details[0]) if all(details) else None


def _overdue(
    absent: list[ComparedEvent], journal: list[Journalled], published: list[ComparedEvent], recent: int
) -> Iterator[ComparedEvent]:
    """A topic keeps an operation's events in order, so one that a later one has overtaken is not coming."""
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
        pairs = ((getattr(published, n), getattr(replayed, n), n) for n in published.__struct_fields__)
        return next(filter(None, (_contrast(a, b, f"{path}.{name}") for a, b, name in pairs)), "")
    elif isinstance(published, tuple) and len(published) == len(replayed):
        items = enumerate(zip(published, replayed, strict=True))
        return next(filter(None, (_contrast(a, b, f"{path}[{i}]") for i, (a, b) in items)), "")
    return f"{path.lstrip('.')} was published as {published}, and replays as {replayed}"


def _difference(
    event: ComparedEvent, kind: Literal["different", "missing", "extra"], detail: str
) -> Mismatch:
    table = table_for(event).name
    return Mismatch(event.operation_id, event.journal_offset, table, event.event_id, kind, detail)
