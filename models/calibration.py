"""From a model's log-odds to a probability that holds at each stage of an operation."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from .inputs import Floats

MAX_KNOTS = 5
EVENTS_PER_KNOT = 30
MIN_SLOPE = 0.01
"""A slope stays above zero, so that calibration never reverses the order of two risks."""

_EDGE = 1e-9


def logit(probabilities: ArrayLike) -> Floats:
    """The log-odds of probabilities. They are finite, even for a certainty."""
    return np.asarray(special.logit(np.clip(np.asarray(probabilities, np.float64), _EDGE, 1 - _EDGE)))


def sigmoid(log_odds: ArrayLike) -> Floats:
    """The probabilities of log-odds, in float64."""
    return np.asarray(special.expit(np.asarray(log_odds, np.float64)))


def logistic_fit(
    design: Floats, labels: Floats, weights: Floats | None = None, prior: Floats | None = None
) -> Floats:
    """The coefficients of a logistic regression, by Newton's method.

    `prior` pulls on them as weakly as one case does. Without it, they are those of maximum likelihood.
    """
    weight = np.ones(len(labels)) if weights is None else weights
    centre = np.zeros(design.shape[1]) if prior is None else prior
    pull = 1e-9 if prior is None else 0.5
    fitted = np.zeros_like(centre)
    for _ in range(100):
        risk = sigmoid(design @ fitted)
        gradient = design.T @ (weight * (risk - labels)) + pull * (fitted - centre)
        curvature = (design.T * (weight * risk * (1 - risk))) @ design + pull * np.eye(len(centre))
        step = np.linalg.solve(curvature, gradient)
        fitted = fitted - step
        if np.abs(step).max() < 1e-9:
            break
    return fitted


def _rounded(values: Floats) -> tuple[float, ...]:
    return tuple(values.round(6).tolist())


class Calibration(msgspec.Struct, frozen=True):
    """Platt scaling whose slope and intercept move linearly between knots. A stage is a count of bins."""

    knots: tuple[float, ...] = (0.0,)
    slopes: tuple[float, ...] = (1.0,)
    intercepts: tuple[float, ...] = (0.0,)

    @classmethod
    def fit(
        cls,
        log_odds: ArrayLike,
        labels: ArrayLike,
        stages: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> "Calibration":
        """Fit a calibration to held-out predictions, with more knots the more events there are.

        Weigh the moments of one operation so that they add up to 1.
        """
        scores = np.asarray(log_odds, np.float64)
        outcomes = np.asarray(labels, np.float64)
        stage = np.zeros(len(scores)) if stages is None else np.asarray(stages, np.float64)
        weight = np.ones(len(scores)) if weights is None else np.asarray(weights, np.float64)
        count = int(np.clip(weight @ outcomes // EVENTS_PER_KNOT, 1, MAX_KNOTS))
        knots = np.unique(np.quantile(stage, np.linspace(0, 0.95, count)).round())
        shares = np.column_stack([np.interp(stage, knots, unit) for unit in np.eye(len(knots))])
        design = np.hstack([shares * scores[:, None], shares])
        unchanged = np.repeat([1.0, 0.0], len(knots))
        slopes, intercepts = logistic_fit(design, outcomes, weight, unchanged).reshape(2, -1)
        # A flat or reversed fit says that the model knows nothing there: give the rate of the outcome.
        for knot in np.flatnonzero(slopes < MIN_SLOPE):
            share = shares[:, knot] * weight
            rate = (share @ outcomes + 0.5) / (share.sum() + 1)
            slopes[knot] = MIN_SLOPE
            intercepts[knot] = logit(rate) - MIN_SLOPE * share @ scores / share.sum()
        return cls(_rounded(knots), _rounded(slopes), _rounded(intercepts))

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Calibration":
        """Read the calibration that a manifest keeps under `calibration`."""
        return msgspec.convert(stored, cls)

    def stored(self) -> dict[str, Any]:
        """The calibration as a manifest keeps it."""
        return msgspec.structs.asdict(self)

    def __call__(self, log_odds: ArrayLike, stages: ArrayLike = 0) -> Floats:
        """The calibrated probability of each log-odds, at its stage."""
        stage = np.asarray(stages, np.float64)
        slope = np.interp(stage, self.knots, self.slopes)
        intercept = np.interp(stage, self.knots, self.intercepts)
        return sigmoid(slope * np.asarray(log_odds, np.float64) + intercept)
