"""NL-SRC's figures: the most important factors, and one tree."""

from collections.abc import Sequence
from functools import partial

from lightgbm import Booster
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..drawing import (
    COLOURS,
    FAINT,
    GREY,
    WHOLE,
    WITH_OUTCOME,
    WITHOUT_OUTCOME,
    Illustration,
    SvgChart,
    chart,
    percent,
)
from ..manifest import BundleContents
from .model import GbdtModel
from .trees import Node, importance, roots

TOP_FACTORS = 15
TREE_DEPTH = 3


def charts(bundle: BundleContents, _shown: Sequence[Illustration], shade: str) -> list[SvgChart]:
    """The figures for a report. They describe the trees alone, and need no operations."""
    model = GbdtModel(bundle)
    names = [column.name for column in model.features.columns]
    sources = [column.source for column in model.features.columns]
    return [importance_chart(model.booster, sources, shade), tree_chart(model.booster, names)]


def importance_chart(booster: Booster, names: Sequence[str], shade: str = COLOURS[0]) -> SvgChart:
    """A bar chart of the factors with the greatest share of the gain.

    `names` has one for each of the booster's columns. Columns may share a name.
    """
    shares = list(importance(booster, names).items())[:TOP_FACTORS]
    return chart(
        f"The {len(shares)} most important factors",
        "Each fact's or channel's share of the gain of all splits. It says what the trees use, not what "
        "causes the outcome.",
        partial(_draw_importance, shares, shade),
        WHOLE,
        0.7 + 0.22 * len(shares),
    )


def tree_chart(booster: Booster, names: Sequence[str]) -> SvgChart:
    """A diagram of the top of the first tree. `names` has one for each of the booster's columns."""
    return chart(
        f"The first of {booster.num_trees():,} trees",
        f"Its top {TREE_DEPTH} levels. A factor below another matters only on that branch, which is an "
        "interaction. The numbers are log-odds relative to the root; red raises the risk.",
        partial(_draw_tree, roots(booster)[0], names),
        WHOLE,
        3.7,
    )


def _draw_importance(shares: Sequence[tuple[str, float]], shade: str, figure: Figure) -> None:
    axes = figure.subplots()
    names, values = zip(*shares, strict=True)
    bars = axes.barh(names, values, color=shade, height=0.7)
    axes.bar_label(bars, fmt="{:.1%}", padding=4)
    axes.set(ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(percent)
    axes.yaxis.grid(False)


def _draw_tree(root: Node, names: Sequence[str], figure: Figure) -> None:
    axes = figure.subplots()
    axes.set(xlim=(0, 1), ylim=(TREE_DEPTH + 0.3, -0.35))
    axes.set_axis_off()
    _draw_branch(axes, root, names, x=0.5, depth=0, base=_value(root))


def _value(node: Node) -> float:
    return float(node["internal_value" if "split_feature" in node else "leaf_value"])


def _draw_branch(axes: Axes, node: Node, names: Sequence[str], x: float, depth: int, base: float) -> None:
    """Draw a node and all below it, down to `TREE_DEPTH`. Values are shown relative to `base`."""
    box = {"boxstyle": "round,pad=0.45", "facecolor": FAINT, "edgecolor": "none"}
    if "split_feature" not in node or depth == TREE_DEPTH:
        move = _value(node) - base
        box |= {"facecolor": "white", "edgecolor": WITH_OUTCOME if move > 0 else WITHOUT_OUTCOME}
        axes.text(x, depth, f"{move:+.3f}", ha="center", va="center", bbox=box)
        return
    # LightGBM writes a split on presence alone as an enormous threshold, and one at zero as a tiny one.
    cut = node["threshold"]
    test = "is known" if cut > 1e100 else f"\N{LESS-THAN OR EQUAL TO} {round(cut, 9):.4g}"
    axes.text(x, depth, f"{names[node['split_feature']]}\n{test}", ha="center", va="center", bbox=box)
    for side, answer, step in (("left_child", "yes", -1), ("right_child", "no", 1)):
        below = x + step / 2 ** (depth + 2)
        is_default = node["default_left"] == (step < 0)
        takes_missing = node["missing_type"] == "NaN" and is_default and cut < 1e100
        text = f"{answer}, or missing" if takes_missing else answer
        axes.plot([x, below], [depth, depth + 1], color=GREY, linewidth=1)
        label = {"ha": "center", "va": "center", "fontsize": 8.5, "backgroundcolor": "white"}
        axes.text(0.45 * x + 0.55 * below, depth + 0.55, text, label)
        _draw_branch(axes, node[side], names, below, depth + 1, base)
