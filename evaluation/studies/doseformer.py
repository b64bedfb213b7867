"""DoseFormer's tables: nine baselines and the ablations, with their spread over folds and paired tests."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from math import isnan, nan, sqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr

from ...models import metrics
from ...models.bundle import Bundle
from ...models.cohort import Cohort, Progress, Split, no_progress
from ...models.doseformer import fit
from ...models.doseformer.fitting import PrefixLogOdds, trained_members
from ...models.doseformer.settings import DoseFormerSettings
from ...models.gbdt.rows import TrainingRows
from ...models.inputs import Floats
from ...models.manifest import Manifest
from ...schemas.outputs import Provenance
from ...schemas.units import plain_name
from . import baselines
from .doseformer_variants import DOSEFORMER, DOSEGUIDE, Variant, variants
from .tables import StudyTable, StudyValue, ranking_cells

FOLDS = 10

_COLUMNS = (
    "Model", "Accuracy %", "Sensitivity %", "Specificity %", "SS1 %", "AUROC", "AUPRC",
    "AUROC less DoseFormer's",
)  # fmt: skip
_PAIRED_TEST_COLUMNS = ("p, accuracy", "p, AUROC")


class Tested(NamedTuple):
    """One model on one fold's test operations."""

    labels: Floats
    last: Floats
    """Each operation's last probability."""
    threshold: float
    midway: Floats | None = None
    """Each operation's probability halfway through. The baselines have none."""


def study(
    cohort: Cohort,
    settings: Mapping[str, Any],
    *,
    test: Cohort | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
    figures: Path | None = None,
) -> list[StudyTable]:
    """Compare DoseFormer with its baselines and its ablations, in a table each.

    It uses 10-fold cross-validation or, with `test`, trains on all of the cohort and tests on that. With
    `figures`, it draws the paper's figures in that folder.
    """
    both = cohort.plus(test)
    own, others = np.split(np.arange(len(both)), [len(cohort)])
    folds = [Split(own, others)] if test else cohort.folds(FOLDS, seed)
    chosen = DoseFormerSettings().updated(settings)
    rows = TrainingRows.of(both)
    networks = variants(chosen)
    epochs = count(1)

    def epoch_done() -> None:
        progress("Training", next(epochs), len(folds) * len(networks) * chosen.members * chosen.epochs)

    results: dict[str, list[Tested]] = {name: [] for name in (*networks, *baselines.available())}
    for fold in folds:
        train = both.take(fold.train)
        tested = both.take(fold.test)
        for name, variant in networks.items():
            results[name].append(_network(variant, train, tested, seed, epoch_done))
        for name in baselines.available():
            found = baselines.baseline(name, rows.take(fold.train), rows.take(fold.test), seed)
            results[name].append(Tested(tested.labels, found.probabilities, found.threshold))
    if figures:
        _draw(both.take(folds[0].train), both.take(folds[0].test), settings, seed, figures)

    tested = both.take(np.concatenate([fold.test for fold in folds]))
    scheme = "a separate test set" if test else f"{FOLDS}-fold cross-validation by patient"
    rivals = {name: results[name] for name in (DOSEFORMER, DOSEGUIDE, *baselines.available())}
    ablations = {name: results[name] for name in networks if name != DOSEGUIDE}
    return [
        _table(f"Baselines, {scheme}", rivals, tested)._replace(note=_note(tested, len(folds))),
        _table(f"Ablations, {scheme}", ablations, tested),
    ]


def paired_p(differences: Floats) -> float:
    """The p-value of a two-sided t-test on each fold's difference, or NaN if they do not vary.

    It is widened as Nadeau and Bengio advise, because training sets overlap.
    """
    folds = len(differences)
    if folds < 2:
        return nan
    spread = differences.std(ddof=1)
    if not spread > 0:
        return nan
    t = differences.mean() / (spread * sqrt(1 / folds + 1 / (folds - 1)))
    return float(2 * stdtr(folds - 1, -abs(t)))


