"""One operation, from the archive. The engine folds its vitals and facts, as it did for scoring."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import NamedTuple

import msgspec

from ...evaluation.labels import label
from ...models.manifest import Manifest
from ...schemas.his import HisEvent
from ...schemas.journal import Journalled, standing_events
from ...schemas.outcomes import LabelRule, OutcomeName
from ...schemas.outputs import SEQUENCE_STRIDE, AlertEvent, Neighbour, RiskEvent, SetupEvent
from ...schemas.samples import Values
from ...schemas.timeline import standing
from ...storage import recent, tables
from ...storage.archive import Archive
from ...streams.engine import Engine, EngineSettings, Setup
from ...streams.engine.medians import Times
from ...streams.engine.operation import Operation, Status
from ..display.suite import OperationStatus
from .feed import published

KEPT_FOLDED = 64


class Similar(NamedTuple):
    neighbour: Neighbour
    head: recent.Head | None
    had_outcome: bool | None


class Risk(NamedTuple):
    """One outcome's scores."""

    outcome: str
    scores: list[RiskEvent]
    explained: RiskEvent | None
    """The newest that has a probability."""
    threshold: float | None
    trained_on: str | None
    similar: list[Similar]


@dataclass
class OperationDetail:
    head: recent.Head
    case: OperationStatus
    events: list[HisEvent]
    minutes: Times
    vitals: dict[str, Values]
    risks: list[Risk]
    alerts: list[AlertEvent]


@dataclass
class _Folded:
    engine: Engine
    operation: Operation
    offset: int = -1
    events: list[HisEvent] = field(default_factory=list)

    def take(self, entries: Sequence[Journalled]) -> None:
        """Fold more entries. A rebooking may start the operation afresh, and the page then follows that."""
        operation_id = self.operation.status.operation_id
        for entry in entries:
            self.engine.plan([entry])
            held = self.engine.operations.get(operation_id)
            if held and not held.status.freed:
                self.operation = held


class OperationDetails:
    """Keeps recent operations folded, so that a live page costs only the entries that are new."""

    def __init__(self, archive: Archive) -> None:
        self._archive, self._lock = archive, Lock()
        self._folded: OrderedDict[str, _Folded] = OrderedDict()
        self._manifests: dict[str, Manifest] = {}

    def read(self, operation_id: str) -> OperationDetail | None:
        heads = recent.heads(self._archive, ids=[operation_id])
        setups = self._archive.events(tables.setups, SetupEvent, [operation_id])
        setup = msgspec.json.decode(setups[-1].setup, type=Setup) if setups else None
        case = OperationStatus(operation_id)
        with self._lock:
            if not heads:
                self._folded.pop(operation_id, None)
                return None
            folded = self._fold(operation_id, setup.settings if setup else None)
            operation, monitor = folded.operation, folded.operation.monitor
            monitor.update_medians()
            minutes, vitals = monitor.minutes, dict(zip(monitor.channels, monitor.medians.T, strict=True))
            events = standing(folded.events)
            case.place(
                (folded.offset + 1) * SEQUENCE_STRIDE - 1, operation.phase, operation.timeline.location
            )
        case.procedure, case.data_at = heads[0].procedure, heads[0].last_at
        outputs = published(self._archive, [operation_id])
        for event in outputs:
            case.update(event)
        ordered = [series for series in (case.pain, *case.surgical) if series]
        scores = [event for event in outputs if isinstance(event, RiskEvent)]
        risks = [self._risk([s for s in scores if s.outcome == o.newest.outcome], setup) for o in ordered]
        alerts = [event for event in outputs if isinstance(event, AlertEvent)]
        return OperationDetail(heads[0], case, events, minutes, vitals, risks, alerts)

    def _fold(self, operation_id: str, settings: EngineSettings | None) -> _Folded:
        folded = self._folded.pop(operation_id, None)
        if folded is None:
            # The engine lets go of an operation when it closes. Holding our own keeps what it had by then.
            folded = _Folded(Engine([], settings=settings), Operation(Status(operation_id)))
            folded.engine.operations[operation_id] = folded.operation
        if entries := list(recent.entries_after(self._archive, {operation_id: folded.offset})):
            folded.take(entries)
            folded.events += (fact.event for _, entry in entries for fact in entry.facts)
            folded.offset = entries[-1].offset
        self._folded[operation_id] = folded
        if len(self._folded) > KEPT_FOLDED:
            self._folded.popitem(last=False)
        return folded

    def _risk(self, scores: list[RiskEvent], setup: Setup | None) -> Risk:
        newest, outcome = scores[-1], scores[-1].outcome
        explained = next((score for score in reversed(scores) if score.probability is not None), None)
        manifest = self._manifest(newest.bundle)
        threshold = None
        if manifest and setup and newest.bundle in setup.models:
            threshold = setup.policy.levels(outcome, manifest.threshold).threshold
        rule = msgspec.convert(manifest.label if manifest else {}, LabelRule)
        similar = self._fared(explained.similar, outcome, rule) if explained else []
        return Risk(outcome, scores, explained, threshold, manifest.trained_on if manifest else None, similar)

    def _manifest(self, digest: str) -> Manifest | None:
        if digest not in self._manifests and (bundle := self._archive.bundle(digest)):
            self._manifests[digest] = bundle.manifest
        return self._manifests.get(digest)

    def _fared(self, neighbours: Sequence[Neighbour], outcome: OutcomeName, rule: LabelRule) -> list[Similar]:
        """The graph holds no outcome for this site's own operations, but the archive may."""
        ids = [neighbour.operation_id for neighbour in neighbours if neighbour.operation_id]
        heads = {head.operation_id: head for head in recent.heads(self._archive, ids=ids)}
        labels = {}
        for journal in self._archive.journals(list(heads), facts_only=True):
            key = journal[0].entry.operation_id
            labels[key] = label(outcome, standing_events(journal), heads[key].began_at, rule)
        return [
            Similar(n, heads.get(n.operation_id or ""), labels.get(n.operation_id or "", n.had_outcome))
            for n in neighbours
        ]
