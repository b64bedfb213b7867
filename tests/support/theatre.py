"""Small made-up operations, and a model simple enough to check by hand."""

from dataclasses import dataclass, field

import numpy as np

from periop.feeds.recording import Recording
from periop.models.inputs import Factor, InputSpec
from periop.models.model import Identity, Prediction
from periop.schemas import his
from periop.schemas.journal import Fact, JournalEntry, Journalled
from periop.schemas.outputs import Provenance, RiskEvent
from periop.schemas.record import MINUTE, SECOND
from periop.schemas.samples import Samples

KEY = b"a key for the tests alone"
T0 = 1_700_000_400_000 // 3_600_000 * 3_600_000
VITALS = InputSpec((Factor("asa"),), ("heart_rate", "nibp_sys", "dose:opioid", "lab:lactate"), min_bins=1)
FACTS = InputSpec((Factor("asa"), Factor("age_years")), min_facts=1)


def minute(n):
    return T0 + round(n * MINUTE)


@dataclass
class Probe:
    """Keeps what it was shown. Its probability moves with every input."""

    spec: InputSpec = VITALS
    outcome: str = "pain"
    name: str = "probe"
    threshold: float = 0.5
    seen: list = field(default_factory=list)

    @property
    def identity(self):
        return Identity(
            f"{self.name}-{self.outcome}", self.outcome, "probe", Provenance.SIMULATED, self.threshold
        )

    def risk(self, inputs):
        weights = np.arange(1, inputs.bins.size + 1).reshape(inputs.bins.shape)
        return float(np.sin(np.nansum(inputs.bins * weights) + np.nansum(inputs.static)) + 1) / 2

    def predict(self, batch):
        self.seen += batch
        return [Prediction(self.risk(inputs)) for inputs in batch]


class HeartRate(Probe):
    """Risk is the last heart rate over 200."""

    def risk(self, inputs):
        rates = inputs.bins[:, 0]
        return float(rates[~np.isnan(rates)][-1]) / 200


def event(body, at_min, event_id=None, operation="op", **envelope):
    event_id = event_id or f"{type(body).__name__}-{at_min}"
    return his.HisEvent.of(body, event_id, minute(at_min), operation_id=operation, **envelope)


def step(name, at_min, location=None, **envelope):
    return event(his.Milestone(his.Step[name], location), at_min, name, **envelope)


def facts(*events):
    packed = tuple(Fact("his", 0, i, event) for i, event in enumerate(events))
    return JournalEntry(events[0].operation_id, events[-1].known_at, facts=packed)


def vitals(from_min, to_min, every_s=30, operation="op", replaces=None, **channels):
    times = np.arange(minute(from_min), minute(to_min), every_s * SECOND)
    recording = Recording.of(operation, [], times, channels or {"heart_rate": 70})
    recording.rows["offset"] = (times - T0) // SECOND
    samples = Samples.of("vitals", recording.rows, recording.extra_channels, replaces)
    return JournalEntry(operation, samples.last_at, samples)


def clock(at_min, operation="op"):
    return JournalEntry(operation, minute(at_min))


def numbered(entries, first=0):
    return [Journalled(offset, entry) for offset, entry in enumerate(entries, first)]


def only(kind, outputs):
    return [output for output in outputs if isinstance(output, kind)]


def risks(outputs):
    return only(RiskEvent, outputs)
