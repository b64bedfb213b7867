"""The engine: folds journal entries into operations, scores all that are due in one batch, applies alerts."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ...models.model import Model, Prediction
from ...schemas.journal import JournalEntry, Journalled
from ...schemas.kinds import kind_of
from ...schemas.outputs import GraphNode, Output, RiskEvent, Unused, event_id
from ...schemas.record import InvalidInput
from .entry_processor import AlertCheck, Due, EntryProcessor, Planned
from .operation import Operation, Status
from .policy import AlertPolicy, Levels
from .settings import REVISION, EngineSettings, Setup

PROBABILITY_DIGITS = 6


class Engine:
    """Turns journal entries into risk events, alerts and notices, under one setup.

    The same entries give the same events, however they are batched and whatever runs beside them.
    `operations` is all of its state. To change bundles or policy, hand it to another engine.
    """

    def __init__(
        self,
        models: Sequence[Model],
        shadows: Sequence[Model] = (),
        settings: EngineSettings | None = None,
        policy: AlertPolicy | None = None,
        revision: int = REVISION,
    ) -> None:
        """Score with `models`, at most one for each outcome, and with `shadows`, which raise no alerts.

        `revision` only names the setup. A replay gives the recorded one, to change over as the workers did.
        """
        self.settings = settings or EngineSettings()
        self.models = (*models, *shadows)
        self.operations: dict[str, Operation] = {}
        policy = policy or AlertPolicy()
        self._rules: dict[str, Levels] = {
            model.identity.outcome: policy.levels(model.identity.outcome, model.identity.threshold)
            for model in models
        }
        live = _sorted_digests(models)
        self._shadows = _sorted_digests(shadows)
        outcome_repeated = len(self._rules) < len(models)
        bundle_repeated = len({*live, *self._shadows}) < len(self.models)
        if outcome_repeated or bundle_repeated:
            raise InvalidInput(
                "bad-bundle", "an outcome can have one live bundle, named once: run the others as shadows"
            )
        self.setup = Setup(
            models=live, shadows=self._shadows, settings=self.settings, policy=policy, revision=revision
        )
        self._setup_json = msgspec.json.encode(self.setup, order="deterministic").decode()
        self._setup_id = event_id(self._setup_json)

    def fold(self, entries: Iterable[Journalled]) -> list[Output]:
        """Apply the entries, and return all that they give rise to. One already applied is skipped."""
        return list(self.carry_out(self.plan(entries)))

    def plan(self, entries: Iterable[Journalled]) -> list[Planned]:
        """The first half of `fold`: apply the entries, and list the scores and alert checks that are due."""
        plan: list[Planned] = []
        for offset, entry in entries:
            operation = self.operations.get(entry.operation_id)
            if operation is None:
                if not _opens_an_operation(entry):
                    continue
                operation = Operation(Status(entry.operation_id, heard_at=entry.received_at))
                self.operations[entry.operation_id] = operation
            if offset > operation.status.offset:
                operation.status.offset = offset
                self._apply(EntryProcessor(operation, offset, entry, self.models, self.settings, plan))
        return plan

    def clock_due_at(self, operation: Operation) -> int:
        """The wall-clock time from which a clock entry would change something."""
        return min(operation.silent_at(self.settings), operation.idle_at(self.settings))

    def _apply(self, processor: EntryProcessor) -> None:
        """Apply one entry, first reviving its operation or changing its setup if need be."""
        operation = processor.operation
        status = processor.status
        if status.cancelled and operation.goes_ahead_with([fact.event for fact in processor.entry.facts]):
            status.freed = False
            status.cancelled = False
        if status.freed:
            self._apply_to_marker(processor)
            return
        if status.setup_id != self._setup_id:
            processor.adopt_setup(self._setup_id, self._setup_json, self._shadows)
        processor.apply()
        if status.freed:
            self.operations[status.operation_id] = operation.marker(processor.entry.received_at)

    def _apply_to_marker(self, processor: EntryProcessor) -> None:
        """Turn input away from a freed operation, or forget the marker once its time is up.

        A cancelled operation goes on taking input, but is not scored.
        """
        entry = processor.entry
        if entry.is_clock:
            if entry.received_at >= processor.operation.idle_at(self.settings):
                del self.operations[entry.operation_id]
        elif processor.status.cancelled:
            processor.models = ()
            processor.apply()
        else:
            processor.status.heard_at = entry.received_at
            processor.refuse(Unused.AFTER_CLOSE)

    def carry_out(self, plan: list[Planned]) -> Iterator[Output]:
        """The second half of `fold`: score in one batch for each bundle, then apply alert rules in order."""
        scorable = [step for step in plan if isinstance(step, Due) and step.view.reason is None]
        predictions: dict[str, Iterator[Prediction]] = {}
        for model in self.models:
            batch = [due.view.inputs for due in scorable if due.model is model]
            if batch:
                predictions[model.identity.digest] = iter(model.predict(batch))

        for step in plan:
            if isinstance(step, Due):
                prediction = None if step.view.reason else next(predictions[step.model.identity.digest])
                score = self._risk_event(step, prediction)
                yield score
                if prediction and prediction.embedding:
                    yield _graph_node(score, prediction.embedding, step.view.inputs.patient_id)
                if not score.shadow:
                    yield from step.alerts.on_score(step.now, score, self._rules[score.outcome])
            elif isinstance(step, AlertCheck):
                yield from step.alerts.on_change(step.now, self._rules)
            else:
                yield step

    def _risk_event(self, due: Due, prediction: Prediction | None) -> RiskEvent:
        """The event for a score that was due. Without a prediction, it has a reason and no probability."""
        now = due.now
        identity = due.model.identity
        shadow = identity.digest in self._shadows
        kind = "shadow" if shadow else "risk"
        event = RiskEvent(
            event_id(kind, now.operation_id, identity.digest, now.sequence, due.trigger, now.at),
            now.operation_id,
            now.sequence,
            now.at,
            identity.outcome,
            identity.digest,
            identity.method,
            identity.provenance,
            due.trigger,
            now.phase,
            reason=due.view.reason,
            location=now.location,
            missing=due.view.missing,
            stale=due.view.stale,
            shadow=shadow,
        )
        if prediction is None:
            return event
        return msgspec.structs.replace(
            event,
            probability=round(prediction.probability, PROBABILITY_DIGITS),
            graph_version=prediction.graph_version,
            neighbours=prediction.neighbours,
            similar=prediction.similar,
            attention=prediction.attention,
            factors=prediction.factors,
        )


def _sorted_digests(models: Iterable[Model]) -> tuple[str, ...]:
    return tuple(sorted(model.identity.digest for model in models))


def _graph_node(score: RiskEvent, embedding: bytes, patient_id: str | None) -> GraphNode:
    """The node that an operation's last score adds to its bundle's patient graph."""
    return GraphNode(
        event_id=event_id("node", score.event_id),
        operation_id=score.operation_id,
        journal_offset=score.journal_offset,
        bundle=score.bundle,
        embedding=embedding,
        patient_id=patient_id,
    )


def _opens_an_operation(entry: JournalEntry) -> bool:
    """Whether an entry for an operation that the engine does not hold is a reason to hold it."""
    if entry.samples is not None:
        return True
    events = [fact.event for fact in entry.facts]
    if entry.serial:  # a sender's withdrawal may outrun its original, but one from matching never does
        events = [event for event in events if not event.withdrawal]
    return any(not kind_of(event).follow_up for event in events)
