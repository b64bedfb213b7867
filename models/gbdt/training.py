"""Training and validation of the trees.

Preparation, tuning, factor choice, calibration and threshold are one procedure, which runs afresh inside each
validation fold.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from lightgbm import Booster

from ...schemas.record import InvalidInput
from ..calibration import Calibration
from ..cohort import Cohort, Fitted, HeldOut, Progress, Split, cores, no_progress
from ..inputs import Floats, InputSpec
from ..manifest import BundleContents
from ..metrics import best_threshold
from .boosting import Parameters, cross_fit, grow, log_odds, search
from .model import TREES, booster_of
from .rows import TrainingRows
from .settings import PARAMETERS, GbdtSettings, read_settings
from .trees import importance

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 8
"""The most fits that run side by side. Each holds its own copy of the rows."""


class TrainedTrees(NamedTuple):
    """What one run of the procedure gives: trees, the inputs that they kept, calibration and threshold."""

    spec: InputSpec
    booster: Booster
    parameters: Parameters
    calibration: Calibration
    threshold: float

    def probabilities(self, rows: TrainingRows) -> Floats:
        """Each row's calibrated probability. The rows may have more inputs than the trees kept."""
        return self.calibration(log_odds(self.booster, rows.under(self.spec).values), rows.stages)

    def ranking(self, rows: TrainingRows) -> dict[str, float]:
        """Facts and channels by importance."""
        return importance(self.booster, [column.source for column in rows.under(self.spec).columns])


def fit(
    cohort: Cohort, settings: Mapping[str, Any], *, seed: int, progress: Progress = no_progress
) -> Fitted:
    """Train trees on the whole cohort, and validate the procedure as the `[gbdt]` table says."""
    chosen = read_settings(settings)
    return _validated(cohort, chosen, lambda rows: train(rows, chosen, seed), seed, progress)


def refit(
    bundle: BundleContents,
    cohort: Cohort,
    settings: Mapping[str, Any],
    *,
    seed: int,
    progress: Progress = no_progress,
) -> Fitted:
    """Keep a bundle's trees and recalibrate them, or first add trees for what they miss at this site."""
    chosen = read_settings(settings)
    inherited = bundle.manifest.parameters
    parameters = {name: inherited.get(name, value) for name, value in PARAMETERS.items()} | chosen.parameters

    def adapt(rows: TrainingRows) -> TrainedTrees:
        start = booster_of(bundle)
        if chosen.local_fit == "fine-tune":
            return finish(rows, parameters, chosen, seed, start)
        return _calibrated(rows, start, parameters, log_odds(start, rows.values))

    return _validated(cohort, chosen, adapt, seed, progress)


def train(rows: TrainingRows, settings: GbdtSettings, seed: int) -> TrainedTrees:
    """Run the whole procedure once: prepare the rows, tune, fit, and keep the top factors if told to."""
    rows = rows.prepared(settings.scheme)
    if not rows.values.size:
        raise InvalidInput("no-inputs", "every factor is the same for all operations: nothing can be learnt")
    parameters = search(rows, settings, seed)
    trained = finish(rows, parameters, settings, seed)
    return trained if settings.top is None else reduced(trained, rows, settings.top, settings, seed)


def reduced(
    full: TrainedTrees, rows: TrainingRows, top: int, settings: GbdtSettings, seed: int
) -> TrainedTrees:
    """The same training on the most important factors, with the same parameters."""
    most_important = list(full.ranking(rows))[:top]
    return finish(rows.under(full.spec).only(most_important), full.parameters, settings, seed)


def finish(
    rows: TrainingRows,
    parameters: Parameters,
    settings: GbdtSettings,
    seed: int,
    start: Booster | None = None,
) -> TrainedTrees:
    """Grow and calibrate trees with settled parameters. The inner folds say how many to grow."""
    inner = cross_fit(rows, parameters, settings, seed, start)
    # All the rows support somewhat more trees than an inner fold's share of them did.
    trees = min(round(inner.trees * (1 + 0.5 / (settings.inner_folds - 1))), settings.max_trees)
    booster = grow(rows, parameters, trees, seed, start)
    return _calibrated(rows, booster, parameters, inner.log_odds)


