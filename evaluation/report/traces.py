"""Scoring archived operations, and keeping only what a report needs of each."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.inputs import Facts, Floats, Inputs
from ...schemas.outputs import MONITOR, AlertEvent, AlertState, RiskEvent
from ...schemas.record import MINUTE
from ...streams.engine import Setup
from ...streams.engine.entry_processor import Changed, Due
from ..drift import input_values
from ..replay.source import ReplaySource
from .sweep import AlertStep, Swept, sweep, sweep_levels

GROUPING_FACTS = ("age_years", "sex", "asa", "urgency", "procedure")


class ScoreHistory(NamedTuple):
    minutes: NDArray[np.float32]
    """When each score became known, from the operation's start."""
    risks: Floats
    swept: Swept
    monitor_alerts: int


class Trace(NamedTuple):
    """One bundle on one operation, at its last score."""

    probability: float
    facts: Facts
    """Of `GROUPING_FACTS`."""
    values: Floats
    """As `drift.input_values` gives them."""
    timeline: ScoreHistory | None = None
    """None for a row of a table."""
    inputs: Inputs | None = None
    """Kept for the few operations that the figures are drawn from."""


def grouping(facts: Facts) -> Facts:
    return {name: facts[name] for name in GROUPING_FACTS if name in facts}


@dataclass
class Tracing:
    """A job for `map_chunks`. Each setup has one bundle."""

    source: ReplaySource
    setups: Sequence[Setup]
    began_at: Mapping[str, int]
    illustrated: Collection[str]

    def __call__(self, operation_ids: Sequence[str]) -> list[dict[str, Trace]]:
        """For each bundle, the operations that it gave any probability."""
        entries = [entry for journal in self.source.archive.journals(operation_ids) for entry in journal]
        found = []
        for setup in self.setups:
            engine = self.source.engine(setup)
            plan = engine.plan(entries)
            outputs = list(engine.carry_out(plan))
            scores = (output for output in outputs if isinstance(output, RiskEvent))
            steps: dict[str, list[AlertStep]] = defaultdict(list)
            last: dict[str, Inputs] = {}
            for planned in plan:
                if isinstance(planned, Due | Changed):
                    now, own = planned.now, steps[planned.now.operation_id]
                    clock = max(now.at, own[-1].clock) if own else now.at
                    own.append(AlertStep(now, clock, next(scores) if isinstance(planned, Due) else None))
                    if isinstance(planned, Due) and planned.view.reason is None:
                        last[now.operation_id] = planned.view.inputs
            silences = [
                alert.operation_id
                for alert in outputs
                if isinstance(alert, AlertEvent)
                and (alert.subject, alert.state) == (MONITOR, AlertState.RAISED)
            ]
            bundle = engine.models[0].identity
            levels = sweep_levels(bundle, setup.policy)
            found.append(
                {
                    key: self._trace(inputs, steps[key], sweep(steps[key], bundle.outcome, levels), silences)
                    for key, inputs in last.items()
                }
            )
        return found

    def _trace(self, inputs: Inputs, steps: list[AlertStep], swept: Swept, silences: list[str]) -> Trace:
        key = inputs.operation_id
        scored = [(clock, s.probability) for _, clock, s in steps if s and s.probability is not None]
        minutes = np.array([(clock - self.began_at[key]) / MINUTE for clock, _ in scored], np.float32)
        timeline = ScoreHistory(minutes, np.array([risk for _, risk in scored]), swept, silences.count(key))
        kept = replace(inputs, memo={}, final=False) if key in self.illustrated else None
        return Trace(scored[-1][1], grouping(inputs.facts), input_values(inputs), timeline, kept)
