"""From a cohort to a bundle's contents: trained networks, a calibration for each stage, and a threshold."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...schemas.record import InvalidInput
from ..calibration import Calibration
from ..cohort import Cohort, Fitted, HeldOut, Indices, Progress, no_progress, patient_folds
from ..inputs import Floats
from ..manifest import BundleContents
from ..metrics import best_threshold
from .member import Member
from .model import DoseFormerModel
from .settings import DoseFormerSettings, Stored, member_file, read_settings
from .training import Trainer
from .whole import prefix_log_odds

CALIBRATION_FOLDS = 5
CASE_WEIGHT = 0.3
"""What one case weighs in the calibration, over all its prefixes.

It is below 1, so a stage needs more events for a knot of its own. Operations end at different stages, and
noise between knots would put their last scores in the wrong order.
"""
FINE_TUNING_RATE = 0.3
"""The share of the bundle's learning rate that fine-tuning takes, unless the settings give a rate."""


class PrefixLogOdds(NamedTuple):
    """Cases' log-odds at every prefix, from networks that were not trained on them."""

    labels: Floats
    log_odds: list[Floats]

    @classmethod
    def mean(cls, labels: Floats, members: Sequence[list[Floats]]) -> "PrefixLogOdds":
        """Average several members' log-odds for the same cases, as a bundle does."""
        return cls(labels, [np.mean(of_case, axis=0) for of_case in zip(*members, strict=True)])

    @property
    def last(self) -> tuple[Floats, Floats]:
        """Each case's last log-odds, and its stage."""
        log_odds = np.array([of_case[-1] for of_case in self.log_odds])
        stages = np.array([len(of_case) for of_case in self.log_odds])
        return log_odds, stages

    def take(self, indices: Indices) -> "PrefixLogOdds":
        """The labels and log-odds of the cases at these indices."""
        return PrefixLogOdds(self.labels[indices], [self.log_odds[index] for index in indices])

    def calibrated(self) -> tuple[Calibration, float]:
        """Fit a calibration to every prefix, and choose the threshold for last scores."""
        lengths = np.array([len(of_case) for of_case in self.log_odds])
        stages = np.concatenate([np.arange(1, length + 1) for length in lengths])
        labels = self.labels.repeat(lengths)
        weights = (CASE_WEIGHT / lengths).repeat(lengths)
        calibration = Calibration.fit(np.concatenate(self.log_odds), labels, stages, weights)
        last_log_odds, last_stages = self.last
        return calibration, best_threshold(self.labels, calibration(last_log_odds, last_stages))


def fit(
    cohort: Cohort, settings: Mapping[str, Any], *, seed: int = 0, progress: Progress = no_progress
) -> Fitted:
    """Train new networks as the `[doseformer]` table says, and calibrate them on the folds they left out."""
    return _trained(cohort, read_settings(settings), seed, progress)


def refit(
    bundle: BundleContents,
    cohort: Cohort,
    settings: Mapping[str, Any],
    *,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Fitted:
    """Recalibrate a bundle on a site's cohort, or fine-tune it and make that cohort its graph."""
    model = DoseFormerModel(bundle)
    before = model.settings
    chosen = before.updated(
        {"refit": "recalibrate", "learning_rate": before.learning_rate * FINE_TUNING_RATE, **settings}
    )
    if (chosen.shape, chosen.members) != (before.shape, before.members):
        raise InvalidInput(
            "bad-setting", "[doseformer] shape and members are the bundle's: leave them out with --from"
        )
    if chosen.refit == "fine-tune":
        return _trained(cohort, chosen, seed, progress, model.members)
    scheme = f"recalibration, {CALIBRATION_FOLDS}-fold cross-validation by patient"
    scored = PrefixLogOdds.mean(cohort.labels, [prefix_log_odds(member, cohort) for member in model.members])
    every_case = np.arange(len(cohort))
    return _fitted(model.members, before, cohort, cases=every_case, scored=scored, scheme=scheme, seed=seed)


def trained_members(
    cohort: Cohort,
    settings: DoseFormerSettings,
    seed: int,
    epoch_done: Callable[[], None],
    starts: Sequence[Member] = (),
    kind: Callable[..., Trainer] = Trainer,
) -> Iterator[tuple[Trainer, Indices]]:
    """Train the members one by one, each without a fold of its own.

    It yields each member's trainer, with the cases that its weights, scales and graph have never seen.
    """
    if not cohort.spec.channels:
        raise InvalidInput(
            "no-channels", "DoseFormer needs channels, such as vitals: for facts alone, use gbdt"
        )
    for index, split in enumerate(cohort.folds(settings.folds, seed)[: settings.members]):
        start = starts[index] if starts else None
        trainer = kind(cohort.take(split.train), settings, seed + index, start)
        trainer.train(epoch_done)
        yield trainer, split.test


def _trained(
    cohort: Cohort, settings: DoseFormerSettings, seed: int, progress: Progress, starts: Sequence[Member] = ()
) -> Fitted:
    """Train every member, afresh or from `starts`, and calibrate on the cases that each left out."""
    epochs = count(1)

    def epoch_done() -> None:
        progress("Training", next(epochs), settings.epochs * settings.members)

    members = []
    log_odds = []
    held_out = []
    for trainer, left_out in trained_members(cohort, settings, seed, epoch_done, starts):
        members.append(trainer.member)
        log_odds += trainer.log_odds(cohort.take(left_out))
        held_out.append(left_out)
    cases = np.concatenate(held_out)
    scheme = (
        f"{len(members)} of {settings.folds} folds by patient, each scored by the network that left it out"
    )
    scored = PrefixLogOdds(cohort.labels[cases], log_odds)
    return _fitted(members, settings, cohort, cases=cases, scored=scored, scheme=scheme, seed=seed)


def _fitted(
    members: Sequence[Member],
    settings: DoseFormerSettings,
    cohort: Cohort,
    *,
    cases: Indices,
    scored: PrefixLogOdds,
    scheme: str,
    seed: int,
) -> Fitted:
    """Calibrate the members on `scored`, which holds the cohort's `cases`, and pack them for a bundle."""
    if not 0 < scored.labels.sum() < len(cases):
        raise InvalidInput(
            "too-few-events", f"the {len(cases)} operations left for calibration all have one label"
        )
    patients = [cohort.patients[case] for case in cases]
    probabilities, thresholds = _cross_calibrated(scored, patients, seed)
    calibration, threshold = scored.calibrated()
    return Fitted(
        files={member_file(index): member.save() for index, member in enumerate(members)},
        parameters=msgspec.to_builtins(Stored(settings=settings)),
        calibration=calibration.stored(),
        threshold=threshold,
        held_out=HeldOut(scheme, cases, probabilities, thresholds),
    )


def _cross_calibrated(scored: PrefixLogOdds, patients: Sequence[str], seed: int) -> tuple[Floats, Floats]:
    """Each case's last probability and its threshold, for the validation figures.

    Both come from a calibration that, like the network, never saw the patient.
    """
    probabilities = np.empty(len(patients))
    thresholds = np.empty(len(patients))
    folds = min(CALIBRATION_FOLDS, len(set(patients)))
    for train, test in patient_folds(patients, scored.labels, folds, seed):
        calibration, threshold = scored.take(train).calibrated()
        log_odds, stages = scored.take(test).last
        probabilities[test] = calibration(log_odds, stages)
        thresholds[test] = threshold
    return probabilities, thresholds