def _calibrated(
    rows: TrainingRows, booster: Booster, parameters: Parameters, held_out: Floats
) -> TrainedTrees:
    """Give the trees a calibration and a threshold, both from the rows' held-out log-odds."""
    calibration = Calibration.fit(held_out, rows.labels, rows.stages, rows.weights)
    threshold = best_threshold(rows.labels[rows.last], calibration(held_out, rows.stages)[rows.last])
    return TrainedTrees(
        spec=rows.spec, booster=booster, parameters=parameters, calibration=calibration, threshold=threshold
    )


def splits(cohort: Cohort, mode: str, seed: int) -> tuple[str, list[Split]]:
    """A validation mode's description and its splits. The modes are NL-SRC's three, and a quick holdout."""
    if mode == "2:1":
        return "the earlier two thirds against the last third", [cohort.by_date(2 / 3)]
    if mode == "1:2":
        return "the first third against the rest", [cohort.by_date(1 / 3)]
    if mode == "holdout":
        return "a fifth of the patients held out", cohort.folds(5, seed)[:1]
    return f"{mode} cross-validation by patient", cohort.folds(int(mode.removesuffix("-fold")), seed)


def each(work: Callable[[T], R], items: Sequence[T], task: str, progress: Progress) -> list[R]:
    """Do `work` on the items side by side, and return the results in order.

    Each gets one core: LightGBM's own threads gain little here, and stall on a busy host.
    """
    results: list[R] = []
    progress(task, 0, len(items))
    with ThreadPoolExecutor(min(cores(), MAX_THREADS)) as pool:
        for result in pool.map(work, items):
            results.append(result)
            progress(task, len(results), len(items))
    return results


def _validated(
    cohort: Cohort,
    settings: GbdtSettings,
    procedure: Callable[[TrainingRows], TrainedTrees],
    seed: int,
    progress: Progress,
) -> Fitted:
    """Run the procedure on the whole cohort for the bundle, and on each fold for its validation."""
    rows = TrainingRows.of(cohort, settings.last_weight)
    scheme, folds = splits(cohort, settings.validation, seed)
    training_sets = [np.arange(len(cohort)), *(fold.train for fold in folds)]
    whole, *of_folds = each(
        lambda cases: procedure(rows.of_cases(cases)), training_sets, "Tuning and fitting", progress
    )
    ends = rows.ends()
    held_out = _held_out(scheme, folds, of_folds, ends)
    leading = {name: round(share, 4) for name, share in list(whole.ranking(ends).items())[:15]}
    return Fitted(
        files={TREES: _text(whole.booster)},
        parameters={**whole.parameters, "trees": whole.booster.num_trees(), "importance": leading},
        calibration=whole.calibration.stored(),
        threshold=whole.threshold,
        held_out=held_out,
        spec=whole.spec,
    )


def _held_out(
    scheme: str, folds: Sequence[Split], models: Sequence[TrainedTrees], ends: TrainingRows
) -> HeldOut:
    """The last scores of each fold's test cases, from the model that was trained without them."""
    cases = []
    probabilities = []
    thresholds = []
    for fold, trained in zip(folds, models, strict=True):
        cases.append(fold.test)
        probabilities.append(trained.probabilities(ends.take(fold.test)))
        thresholds.append(np.full(len(fold.test), trained.threshold))
    return HeldOut(scheme, np.concatenate(cases), np.concatenate(probabilities), np.concatenate(thresholds))


def _text(booster: Booster) -> bytes:
    """LightGBM's text, without each column's least and greatest value: those belong to single patients."""
    unranged = "feature_infos=" + " ".join(["none"] * booster.num_feature())
    return re.sub(r"(?m)^feature_infos=.*$", unranged, booster.model_to_string()).encode()
