"""What the trees say: each column's part in a score, importance and interactions."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from lightgbm import Booster

from ..cohort import Indices
from ..inputs import Floats

Node = dict[str, Any]
"""As LightGBM dumps it."""

_GOES_LEFT, _NAN_IS_MISSING = 2, 8  # bits of a split's decision_type


def roots(booster: Booster) -> list[Node]:
    return [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]


def never_zero(booster: Booster) -> Booster:
    """Where training met no missing value, send one the way that most operations went.

    LightGBM would read it as zero, and score a patient of unknown age as a newborn.
    """

    def mended(tree: re.Match[str]) -> str:
        fields = {name: text.split() for name, text in re.findall(r"(?m)^(\w+)=(.*)$", tree[0])}
        # A child below zero is a leaf, numbered from the end.
        sizes = [int(size) for size in (*fields["internal_count"], *reversed(fields["leaf_count"]))]
        splits = zip(
            *(map(int, fields[n]) for n in ("decision_type", "left_child", "right_child")), strict=True
        )
        kinds = (
            kind if kind & _NAN_IS_MISSING else _NAN_IS_MISSING | _GOES_LEFT * (sizes[left] >= sizes[right])
            for kind, left, right in splits
        )
        return re.sub(r"(?m)^decision_type=.*$", f"decision_type={' '.join(map(str, kinds))}", tree[0])

    text = re.sub(r"(?m)^tree_sizes=.*\n", "", booster.model_to_string())
    return Booster(model_str=re.sub(r"(?ms)^Tree=.*?\n\n", mended, text))


def importance(booster: Booster, names: Sequence[str]) -> dict[str, float]:
    """Each name's share of the gain of all splits, highest first. Columns may share a name."""
    gains: Counter[str] = Counter()
    for name, gain in zip(names, booster.feature_importance("gain").tolist(), strict=True):
        gains[name] += gain
    return _shares(gains)


def interactions(booster: Booster, names: Sequence[str]) -> dict[str, float]:
    """Pairs that meet on a path, by their share of the gain of the lower split, highest first."""
    gains: Counter[str] = Counter()

    def visit(node: Node, above: frozenset[str]) -> None:
        if "split_feature" in node:
            name = names[node["split_feature"]]
            for other in sorted(above - {name}):
                gains[" and ".join(sorted((name, other)))] += node["split_gain"]
            for side in ("left_child", "right_child"):
                visit(node[side], above | {name})

    for root in roots(booster):
        visit(root, frozenset())
    return _shares(gains)


def _shares(gains: Counter[str]) -> dict[str, float]:
    total = sum(gains.values()) or 1
    return {name: gain / total for name, gain in gains.most_common()}


class _Leaf(NamedTuple):
    number: int
    value: float
    weight: float
    steps: list[tuple[int, float]]
    """For each split above it, the column and how far the split moved the expected log-odds."""


class Paths:
    """Log-odds with each column's part in them, by following each tree's decision path (Saabas's method).

    The parts add up to the log-odds less a constant. They are worked out once for each leaf, so explaining a
    score costs about as much as making it; exact Shapley values cost many times more.
    """

    def __init__(self, booster: Booster) -> None:
        self._booster, self._width = booster, booster.num_feature()
        trees = [sorted(_leaves(root)) for root in roots(booster)]
        leaves = [leaf for tree in trees for leaf in tree]
        depth = max(len(leaf.steps) for leaf in leaves) or 1
        steps = np.array([leaf.steps + [(0, 0.0)] * (depth - len(leaf.steps)) for leaf in leaves])
        self._columns, self._moves = steps[..., 0].astype(np.intp), steps[..., 1].copy()
        self._values = np.array([leaf.value for leaf in leaves])
        self._first = np.cumsum([0, *map(len, trees[:-1])])

    def explain(self, rows: Floats) -> Iterator[tuple[float, Floats]]:
        reached = np.reshape(self._booster.predict(rows, pred_leaf=True, num_threads=1), (len(rows), -1))
        for leaves in reached + self._first:
            columns, moves = self._columns.take(leaves, 0).ravel(), self._moves.take(leaves, 0).ravel()
            yield float(self._values.take(leaves).sum()), totals(columns, moves, self._width)


def totals(places: Indices, amounts: Floats, count: int = 0) -> Floats:
    return np.asarray(np.bincount(places, amounts, count), np.float64)


def _leaves(node: Node) -> list[_Leaf]:
    if "split_feature" not in node:
        return [_Leaf(node.get("leaf_index", 0), node["leaf_value"], node.get("leaf_count") or 1, [])]
    left, right = _leaves(node["left_child"]), _leaves(node["right_child"])
    expected = _mean(left + right)
    for side in (left, right):
        step = node["split_feature"], _mean(side) - expected
        for leaf in side:
            leaf.steps.append(step)
    return left + right


def _mean(leaves: Sequence[_Leaf]) -> float:
    return sum(leaf.value * leaf.weight for leaf in leaves) / sum(leaf.weight for leaf in leaves)