def _network(
    variant: Variant, train: Cohort, test: Cohort, seed: int, epoch_done: Callable[[], None]
) -> Tested:
    """Train one variant on a fold, and score the fold's test operations.

    As in `fit`, the members are averaged, and calibrated on the training patients that each left out.
    """
    held_out = []
    held_out_labels = []
    by_member = []
    kind = partial(variant.trainer, network=variant.network)
    for trainer, left_out in trained_members(train, variant.settings, seed, epoch_done, kind=kind):
        scored = trainer.log_odds(train.take(left_out).plus(test))
        held_out += scored[: len(left_out)]
        held_out_labels.append(train.labels[left_out])
        by_member.append(scored[len(left_out) :])
    calibration, threshold = PrefixLogOdds(np.concatenate(held_out_labels), held_out).calibrated()
    whole = PrefixLogOdds.mean(test.labels, by_member)
    halves = PrefixLogOdds(test.labels, [own[: (len(own) + 1) // 2] for own in whole.log_odds])
    return Tested(test.labels, calibration(*whole.last), threshold, calibration(*halves.last))


def _table(title: str, results: Mapping[str, Sequence[Tested]], tested: Cohort) -> StudyTable:
    """A row for each model, which is compared with the first."""
    pooled = [np.concatenate([fold.last for fold in folds]) for folds in results.values()]
    rankings = ranking_cells(tested, pooled, draws=500)
    # [models, folds, 5]
    by_fold = np.array([[_figures(fold) for fold in folds] for folds in results.values()])
    has_midway = all(folds[0].midway is not None for folds in results.values())
    several_folds = by_fold.shape[1] > 1

    columns = list(_COLUMNS)
    if several_folds:
        columns += _PAIRED_TEST_COLUMNS
    if has_midway:
        columns.append("AUROC midway")

    rows = []
    for place, (name, folds) in enumerate(results.items()):
        row: list[StudyValue] = [name, *map(_spread, by_fold[place].T[:4]), *rankings[place]]
        if several_folds:
            differences = (by_fold[place] - by_fold[0]).T[[0, 4]]  # in accuracy and in AUROC
            row += [None if isnan(p) else p for p in map(paired_p, differences)]
        if has_midway:
            midway = np.concatenate([np.asarray(fold.midway) for fold in folds])
            row.append(metrics.auroc(tested.labels, midway))
        rows.append(row)
    return StudyTable(title, tuple(columns), rows)


def _figures(fold: Tested) -> list[float]:
    """Accuracy, sensitivity, specificity, SS1 and AUROC."""
    called = metrics.at_threshold(fold.labels, fold.last, fold.threshold)
    auroc = metrics.auroc(fold.labels, fold.last)
    return [called.accuracy, called.sensitivity, called.specificity, called.ss1, auroc]


def _spread(shares: Floats) -> str:
    """The folds' mean as a percentage, with their standard deviation if there are several."""
    mean = f"{100 * shares.mean():.1f}"
    if len(shares) > 1:
        return f"{mean} ± {100 * shares.std(ddof=1):.1f}"
    return mean


def _note(tested: Cohort, folds: int) -> str:
    note = f"The last scores of {len(tested):,} operations, with {tested.labels.sum():,.0f} events."
    note += " Intervals are 95%, by patient. Each threshold maximises SS1 on training patients."
    if folds > 1:
        note += " ± is the standard deviation over folds; p is a corrected paired t-test against DoseFormer."
    return note if "XGBoost" in baselines.available() else f"{note} {baselines.WITHOUT_XGBOOST}"


def _draw(train: Cohort, test: Cohort, settings: Mapping[str, Any], seed: int, folder: Path) -> None:
    """Write the paper's figures to `folder`, for one fold's test operations."""
    from ...models.doseformer.figures import charts
    from ...models.drawing import Illustration

    fitted = fit(train, settings, seed=seed)
    manifest = Manifest(
        outcome=train.outcome,
        method="doseformer",
        provenance=Provenance.UNKNOWN,
        trained_on="one fold of a study",
        inputs=train.spec,
        threshold=fitted.threshold,
        calibration=fitted.calibration,
        parameters=fitted.parameters,
    )
    bundle = Bundle.of(manifest, fitted.files)
    scores = bundle.model().predict([case.last for case in test.cases])
    illustrations = [
        Illustration(case.last, case.label, score.probability)
        for case, score in zip(test.cases, scores, strict=True)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for chart in charts(bundle, illustrations):
        (folder / f"{plain_name(chart.title)}.svg").write_text(chart.svg, "utf-8")
