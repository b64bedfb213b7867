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
"""A split with all below it, or a leaf, as LightGBM dumps it."""

# Bits of a split's decision_type.
_GOES_LEFT = 2
_NAN_IS_MISSING = 8


def roots(booster: Booster) -> list[Node]:
    """The top node of each tree, in the order that they were grown."""
    return [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]


def never_zero(booster: Booster) -> Booster:
    """Where training met no missing value, send one the way that most operations went.

    LightGBM would read it as zero, and score a patient of unknown age as a newborn.
    """
    text = re.sub(r"(?m)^tree_sizes=.*\n", "", booster.model_to_string())
    return Booster(model_str=re.sub(r"(?ms)^Tree=.*?\n\n", _with_missing_routed, text))


def _with_missing_routed(tree: re.Match[str]) -> str:
    """One tree's text, in which each split that had no way for NaN sends it to the larger child."""
    fields = {name: text.split() for name, text in re.findall(r"(?m)^(\w+)=(.*)$", tree[0])}
    # A child below zero is a leaf, numbered from the end.
    sizes = [int(size) for size in (*fields["internal_count"], *reversed(fields["leaf_count"]))]
    splits = zip(fields["decision_type"], fields["left_child"], fields["right_child"], strict=True)
    decision_types = []
    for decision_type, left, right in splits:
        if int(decision_type) & _NAN_IS_MISSING:
            decision_types.append(int(decision_type))
        elif sizes[int(left)] >= sizes[int(right)]:
            decision_types.append(_NAN_IS_MISSING | _GOES_LEFT)
        else:
            decision_types.append(_NAN_IS_MISSING)
    line = "decision_type=" + " ".join(map(str, decision_types))
    return re.sub(r"(?m)^decision_type=.*$", line, tree[0])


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
        self._booster = booster
        self._width = booster.num_feature()
        trees = [sorted(_leaves(root)) for root in roots(booster)]
        leaves = [leaf for tree in trees for leaf in tree]
        depth = max(len(leaf.steps) for leaf in leaves) or 1
        steps = np.array([leaf.steps + [(0, 0.0)] * (depth - len(leaf.steps)) for leaf in leaves])
        self._columns = steps[..., 0].astype(np.intp)  # [leaves, depth]
        self._moves = steps[..., 1].copy()  # [leaves, depth]
        self._values = np.array([leaf.value for leaf in leaves])
        self._first_leaves = np.cumsum([0, *map(len, trees[:-1])])  # [trees]

    def explain(self, rows: Floats) -> Iterator[tuple[float, Floats]]:
        """Each row's log-odds, with every column's part in them."""
        reached = np.reshape(self._booster.predict(rows, pred_leaf=True, num_threads=1), (len(rows), -1))
        for leaves in reached + self._first_leaves:
            columns = self._columns.take(leaves, 0).ravel()
            moves = self._moves.take(leaves, 0).ravel()
            yield float(self._values.take(leaves).sum()), totals(columns, moves, self._width)


def totals(places: Indices, amounts: Floats, count: int = 0) -> Floats:
    """The sum of the amounts at each place, for at least `count` places."""
    return np.asarray(np.bincount(places, amounts, count), np.float64)


def _leaves(node: Node) -> list[_Leaf]:
    """The leaves under a node, each with the steps that lead to it from there."""
    if "split_feature" not in node:
        return [_Leaf(node.get("leaf_index", 0), node["leaf_value"], node.get("leaf_count") or 1, [])]
    left = _leaves(node["left_child"])
    right = _leaves(node["right_child"])
    expected = _mean(left + right)
    for side in (left, right):
        step = node["split_feature"], _mean(side) - expected
        for leaf in side:
            leaf.steps.append(step)
    return left + right


def _mean(leaves: Sequence[_Leaf]) -> float:
    """The expected log-odds over these leaves, weighted by the training rows that reached each."""
    return sum(leaf.value * leaf.weight for leaf in leaves) / sum(leaf.weight for leaf in leaves)
