"""NL-SRC's tables: baselines under each training mode, the top 15, the three schemes, and what it learnt."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...models import metrics
from ...models.calibration import Calibration, sigmoid
from ...models.cohort import Cohort, Progress, Split, no_progress
from ...models.gbdt import training, trees
from ...models.gbdt.features import Features
from ...models.gbdt.rows import TrainingRows
from ...models.gbdt.settings import GbdtSettings, Scheme
from ...models.inputs import Floats
from ...schemas.outcomes import OUTCOMES
from ...schemas.record import InvalidInput
from . import baselines, reference_scores
from .tables import StudyTable, ranking_cells

MODES = ("10-fold", "6-fold", "2:1", "1:2")
BASELINES = ("logistic regression", "SVM", "CART", "random forest", "XGBoost")
TOP = 15

_SCHEMES: dict[Scheme, str] = {
    "grade": "grades first",
    "number": "numbers first",
    "both": "numbers and grades",
}
_COLUMNS = ("Model", "AUROC", "AUPRC", "Brier", "HL", "HL p", "AUROC less NL-SRC's")


class Findings(NamedTuple):
    """What the study gives: its tables, and a model for its figures."""

    tables: list[StudyTable]
    model: training.TrainedTrees
    """The reduced model on all the data, whose trees can be drawn."""


def study(
    cohort: Cohort,
    settings: GbdtSettings,
    modes: Sequence[str] = (),
    *,
    test: Cohort | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Findings:
    """Compare NL-SRC with its baselines under each training mode, and list what it learnt.

    Without `modes`, it runs all that the data allow. With `test`, it trains on all of the cohort and tests
    on that, and runs only the modes that are named besides.
    """
    both = cohort.plus(test)
    rows = TrainingRows.of(both, settings.last_weight)
    own = np.arange(len(cohort))
    plans = []
    tables = []
    if test:
        plans.append(("a separate test set", [Split(own, np.arange(len(cohort), len(both)))]))
    default_modes = () if test else MODES
    for mode in modes or default_modes:
        try:
            plans.append(training.splits(cohort, mode, seed))
        except InvalidInput as why:
            if modes:
                raise
            tables.append(StudyTable(f"Mode {mode}", ("Not run",), [(str(why),)]))
    for scheme, folds in reversed(plans):
        results = training.each(
            lambda fold: _compare(both, rows, fold, settings, seed), folds, scheme, progress
        )
        tested = both.take(np.concatenate([fold.test for fold in folds]))
        pooled = {name: np.concatenate([result[name] for result in results]) for name in results[0]}
        tables.insert(0, _results(scheme, tested, pooled))

    rows = rows.of_cases(own)
    full = training.train(rows, settings, seed)
    reduced = training.reduced(full, rows, TOP, settings, seed)
    sources = [column.source for column in rows.under(reduced.spec).columns]
    leading = list(full.ranking(rows).items())[:TOP]
    pairs = list(trees.interactions(reduced.booster, sources).items())
    tables.append(StudyTable("Importance", ("Factor", "Share of gain"), leading))
    tables.append(StudyTable("Interactions", ("Factors on one path", "Share of gain"), pairs[:10]))
    return Findings(tables, reduced)


def draw(model: training.TrainedTrees, folder: Path) -> None:
    """Write the paper's two figures to `folder`: importance, and one tree to show interactions."""
    from ...models.gbdt.figures import importance_chart, tree_chart

    columns = Features(model.spec).columns
    folder.mkdir(parents=True, exist_ok=True)
    for name, chart in (
        ("importance", importance_chart(model.booster, [column.source for column in columns])),
        ("tree", tree_chart(model.booster, [column.name for column in columns])),
    ):
        (folder / f"{name}.svg").write_text(chart.svg, "utf-8")


def _compare(
    cohort: Cohort, rows: TrainingRows, fold: Split, settings: GbdtSettings, seed: int
) -> dict[str, Floats]:
    """Each model's probabilities for the fold's test operations."""
    train = rows.of_cases(fold.train)
    test = rows.of_cases(fold.test).ends()
    full = training.train(train, settings, seed)
    found = {"NL-SRC": full.probabilities(test)}
    everything = rows.prepared("both").spec
    if rows.prepared("grade").spec != everything:
        for scheme, words in _SCHEMES.items():
            if scheme != settings.scheme:
                other = training.finish(train.prepared(scheme), full.parameters, settings, seed)
                found[f"NL-SRC, {words}"] = other.probabilities(test)

    ends = train.ends().under(full.spec)
    others = {name: baselines.baseline(name, ends, test, seed) for name in baselines.available(BASELINES)}
    found |= {name: predicted.probabilities for name, predicted in others.items()}
    if OUTCOMES[cohort.outcome].mortality:
        found |= _reference_scores(cohort, fold)

    if len({*everything.facts, *everything.channels}) > TOP:
        found[f"NL-SRC, top {TOP}"] = training.reduced(full, train, TOP, settings, seed).probabilities(test)
        for name, predicted in others.items():
            # Each model picks its own factors. The SVM cannot, and takes NL-SRC's, as in the paper.
            chosen = (predicted.ranking or list(full.ranking(train)))[:TOP]
            again = baselines.baseline(name, ends.only(chosen), test, seed, predicted.setting)
            found[f"{name}, top {TOP}"] = again.probabilities
    return found


def _reference_scores(cohort: Cohort, fold: Split) -> dict[str, Floats]:
    """The probabilities that each published score gives the fold's test operations."""
    facts = [case.last.facts for case in cohort.cases]
    found = {}
    for name, score in reference_scores.applicable(facts).items():
        totals = np.array([score.total(known) for known in facts])
        if score.intercept:
            found[name] = sigmoid(totals[fold.test])
        else:
            calibration = Calibration.fit(totals[fold.train], cohort.labels[fold.train])
            found[name] = calibration(totals[fold.test])
    return found


def _results(scheme: str, tested: Cohort, pooled: Mapping[str, Floats]) -> StudyTable:
    """One mode's table: a row for each model, from its probabilities pooled over the folds."""
    labels = tested.labels
    rankings = ranking_cells(tested, list(pooled.values()), draws=200)
    rows = []
    for (name, risks), (auroc, auprc, gap) in zip(pooled.items(), rankings, strict=True):
        brier = metrics.brier(labels, risks)
        hl, hl_p = metrics.hosmer_lemeshow(labels, risks)
        rows.append((name, auroc, auprc, brier, hl, hl_p, gap))
    note = f"{len(tested):,} operations and {labels.sum():,.0f} events. Intervals are 95%, by patient."
    if "XGBoost" not in pooled:
        note += f" {baselines.WITHOUT_XGBOOST}"
    return StudyTable(scheme.capitalize(), _COLUMNS, rows, note)
