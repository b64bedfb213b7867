"""A pain bundle against the simulator's hidden process, on a new seed: python tests/bench/pain.py [BUNDLE]"""

import json
import sys
from collections import defaultdict
from itertools import islice

import numpy as np

from periop.feeds.simulator import Suite
from periop.models import metrics
from periop.models.bundle import Bundle
from periop.schemas.outcomes import LabelRule
from periop.schemas.outputs import RiskEvent
from periop.streams.engine import Engine

SUITE = Suite(operations=4_000, seed=200, theatres=50, sample_period_s=15)
METRICS = {
    "auroc": metrics.auroc,
    "auprc": metrics.auprc,
    "calibration_slope": metrics.calibration_slope,
    "observed_to_expected": metrics.observed_to_expected,
}


def measure(bundle):
    model, operations = bundle.model(), iter(SUITE)
    labels, risks = [], defaultdict(list)
    while some := list(islice(operations, 100)):
        entries = [entry for one in some for entry in one.recording.journal("bench", b"bench", 2**42)]
        events = defaultdict(list)
        for event in Engine([model]).fold(entries):
            if isinstance(event, RiskEvent) and event.probability is not None:
                events[event.operation_id].append(event)
        for one in some:
            scores, began = events[one.recording.operation_id], one.slot.in_room_at
            for stage, share in (("early", 0.15), ("midway", 0.5)):
                at = began + share * (scores[-1].event_time - began)
                risks[stage].append(next(event.probability for event in scores if event.event_time >= at))
            risks["end"].append(scores[-1].probability)
            risks["hidden process"].append(one.true_risk["pain"])
            labels.append(
                any(e.pain and e.pain.score >= LabelRule().pain_score for e in one.recording.events)
            )
    figures = {"operations": len(labels), "events": sum(labels)}
    for stage, scores in risks.items():
        bounds = metrics.intervals(labels, scores, range(len(labels)), METRICS, draws=200)
        figures[stage] = {
            name: np.round([f(labels, scores), *bounds[name]], 4).tolist() for name, f in METRICS.items()
        }
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(Bundle.read(sys.argv[1] if sys.argv[1:] else "shipped:pain"))))
