"""From a cohort to a bundle's contents: trained networks, a calibration for each stage, and a threshold."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...schemas.record import InvalidInput
from ..calibration import Calibration
from ..cohort import Cohort, Fitted, HeldOut, Indices, Progress, patient_folds, quietly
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
"""Below 1, so a stage needs more events for a knot of its own. Operations end at different stages, and noise
between knots would put their last scores in the wrong order."""
FINE_TUNING_RATE = 0.3
"""Of the bundle's learning rate, unless the settings give one."""


class Scored(NamedTuple):
    """Cases' log-odds at every prefix, from networks that were not trained on them."""

    labels: Floats
    log_odds: list[Floats]

    @classmethod
    def mean(cls, labels: Floats, members: Sequence[list[Floats]]) -> "Scored":
        return cls(labels, [np.mean(own, axis=0) for own in zip(*members, strict=True)])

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
        labels, weights = self.labels.repeat(lengths), (CASE_WEIGHT / lengths).repeat(lengths)
        calibration = Calibration.fit(np.concatenate(self.log_odds), labels, stages, weights)
        return calibration, best_threshold(self.labels, calibration(*self.last))


def fit(
    cohort: Cohort, settings: Mapping[str, Any], *, seed: int = 0, progress: Progress = quietly
) -> Fitted:
    return _trained(cohort, read_settings(settings), seed, progress)


def refit(
    bundle: BundleContents,
    cohort: Cohort,
    settings: Mapping[str, Any],
    *,
    seed: int = 0,
    progress: Progress = quietly,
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
    scored = Scored.mean(cohort.labels, [prefix_log_odds(member, cohort) for member in model.members])
    return _fitted(model.members, before, cohort, np.arange(len(cohort)), scored, scheme, seed)


def trained_members(
    cohort: Cohort,
    settings: DoseFormerSettings,
    seed: int,
    epoch_done: Callable[[], None],
    starts: Sequence[Member] = (),
    kind: Callable[..., Trainer] = Trainer,
) -> Iterator[tuple[Trainer, Indices]]:
    """Each member's trainer, with the cases that its weights, scales and graph have never seen."""
    if not cohort.spec.channels:
        raise InvalidInput(
            "no-channels", "DoseFormer needs channels, such as vitals: for facts alone, use gbdt"
        )
    for index, split in enumerate(cohort.folds(settings.folds, seed)[: settings.members]):
        trainer = kind(cohort.take(split.train), settings, seed + index, starts[index] if starts else None)
        trainer.train(epoch_done)
        yield trainer, split.test


def _trained(
    cohort: Cohort, settings: DoseFormerSettings, seed: int, progress: Progress, starts: Sequence[Member] = ()
) -> Fitted:
    epochs = count(1)

    def epoch_done() -> None:
        progress("Training", next(epochs), settings.epochs * settings.members)

    members, log_odds, held_out = [], [], []
    for trainer, left_out in trained_members(cohort, settings, seed, epoch_done, starts):
        members.append(trainer.member)
        log_odds += trainer.log_odds(cohort.take(left_out))
        held_out.append(left_out)
    cases = np.concatenate(held_out)
    scheme = (
        f"{len(members)} of {settings.folds} folds by patient, each scored by the network that left it out"
    )
    return _fitted(members, settings, cohort, cases, Scored(cohort.labels[cases], log_odds), scheme, seed)


def _fitted(
    members: Sequence[Member],
    settings: DoseFormerSettings,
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
