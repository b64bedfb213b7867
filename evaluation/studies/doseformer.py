"""DoseFormer's tables: nine baselines and the ablations, with their spread over folds and paired tests."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from math import nan, sqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr

from ...models import metrics
from ...models.bundle import Bundle
from ...models.cohort import Cohort, Progress, Split, quietly
from ...models.doseformer import fit
from ...models.doseformer.fitting import Scored, trained_members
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
    "AUROC less DoseFormer's", "p, accuracy", "p, AUROC",
)  # fmt: skip


class Tested(NamedTuple):
    """One model on one fold's test operations."""

    labels: Floats
    last: Floats
    threshold: float
    midway: Floats | None = None


def study(
    cohort: Cohort,
    settings: Mapping[str, Any],
    *,
    test: Cohort | None = None,
    seed: int = 0,
    progress: Progress = quietly,
    figures: Path | None = None,
) -> list[StudyTable]:
    """By 10-fold cross-validation or, with `test`, by training on all of the cohort and testing on that."""
    both = cohort.plus(test)
    own, others = np.split(np.arange(len(both)), [len(cohort)])
    folds = [Split(own, others)] if test else cohort.folds(FOLDS, seed)
    chosen, rows = DoseFormerSettings().updated(settings), TrainingRows.of(both)
    networks, epochs = variants(chosen), count(1)

    def epoch_done() -> None:
        progress("Training", next(epochs), len(folds) * len(networks) * chosen.members * chosen.epochs)

    results: dict[str, list[Tested]] = {name: [] for name in (*networks, *baselines.available())}
    for fold in folds:
        train, tested = both.take(fold.train), both.take(fold.test)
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
    """A two-sided t-test over folds, widened as Nadeau and Bengio advise, because training sets overlap."""
    folds = len(differences)
    if folds < 2 or not (spread := differences.std(ddof=1)) > 0:
        return nan
    t = differences.mean() / (spread * sqrt(1 / folds + 1 / (folds - 1)))
    return float(2 * stdtr(folds - 1, -abs(t)))


def _network(
    variant: Variant, train: Cohort, test: Cohort, seed: int, epoch_done: Callable[[], None]
) -> Tested:
    """As `fit` does it: members averaged, and calibrated on the training patients that each left out."""
    held_out, labels, each = [], [], []
    kind = partial(variant.trainer, network=variant.network)
    for trainer, left_out in trained_members(train, variant.settings, seed, epoch_done, kind=kind):
        scored = trainer.log_odds(train.take(left_out).plus(test))
        held_out += scored[: len(left_out)]
        labels.append(train.labels[left_out])
        each.append(scored[len(left_out) :])
    calibration, threshold = Scored(np.concatenate(labels), held_out).calibrated()
    whole = Scored.mean(test.labels, each)
    halves = Scored(test.labels, [own[: (len(own) + 1) // 2] for own in whole.log_odds])
    return Tested(test.labels, calibration(*whole.last), threshold, calibration(*halves.last))


def _table(title: str, results: Mapping[str, Sequence[Tested]], tested: Cohort) -> StudyTable:
    labels = tested.labels
    pooled = [np.concatenate([fold.last for fold in folds]) for folds in results.values()]
    rankings = ranking_cells(tested, pooled, draws=500)
    by_fold = np.array(
        [[_figures(fold) for fold in folds] for folds in results.values()]
    )  # [models, folds, 5]
    midway = all(folds[0].midway is not None for folds in results.values())
    several = by_fold.shape[1] > 1
    rows = []
    for place, (name, folds) in enumerate(results.items()):
        row: list[StudyValue] = [name, *map(_spread, by_fold[place].T[:4]), *rankings[place]]
        if several:
            tests = map(paired_p, (by_fold[place] - by_fold[0]).T[[0, 4]])
            row += [p if p == p else None for p in tests]
        if midway:
            row.append(metrics.auroc(labels, np.concatenate([np.asarray(fold.midway) for fold in folds])))
        rows.append(row)
    return StudyTable(title, (*_COLUMNS[: None if several else -2], *["AUROC midway"] * midway), rows)


def _figures(fold: Tested) -> list[float]:
    """Accuracy, sensitivity, specificity, SS1 and AUROC."""
    called = metrics.at_threshold(fold.labels, fold.last, fold.threshold)
    return [*called[:4], metrics.auroc(fold.labels, fold.last)]


def _spread(shares: Floats) -> str:
    return f"{100 * shares.mean():.1f}" + (f" ± {100 * shares.std(ddof=1):.1f}" if len(shares) > 1 else "")


def _note(tested: Cohort, folds: int) -> str:
    note = f"The last scores of {len(tested):,} operations, with {tested.labels.sum():,.0f} events."
    note += " Intervals are 95%, by patient. Each threshold maximises SS1 on training patients."
    if folds > 1:
        note += " ± is the standard deviation over folds; p is a corrected paired t-test against DoseFormer."
    return note if "XGBoost" in baselines.available() else f"{note} {baselines.WITHOUT_XGBOOST}"


def _draw(train: Cohort, test: Cohort, settings: Mapping[str, Any], seed: int, folder: Path) -> None:
    """The paper's figures, for one fold's test operations."""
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
    cases = [
        Illustration(case.last, case.label, score.probability)
        for case, score in zip(test.cases, scores, strict=True)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for chart in charts(bundle, cases):
        (folder / f"{plain_name(chart.title)}.svg").write_text(chart.svg, "utf-8")
