"""Both papers' baselines. Each is scaled, tuned and calibrated on its training rows alone."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from sklearn import ensemble
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from ...models.calibration import Calibration, logit
from ...models.gbdt.rows import TrainingRows
from ...models.inputs import Floats
from ...models.metrics import best_threshold, log_losses

INNER_FOLDS = 3


class Baseline(NamedTuple):
    """A kind of classifier, and the grid of values over which its one setting is tuned."""

    make: Callable[[Any, int], Any]
    """Builds the classifier from one value of the grid and a seed."""
    grid: Sequence[float]
    per_event: int
    """At most so many rows without the outcome for each with it. Calibration makes up for those left out."""


class Predicted(NamedTuple):
    """A baseline's probabilities for the test rows, and what it learnt from the training rows."""

    probabilities: Floats
    threshold: float
    ranking: list[str]
    """Facts and channels from the most important, if the model can tell."""
    setting: float
    """The value of its grid that won."""


def _scaled(model: Any) -> Pipeline:
    """The model behind a pipeline that fills in missing values, standardises and clips."""
    # Clipping keeps one wild laboratory value from deciding a distance or a linear score.
    clip = FunctionTransformer(lambda values: values.clip(-5, 5))
    filled = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
    return make_pipeline(filled, StandardScaler(), clip, model)


def _logistic(c: float, seed: int) -> Pipeline:
    return _scaled(LogisticRegression(C=c, max_iter=500))


def _xgboost(depth: int, seed: int) -> Any:
    from xgboost import XGBClassifier

    return XGBClassifier(
        n_estimators=200,
        learning_rate=0.06,
        max_depth=depth,
        subsample=0.8,
        colsample_bytree=0.4,
        max_bin=64,
        reg_lambda=10,
        n_jobs=1,
        random_state=seed,
    )


def _forest(kind: Any) -> Callable[[int, int], Any]:
    return lambda leaf, seed: kind(100, min_samples_leaf=leaf, random_state=seed)


def _bagging(leaf: int, seed: int) -> Any:
    tree = DecisionTreeClassifier(min_samples_leaf=leaf)
    return ensemble.BaggingClassifier(tree, 20, max_samples=0.5, random_state=seed)


def _cart(leaf: int, seed: int) -> Any:
    return DecisionTreeClassifier(criterion="entropy", min_samples_leaf=leaf, random_state=seed)


BASELINES = {
    "logistic regression": Baseline(_logistic, (0.003, 0.03, 0.3), 200),
    "SVM": Baseline(lambda c, _: _scaled(SVC(C=c, class_weight="balanced")), (0.2, 1), 5),
    "kNN": Baseline(lambda k, _: _scaled(KNeighborsClassifier(k, weights="distance")), (10, 40), 10),
    "CART": Baseline(_cart, (20, 60, 200), 200),
    "bagging": Baseline(_bagging, (5, 20), 20),
    "random forest": Baseline(_forest(ensemble.RandomForestClassifier), (3, 15), 20),
    "extra trees": Baseline(_forest(ensemble.ExtraTreesClassifier), (3, 15), 20),
    "XGBoost": Baseline(_xgboost, (2, 4), 40),
}  # fmt: skip

WITHOUT_XGBOOST = "XGBoost is left out: `pip install 'periop[baselines]'` adds it."


def available(names: Sequence[str] = tuple(BASELINES)) -> list[str]:
    """Those of the named baselines that can run here. XGBoost is an optional install."""
    return [name for name in names if name != "XGBoost" or find_spec("xgboost")]


def baseline(
    name: str, train: TrainingRows, test: TrainingRows, seed: int, setting: float | None = None
) -> Predicted:
    """Tune, fit and calibrate one baseline on `train`, and score `test` with it.

    Both are as `TrainingRows.of(cohort)` gives them: each operation's last moment. `setting` skips the
    search.
    """
    make, grid, per_event = BASELINES[name]
    rows = train.thinned(per_event, seed)
    folds = rows.folds(INNER_FOLDS, seed)

    def fitted(setting: float, part: TrainingRows) -> Any:
        return make(min(setting, len(part.labels)), seed).fit(part.values, part.labels)

    def tried(setting: float) -> tuple[float, float, Calibration, Floats]:
        """The setting's cross-validated log loss, the setting, and its calibration and held-out risks."""
        scores = np.empty(len(rows.labels))
        for fold in folds:
            model = fitted(setting, rows.take(fold.train))
            scores[fold.test] = _scores(model, rows.values[fold.test])
        calibration = Calibration.fit(scores, rows.labels, weights=rows.weights)
        risks = calibration(scores)
        loss = float(log_losses(rows.labels, logit(risks)) @ rows.weights)
        return loss, setting, calibration, risks

    candidates = grid if setting is None else [setting]
    _, setting, calibration, risks = min(map(tried, candidates), key=lambda trial: trial[0])
    model = fitted(setting, rows)
    probabilities = calibration(_scores(model, test.under(train.spec).values))
    return Predicted(probabilities, best_threshold(rows.labels, risks), _ranking(model, rows), setting)


def _scores(model: Any, values: Floats) -> Floats:
    """A model's uncalibrated scores: its decision function, or else its log-odds."""
    if hasattr(model, "decision_function"):
        return np.asarray(model.decision_function(values))
    return logit(0.001 + 0.998 * model.predict_proba(values)[:, 1])  # a pure leaf is not certainty


def _ranking(model: Any, rows: TrainingRows) -> list[str]:
    """Facts and channels from the most important, or none if the model cannot tell."""
    classifier = model[-1] if isinstance(model, Pipeline) else model
    if isinstance(classifier, LogisticRegression):
        weights = abs(classifier.coef_[0])
    else:
        weights = getattr(classifier, "feature_importances_", ())
    totals: dict[str, float] = {}
    for column, weight in zip(rows.columns, weights, strict=False):  # the missing-value flags come last
        totals[column.source] = totals.get(column.source, 0) + weight
    return sorted(totals, key=lambda source: -totals[source])
