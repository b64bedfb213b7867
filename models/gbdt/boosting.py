"""Growing trees, and NL-SRC's multi-level grid search. All of it sees training rows alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from lightgbm import Booster
from lightgbm.basic import LightGBMError

from ...schemas.record import InvalidInput
from ..inputs import Floats
from .rows import Rows
from .settings import PARAMETERS, GbdtSettings, Value

Parameters = Mapping[str, Value]

SEARCH_LEARNING_RATE = 0.15
SEARCH_ROWS_PER_EVENT = 15
"""A search compares quick fits: large steps, last moments, and a sample of the rows without the outcome."""

_STRIDE = 0.5  # the loss is looked at each time the trees' learning rates add up to this
_PATIENCE = 4


class CrossFit(NamedTuple):
    trees: int
    loss: float
    log_odds: Floats
    """For each row, from trees that never saw its patient."""


def log_odds(booster: Booster, values: Floats, first: int = 0, count: int = -1) -> Floats:
    return np.asarray(booster.predict(values, first, count, raw_score=True, num_threads=1))


def grow(rows: Rows, parameters: Parameters, trees: int, seed: int, start: Booster | None = None) -> Booster:
    options = _options(rows, parameters, seed)
    data = lightgbm.Dataset(rows.values, rows.labels, weight=rows.weights, params=options)
    return lightgbm.train(options, data, trees, init_model=start)


def cross_fit(
    rows: Rows, parameters: Parameters, settings: GbdtSettings, seed: int, start: Booster | None = None
) -> CrossFit:
    """Grow trees on all the inner folds in step, until the held-out loss stops falling."""
    options = _options(rows, parameters, seed)
    offset = log_odds(start, rows.values) if start else None
    folds = rows.folds(settings.inner_folds, seed)
    try:
        data = lightgbm.Dataset(
            rows.values, rows.labels, weight=rows.weights, init_score=offset, params=options
        )
        boosters = [Booster(options, data.subset(fold.train.tolist())) for fold in folds]
    except LightGBMError as error:
        raise InvalidInput("bad-setting", f"[gbdt]: LightGBM refused a parameter: {error}") from None
    held = [rows.values[fold.test] for fold in folds]
    scores = np.zeros(len(rows.labels)) if offset is None else offset.copy()
    stride = min(max(round(_STRIDE / parameters["learning_rate"]), 1), settings.max_trees)
    best = CrossFit(0, np.inf, scores)
    for trees in range(stride, settings.max_trees + 1, stride):
        for booster, fold, values in zip(boosters, folds, held, strict=True):
            before = booster.current_iteration()
            for _ in range(stride):
                booster.update()
            if booster.current_iteration() > before:
                scores[fold.test] += log_odds(booster, values, before)
        loss = float(np.average(np.logaddexp(0, scores) - rows.labels * scores, weights=rows.weights))
        if loss < best.loss:
            best = CrossFit(trees, loss, scores.copy())
        elif trees >= best.trees + _PATIENCE * stride:
            break
    return best


def search(rows: Rows, settings: GbdtSettings, seed: int) -> dict[str, Value]:
    """One small group at a time, and within it one parameter at a time with the others held still."""
    best = PARAMETERS | settings.parameters
    quick = rows.ends().thinned(SEARCH_ROWS_PER_EVENT, seed)
    losses: dict[tuple[Value, ...], float] = {}

    def loss(parameters: dict[str, Value]) -> float:
        key = tuple(parameters.values())
        if key not in losses:
            rate = parameters["learning_rate"] * SEARCH_LEARNING_RATE / PARAMETERS["learning_rate"]
            losses[key] = cross_fit(
                quick, parameters | {"learning_rate": min(rate, 0.3)}, settings, seed
            ).loss
        return losses[key]

    for group in settings.grid:
        for name, values in group.items():
            if name not in settings.parameters:
                best = min([best, *(best | {name: value} for value in values)], key=loss)
    return best


def _options(rows: Rows, parameters: Parameters, seed: int) -> dict[str, Any]:
    return {
        **parameters,
        "objective": "binary",
        "metric": "none",
        "num_leaves": min(2 ** max(int(parameters["max_depth"]), 1), 64),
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
