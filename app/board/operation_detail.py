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
"""How many operations stay folded. The one that was viewed longest ago goes first."""


class SimilarOperation(NamedTuple):
    """A neighbour that a score names, with what the archive knows of it."""

    neighbour: Neighbour
    head: recent.JournalHead | None
    """None for one that is not in the archive."""
    had_outcome: bool | None


class OutcomeRisk(NamedTuple):
    """One outcome's scores, and what the page shows to explain them."""

    outcome: str
    scores: list[RiskEvent]
    explained: RiskEvent | None
    """The newest that has a probability."""
    threshold: float | None
    trained_on: str | None
    similar: list[SimilarOperation]


@dataclass
class OperationDetail:
    """All that an operation's page shows."""

    head: recent.JournalHead
    status: OperationStatus
    events: list[HisEvent]
    minutes: Times
    vitals: dict[str, Values]
    """Each channel's median in each of `minutes`. NaN where it had no reading."""
    risks: list[OutcomeRisk]
    alerts: list[AlertEvent]


@dataclass
class _Folded:
    """An operation with an engine of its own, which has folded its journal up to `offset`."""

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
        self._archive = archive
        self._lock = Lock()
        self._folded: OrderedDict[str, _Folded] = OrderedDict()
        self._manifests: dict[str, Manifest] = {}

    def read(self, operation_id: str) -> OperationDetail | None:
        """The operation as the archive has it now, or None if it is not there. Any thread may call this."""
        heads = recent.heads(self._archive, ids=[operation_id])
        setups = self._archive.events(tables.setups, SetupEvent, [operation_id])
        setup = msgspec.json.decode(setups[-1].setup, type=Setup) if setups else None
        status = OperationStatus(operation_id)
        with self._lock:
            if not heads:
                self._folded.pop(operation_id, None)
                return None
            folded = self._fold(operation_id, setup.settings if setup else None)
            operation = folded.operation
            monitor = operation.monitor
            monitor.update_medians()
            minutes = monitor.minutes
            vitals = dict(zip(monitor.channels, monitor.medians.T, strict=True))
            events = standing(folded.events)
            last_sequence = (folded.offset + 1) * SEQUENCE_STRIDE - 1
            status.place(last_sequence, operation.phase, operation.timeline.location)
        head = heads[0]
        status.procedure = head.procedure
        status.data_at = head.last_at
        outputs = published(self._archive, [operation_id])
        for event in outputs:
            status.update(event)
        scores = [event for event in outputs if isinstance(event, RiskEvent)]
        return OperationDetail(
            head=head,
            status=status,
            events=events,
            minutes=minutes,
            vitals=vitals,
            risks=self._risks(status, scores, setup),
            alerts=[event for event in outputs if isinstance(event, AlertEvent)],
        )

    def _fold(self, operation_id: str, settings: EngineSettings | None) -> _Folded:
        """Bring the operation up to the end of its archived journal, and keep it for the next visit."""
        folded = self._folded.pop(operation_id, None)
        if folded is None:
            # The engine lets go of an operation when it closes. Holding our own keeps what it had by then.
            folded = _Folded(Engine([], settings=settings), Operation(Status(operation_id)))
            folded.engine.operations[operation_id] = folded.operation
        entries = list(recent.entries_after(self._archive, {operation_id: folded.offset}))
        if entries:
            folded.take(entries)
            folded.events += (fact.event for _, entry in entries for fact in entry.facts)
            folded.offset = entries[-1].offset
        self._folded[operation_id] = folded
        if len(self._folded) > KEPT_FOLDED:
            self._folded.popitem(last=False)
        return folded

    def _risks(
        self, status: OperationStatus, scores: Sequence[RiskEvent], setup: Setup | None
    ) -> list[OutcomeRisk]:
        """The scores by outcome, in the order of the operation's tile: pain, and then the surgical risks."""
        outcomes = [series.newest.outcome for series in (status.pain, *status.surgical) if series]
        return [
            self._risk([score for score in scores if score.outcome == outcome], setup) for outcome in outcomes
        ]

    def _risk(self, scores: list[RiskEvent], setup: Setup | None) -> OutcomeRisk:
        """One outcome's scores, with the alert threshold and the origin of the newest one's bundle."""
        newest = scores[-1]
        outcome = newest.outcome
        explained = next((score for score in reversed(scores) if score.probability is not None), None)
        manifest = self._manifest(newest.bundle)
        threshold = None
        if manifest and setup and newest.bundle in setup.models:
            threshold = setup.policy.levels(outcome, manifest.threshold).threshold
        rule = msgspec.convert(manifest.label if manifest else {}, LabelRule)
        return OutcomeRisk(
            outcome=outcome,
            scores=scores,
            explained=explained,
            threshold=threshold,
            trained_on=manifest.trained_on if manifest else None,
            similar=self._similar_operations(explained.similar, outcome, rule) if explained else [],
        )

    def _manifest(self, digest: str) -> Manifest | None:
        """A bundle's manifest, which is read only once. None while the archive lacks the bundle."""
        if digest not in self._manifests:
            bundle = self._archive.bundle(digest)
            if bundle:
                self._manifests[digest] = bundle.manifest
        return self._manifests.get(digest)

    def _similar_operations(
        self, neighbours: Sequence[Neighbour], outcome: OutcomeName, rule: LabelRule
    ) -> list[SimilarOperation]:
        """Each neighbour, with whether it had the outcome.

        The graph holds no outcome for this site's own operations, but the archive may.
        """
        ids = [neighbour.operation_id for neighbour in neighbours if neighbour.operation_id]
        heads = {head.operation_id: head for head in recent.heads(self._archive, ids=ids)}
        labels = {}
        for journal in self._archive.journals(list(heads), facts_only=True):
            operation_id = journal[0].entry.operation_id
            began_at = heads[operation_id].began_at
            labels[operation_id] = label(outcome, standing_events(journal), began_at, rule)
        similar = []
        for neighbour in neighbours:
            operation_id = neighbour.operation_id or ""
            had_outcome = labels.get(operation_id, neighbour.had_outcome)
            similar.append(SimilarOperation(neighbour, heads.get(operation_id), had_outcome))
        return similar
