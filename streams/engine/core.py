"""The engine: folds journal entries into operations, scores all that are due in one batch, applies alerts."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ...models.model import Model, Prediction
from ...schemas.journal import JournalEntry, Journalled
from ...schemas.kinds import kind_of
from ...schemas.outputs import GraphNode, Output, RiskEvent, event_id
from ...schemas.record import InvalidInput
from .entry_processor import Changed, Due, EntryProcessor, Planned
from .operation import Operation, Status
from .policy import AlertPolicy, Levels
from .settings import REVISION, EngineSettings, Setup

PROBABILITY_DIGITS = 6


class Engine:
    """The same entries give the same events, however they are batched and whatever runs beside them.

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
        """`revision` only names the setup. A replay gives the recorded one, to change as workers did."""
        self.settings = settings or EngineSettings()
        self.models = (*models, *shadows)
        self.operations: dict[str, Operation] = {}
        policy = policy or AlertPolicy()
        self._rules: dict[str, Levels] = {
            model.identity.outcome: policy.levels(model.identity.outcome, model.identity.threshold)
            for model in models
        }
        live, self._shadows = (tuple(sorted(m.identity.digest for m in group)) for group in (models, shadows))
        if len(self._rules) < len(models) or len({*live, *self._shadows}) < len(self.models):
            raise InvalidInput(
                "bad-bundle", "an outcome can have one live bundle, named once: run the others as shadows"
            )
        self.setup = Setup(live, self._shadows, self.settings, policy, revision)
        self._setup_json = msgspec.json.encode(self.setup, order="deterministic").decode()
        self._setup_id = event_id(self._setup_json)

    def fold(self, entries: Iterable[Journalled]) -> list[Output]:
        return list(self.carry_out(self.plan(entries)))

    def plan(self, entries: Iterable[Journalled]) -> list[Planned]:
        """The first half of `fold`: apply the entries, and list the scores and alert checks that are due."""
        plan: list[Planned] = []
        for offset, entry in entries:
            operation = self.operations.get(entry.operation_id)
            if operation is None:
                if not _opens_an_operation(entry):
                    continue
                operation = self.operations[entry.operation_id] = Operation(Status(entry.operation_id))
                operation.status.heard_at = entry.received_at
            if offset > operation.status.offset:
                operation.status.offset = offset
                self._apply(EntryProcessor(operation, offset, entry, self.models, self.settings, plan))
        return plan

    def clock_due_at(self, operation: Operation) -> int:
        """The wall-clock time from which a clock entry would change something."""
        return min(operation.silent_at(self.settings), operation.idle_at(self.settings))

    def _apply(self, processor: EntryProcessor) -> None:
        status = processor.status
        if status.cancelled and processor.operation.goes_ahead_with([f.event for f in processor.entry.facts]):
            status.freed = status.cancelled = False
        if status.freed:
            self._apply_to_marker(processor)
            return
        if status.setup_id != self._setup_id:
            processor.adopt(self._setup_id, self._setup_json, self._shadows)
        processor.take()
        if status.freed:
            self.operations[status.operation_id] = processor.operation.marker(processor.entry.received_at)

    def _apply_to_marker(self, processor: EntryProcessor) -> None:
        entry = processor.entry
        if not entry.is_clock:
            processor.take_after_close()
        elif entry.received_at >= processor.operation.idle_at(self.settings):
            del self.operations[entry.operation_id]

    def carry_out(self, plan: list[Planned]) -> Iterator[Output]:
        """The second half: score in one batch for each bundle, then apply the alert policy in order."""
        scorable = [step for step in plan if isinstance(step, Due) and step.view.reason is None]
        predictions = {
            model.identity.digest: iter(model.predict(batch))
            for model in self.models
            if (batch := [due.view.inputs for due in scorable if due.model is model])
        }
        for step in plan:
            if isinstance(step, Due):
                digest = step.model.identity.digest
                prediction = None if step.view.reason else next(predictions[digest])
                score = self._risk_event(step, prediction)
                yield score
                if prediction and prediction.embedding:
                    where = event_id("node", score.event_id), score.operation_id, score.journal_offset
                    yield GraphNode(*where, digest, prediction.embedding, step.view.inputs.patient_id)
                if not score.shadow:
                    yield from step.alerts.on_score(step.now, score, self._rules[score.outcome])
            elif isinstance(step, Changed):
                yield from step.alerts.on_change(step.now, self._rules)
            else:
                yield step

    def _risk_event(self, due: Due, prediction: Prediction | None) -> RiskEvent:
        now, identity = due.now, due.model.identity
        shadow = identity.digest in self._shadows
        event = RiskEvent(
            event_id(
                "shadow" if shadow else "risk",
                now.operation_id,
                identity.digest,
                now.sequence,
                due.trigger,
                now.at,
            ),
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


def _opens_an_operation(entry: JournalEntry) -> bool:
    """Whether an entry for an operation that the engine does not hold is a reason to hold it."""
    if entry.samples is not None:
        return True
    events = [fact.event for fact in entry.facts]
    if entry.serial:  # a sender's withdrawal may outrun its original, but one from matching never does
        events = [event for event in events if not event.withdrawal]
    return any(not kind_of(event).follow_up for event in events)
