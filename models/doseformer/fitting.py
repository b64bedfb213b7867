"""From a cohort to a bundle's contents: trained networks, a calibration for each stage, and a threshold."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...schemas.record import InvalidInput
from ..bundle import Bundle
from ..calibration import Calibration
from ..cohort import Cohort, Fitted, HeldOut, Indices, Progress, patient_folds, quietly
from ..inputs import Floats
from ..metrics import best_threshold
from .member import Member
from .model import DoseFormerModel
from .sequences import Sequences
from .settings import Settings, Stored, member_file
from .training import Trainer, prefix_log_odds

CALIBRATION_FOLDS = 5
FINE_TUNING_RATE = 0.3
"""Of the bundle's learning rate, unless the settings give one."""


class Scored(NamedTuple):
    """Cases' log-odds at every prefix, from networks that were not trained on them."""

    labels: Floats
    log_odds: list[Floats]

    @property
    def last(self) -> tuple[Floats, Floats]:
        """Each case's last log-odds, and its stage."""
        return np.array([own[-1] for own in self.log_odds]), np.array([len(own) for own in self.log_odds])

    def take(self, indices: Indices) -> "Scored":
        return Scored(self.labels[indices], [self.log_odds[index] for index in indices])

    def calibrated(self) -> tuple[Calibration, float]:
        """The calibration, and the threshold for last scores."""
        lengths = np.array([len(own) for own in self.log_odds])
        stages = np.concatenate([np.arange(1, length + 1) for length in lengths])
        labels, weights = self.labels.repeat(lengths), (1 / lengths).repeat(lengths)
        calibration = Calibration.fit(np.concatenate(self.log_odds), labels, stages, weights)
        return calibration, best_threshold(self.labels, calibration(*self.last))


def fit(
    cohort: Cohort, settings: Mapping[str, Any], *, seed: int = 0, progress: Progress = quietly
) -> Fitted:
    return _trained(cohort, Settings().updated(settings), seed, progress)


def refit(
    bundle: Bundle,
    cohort: Cohort,
    settings: Mapping[str, Any],
    *,
    seed: int = 0,
    progress: Progress = quietly,
) -> Fitted:
    """Recalibrate a bundle on a site's cohort, or fine-tune it there, which also makes that cohort its graph."""
    model = DoseFormerModel(bundle)
    before = model.settings
    chosen = before.updated(
        {"refit": "recalibrate", "learning_rate": before.learning_rate * FINE_TUNING_RATE, **settings}
    )
    if (chosen.shape, chosen.members) != (before.shape, before.members):
        raise InvalidInput(
            "bad-config", "[doseformer] shape and members are the bundle's: leave them out with --from"
        )
    if chosen.refit == "fine-tune":
        return _trained(cohort, chosen, seed, progress, model.members)
    scheme = f"recalibration, {CALIBRATION_FOLDS}-fold cross-validation by patient"
    cases = np.arange(len(cohort))
    return _fitted(model.members, before, cohort, cases, scores(model.members, cohort), scheme, seed)


def scores(members: Sequence[Member], cohort: Cohort) -> Scored:
    """The members' mean log-odds at every prefix."""
    each = []
    for member in members:
        data = Sequences(cohort, member.scales)
        each.append(prefix_log_odds(member, data))
    return Scored(cohort.labels, np.split(np.mean(each, axis=0), data.starts[1:]))


def _trained(
    cohort: Cohort, settings: Settings, seed: int, progress: Progress, starts: Sequence[Member] = ()
) -> Fitted:
    if not cohort.spec.channels:
        raise InvalidInput(
            "no-channels", "DoseFormer needs vitals or other channels; for facts alone, use gbdt"
        )
    splits = cohort.folds(settings.folds, seed)[: settings.members]
    members, log_odds, epochs = [], [], count(1)
    for index, split in enumerate(splits):
        trainer = Trainer(cohort.take(split.train), settings, seed + index, starts[index] if starts else None)
        members.append(
            trainer.train(lambda: progress("Training", next(epochs), settings.epochs * len(splits)))
        )
        log_odds += scores(members[-1:], cohort.take(split.test)).log_odds
    cases = np.concatenate([split.test for split in splits])
    scheme = (
        f"{len(splits)} of {settings.folds} folds by patient, each scored by the one network that left it out"
    )
    return _fitted(members, settings, cohort, cases, Scored(cohort.labels[cases], log_odds), scheme, seed)


def _fitted(
    members: Sequence[Member],
    settings: Settings,
    cohort: Cohort,
    cases: Indices,
    scored: Scored,
    scheme: str,
    seed: int,
) -> Fitted:
    if not 0 < scored.labels.sum() < len(cases):
        raise InvalidInput(
            "too-few-events", f"the {len(cases)} operations left for calibration all have one label"
        )
    # The validation figures come from a calibration and a threshold that never saw the patient either.
    probabilities, thresholds = np.empty((2, len(cases)))
    patients = [cohort.patients[case] for case in cases]
    for train, test in patient_folds(
        patients, scored.labels, min(CALIBRATION_FOLDS, len(set(patients))), seed
    ):
        calibration, thresholds[test] = scored.take(train).calibrated()
        probabilities[test] = calibration(*scored.take(test).last)
    calibration, threshold = scored.calibrated()
    return Fitted(
        {member_file(index): member.save() for index, member in enumerate(members)},
        msgspec.to_builtins(Stored(settings=settings)),
        calibration.stored(),
        threshold,
        HeldOut(scheme, cases, probabilities, thresholds),
    )
