"""Growing trees, and NL-SRC's multi-level grid search. All of it sees training rows alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from lightgbm import Booster

from ..inputs import Floats
from ..metrics import log_losses
from .rows import TrainingRows
from .settings import PARAMETERS, GbdtSettings, Value
from .trees import never_zero

Parameters = Mapping[str, Value]

SEARCH_SPEED = 4
SEARCH_ROWS_PER_EVENT = 15
"""A search compares quick fits: large steps, last moments, and a sample of the rows without the outcome."""

_STRIDE = 0.5  # the loss is looked at each time the trees' learning rates add up to this
_PATIENCE = 4


class CrossFit(NamedTuple):
    """The best point of an inner cross-validation: how many trees, and their held-out loss."""

    trees: int
    loss: float
    log_odds: Floats
    """For each row, from trees that never saw its patient."""


def log_odds(booster: Booster, values: Floats, first: int = 0, count: int = -1) -> Floats:
    """Each row's log-odds before calibration, from `count` trees starting at `first`, or else from all."""
    return np.asarray(booster.predict(values, first, count, raw_score=True, num_threads=1))


def grow(
    rows: TrainingRows, parameters: Parameters, trees: int, seed: int, start: Booster | None = None
) -> Booster:
    """Grow this many trees on all the rows. With `start`, they are added to its trees."""
    options = _options(rows, parameters, seed)
    data = lightgbm.Dataset(rows.values, rows.labels, weight=rows.weights, params=options)
    return never_zero(lightgbm.train(options, data, trees, init_model=start))


def cross_fit(
    rows: TrainingRows,
    parameters: Parameters,
    settings: GbdtSettings,
    seed: int,
    start: Booster | None = None,
) -> CrossFit:
    """Grow trees on all the inner folds in step, until the held-out loss stops falling."""
    options = _options(rows, parameters, seed)
    offset = log_odds(start, rows.values) if start else None
    folds = rows.folds(settings.inner_folds, seed)
    data = lightgbm.Dataset(rows.values, rows.labels, weight=rows.weights, init_score=offset, params=options)
    boosters = [Booster(options, data.subset(fold.train.tolist())) for fold in folds]
    held_out = [rows.values[fold.test] for fold in folds]
    scores = np.zeros(len(rows.labels)) if offset is None else offset.copy()
    stride = min(max(round(_STRIDE / parameters["learning_rate"]), 1), settings.max_trees)
    best = CrossFit(0, np.inf, scores)
    for trees in range(stride, settings.max_trees + 1, stride):
        for booster, fold, values in zip(boosters, folds, held_out, strict=True):
            before = booster.current_iteration()
            for _ in range(stride):
                booster.update()
            if booster.current_iteration() > before:
                scores[fold.test] += log_odds(booster, values, before)
        loss = float(_losses(rows, scores).sum())
        if loss < best.loss:
            best = CrossFit(trees, loss, scores.copy())
        elif trees >= best.trees + _PATIENCE * stride:
            break
    return best


def search(rows: TrainingRows, settings: GbdtSettings, seed: int) -> dict[str, Value]:
    """Search the grid for the parameters with the lowest held-out loss.

    It takes one small group at a time, and within it one parameter at a time with the others held still.
    A value must win by a standard error. With a few hundred events, the bare lowest loss is mostly luck.
    """
    best = PARAMETERS | settings.parameters
    quick = rows.ends().thinned(SEARCH_ROWS_PER_EVENT, seed)
    tried: dict[tuple[Value, ...], Floats] = {}

    def losses(parameters: dict[str, Value]) -> Floats:
        key = tuple(parameters.values())
        if key not in tried:
            rate = min(parameters["learning_rate"] * SEARCH_SPEED, 0.3)
            inner = cross_fit(quick, parameters | {"learning_rate": rate}, settings, seed)
            tried[key] = _losses(quick, inner.log_odds)
        return tried[key]

    for group in settings.grid:
        for name, values in group.items():
            if values and name not in settings.parameters:
                candidates = [best | {name: value} for value in values]
                rival = min(candidates, key=lambda candidate: losses(candidate).sum())
                gains = losses(best) - losses(rival)
                standard_error = gains.std() / len(gains) ** 0.5
                if gains.mean() > standard_error:
                    best = rival
    return best


def _losses(rows: TrainingRows, scores: Floats) -> Floats:
    return log_losses(rows.labels, scores) * rows.weights


def _options(rows: TrainingRows, parameters: Parameters, seed: int) -> dict[str, Any]:
    """All that LightGBM is told: the parameters, the monotone constraints, and what makes it repeatable."""
    return {
        **parameters,
        "objective": "binary",
        "metric": "none",
        "num_leaves": min(2 ** int(parameters["max_depth"]), 64),
        "min_data_in_leaf": 10,
        "bagging_freq": 1,
        "monotone_constraints": [column.monotone for column in rows.columns],
        "feature_pre_filter": False,
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,
        "verbosity": -1,
    }
