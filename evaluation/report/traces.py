"""Scoring archived operations, and keeping only what a report needs of each."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.inputs import Facts, Floats, Inputs
from ...schemas.journal import Journalled
from ...schemas.outputs import MONITOR, AlertEvent, AlertState, RiskEvent
from ...schemas.record import MINUTE
from ...streams.engine import Setup
from ...streams.engine.entry_processor import AlertCheck, Due
from ..drift import input_values
from ..replay.source import ReplaySource
from .sweep import AlertStep, Swept, sweep, sweep_levels

GROUPING_FACTS = ("age_years", "sex", "asa", "urgency", "procedure")


class ScoreHistory(NamedTuple):
    """One bundle's scores over the course of an operation, and the alerts that they would have raised."""

    minutes: NDArray[np.float32]
    """When each score became known, from the operation's start."""
    risks: Floats
    swept: Swept
    monitor_alerts: int


class Trace(NamedTuple):
    """One bundle on one operation, at its last score."""

    probability: float
    facts: Facts
    """Only those in `GROUPING_FACTS`."""
    values: Floats
    """As `drift.input_values` gives them."""
    timeline: ScoreHistory | None = None
    """None for a row of a table."""
    inputs: Inputs | None = None
    """Kept for the few operations that the figures are drawn from."""


def grouping(facts: Facts) -> Facts:
    """The facts that a report's subgroups are made from."""
    return {name: facts[name] for name in GROUPING_FACTS if name in facts}


@dataclass
class Tracing:
    """A job for `map_chunks` that keeps a `Trace` of each operation. Each setup has one bundle."""

    source: ReplaySource
    setups: Sequence[Setup]
    began_at: Mapping[str, int]
    illustrated: Collection[str]

    def __call__(self, operation_ids: Sequence[str]) -> list[dict[str, Trace]]:
        """For each bundle, the traces of the operations that it gave any probability."""
        entries = [entry for journal in self.source.archive.journals(operation_ids) for entry in journal]
        return [self._traces_under(setup, entries) for setup in self.setups]

    def _traces_under(self, setup: Setup, entries: list[Journalled]) -> dict[str, Trace]:
        """Run the entries through one setup's engine, and trace each operation that gets a probability."""
        engine = self.source.engine(setup)
        plan = engine.plan(entries)
        outputs = list(engine.carry_out(plan))

        # With one bundle, the risk events answer the plan's due scores one for one, and in order.
        scores = (output for output in outputs if isinstance(output, RiskEvent))
        steps: dict[str, list[AlertStep]] = defaultdict(list)
        last_inputs: dict[str, Inputs] = {}
        for planned in plan:
            if isinstance(planned, Due | AlertCheck):
                now = planned.now
                earlier = steps[now.operation_id]
                clock = max(now.at, earlier[-1].clock) if earlier else now.at
                score = next(scores) if isinstance(planned, Due) else None
                earlier.append(AlertStep(now, clock, score))
                if isinstance(planned, Due) and planned.view.reason is None:
                    last_inputs[now.operation_id] = planned.view.inputs

        silences = [
            alert.operation_id
            for alert in outputs
            if isinstance(alert, AlertEvent) and (alert.subject, alert.state) == (MONITOR, AlertState.RAISED)
        ]
        bundle = engine.models[0].identity
        levels = sweep_levels(bundle, setup.policy)
        traces = {}
        for operation_id, inputs in last_inputs.items():
            swept = sweep(steps[operation_id], bundle.outcome, levels)
            traces[operation_id] = self._trace(inputs, steps[operation_id], swept, silences)
        return traces

    def _trace(self, inputs: Inputs, steps: list[AlertStep], swept: Swept, silences: list[str]) -> Trace:
        """One operation's trace. `silences` holds an operation's id once for each of its monitor alerts."""
        operation_id = inputs.operation_id
        scored = [
            (clock, score.probability) for _, clock, score in steps if score and score.probability is not None
        ]
        began_at = self.began_at[operation_id]
        history = ScoreHistory(
            minutes=np.array([(clock - began_at) / MINUTE for clock, _ in scored], np.float32),
            risks=np.array([risk for _, risk in scored]),
            swept=swept,
            monitor_alerts=silences.count(operation_id),
        )
        _, last_risk = scored[-1]
        return Trace(
            probability=last_risk,
            facts=grouping(inputs.facts),
            values=input_values(inputs),
            timeline=history,
            inputs=replace(inputs, memo={}, final=False) if operation_id in self.illustrated else None,
        )
