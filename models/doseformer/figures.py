"""DoseFormer's figures: what its embeddings and its attention look like on these operations."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from ..drawing import (
    GREY,
    HALF,
    INK,
    WHOLE,
    WITH_OUTCOME,
    WITHOUT_OUTCOME,
    Illustration,
    SvgChart,
    chart,
    percent,
)
from ..inputs import Floats, Inputs, InputSpec
from ..manifest import BundleContents
from .model import DoseFormerModel

FEWEST = 10
INTERVALS = 10
HEAT_ROWS = 60
GRAPH_NODES = 30
_CURVES = ("heart_rate", "art_sys", "nibp_sys", "spo2", "dose:opioid")
_KINDS = ((False, "without the outcome", WITHOUT_OUTCOME), (True, "with the outcome", WITH_OUTCOME))


class Shown(NamedTuple):
    """An illustrated operation, with the embedding and the attention of its last score."""

    inputs: Inputs
    label: bool
    risk: float
    embedding: Floats
    """Scaled to a length of 1, so that the product of two is their cosine."""
    attention: Floats


def charts(bundle: BundleContents, operations: Sequence[Illustration], _shade: str = INK) -> list[SvgChart]:
    """The paper's figures for these operations. There are none if either label is lacking."""
    model = DoseFormerModel(bundle)
    shown = _with_internals(model, operations)
    kinds = [[one for one in shown if one.label == label] for label, _, _ in _KINDS]
    if len(shown) < FEWEST or not all(kinds):
        return []
    theta = model.settings.shape.theta
    nodes = [one for kind in kinds for one in _evenly_spaced(kind, GRAPH_NODES // 2)]
    medians = [kind[len(kind) // 2] for kind in kinds]
    return [
        chart(
            "Embeddings (t-SNE)",
            f"{len(shown):,} operations at their last score. Only nearness has a meaning.",
            partial(_draw_embeddings, shown),
            HALF,
            4.2,
        ),
        chart(
            "Similarity graph",
            f"Some operations of each kind, by risk. An edge is a cosine similarity over {theta:g}; the dark "
            "edges are the upper quartile.",
            partial(_draw_graph, nodes, theta),
            HALF,
            4.2,
        ),
        chart(
            "Attention by interval",
            "The last score's mean attention on each tenth of the operation. Dashed is even attention.",
            partial(_draw_intervals, kinds),
            HALF,
            3.5,
        ),
        chart(
            "Attention heat map",
            "One operation to a row, the highest risk at the top. A red mark is an outcome.",
            partial(_draw_heat_map, _evenly_spaced(shown, HEAT_ROWS), model.spec),
            HALF,
            3.5,
        ),
        chart(
            "Two patients side by side",
            "The operation with the median risk among those without the outcome, and among those with it.",
            partial(_draw_pair, medians, model.spec),
            WHOLE,
            5.2,
        ),
    ]


def _with_internals(model: DoseFormerModel, operations: Sequence[Illustration]) -> list[Shown]:
    """The operations that have any bins, the highest risk first, each with the inside of its score."""
    shown = []
    for inputs, label, risk in sorted(operations, key=lambda one: -one.risk):
        if len(inputs.bins):
            embedding, attention = model.read(inputs)
            unit = embedding / (np.linalg.norm(embedding) or 1)
            shown.append(Shown(inputs=inputs, label=label, risk=risk, embedding=unit, attention=attention))
    return shown


def _evenly_spaced(shown: list[Shown], count: int) -> list[Shown]:
    """Up to `count` of the operations, from the first to the last."""
    places = np.unique(np.linspace(0, len(shown) - 1, count).astype(int))
    return [shown[place] for place in places]


def _scatter(figure: Figure, axes: Axes, points: Floats, shown: list[Shown], size: int) -> None:
    """Draw a dot for each operation, coloured by its outcome, with a legend and no axes."""
    for label, name, shade in _KINDS:
        own = points[[one.label == label for one in shown]]
        axes.scatter(own[:, 0], own[:, 1], size, shade, label=name, linewidths=0, alpha=0.9, zorder=2)
    axes.set_axis_off()
    figure.legend(loc="outside lower center", ncols=2)


def _draw_embeddings(shown: list[Shown], figure: Figure) -> None:
    axes = figure.subplots()
    layout = TSNE(perplexity=min(30, (len(shown) - 1) / 3), init="random", max_iter=500, random_state=0)
    points = layout.fit_transform(np.array([one.embedding for one in shown]))
    _scatter(figure, axes, points, shown, size=13)


def _draw_graph(shown: list[Shown], theta: float, figure: Figure) -> None:
    """Set the operations round a circle in order of risk, and join those more similar than `theta`."""
    axes = figure.subplots()
    shown = sorted(shown, key=lambda one: -one.risk)
    angles = np.linspace(0, 2 * np.pi, len(shown), endpoint=False)
    points = np.column_stack([np.sin(angles), np.cos(angles)])
    embeddings = np.array([one.embedding for one in shown])
    similarity = embeddings @ embeddings.T
    pairs = np.argwhere(np.triu(similarity > theta, 1))
    if len(pairs):
        weights = similarity[pairs[:, 0], pairs[:, 1]]
        strong = weights >= np.quantile(weights, 0.75)
        for chosen, shade, alpha in ((~strong, GREY, 0.22), (strong, INK, 0.75)):
            lines = LineCollection(list(points[pairs[chosen]]), colors=shade, linewidths=0.8, alpha=alpha)
            axes.add_collection(lines).set_zorder(1)
    for (x, y), one in zip(points * 1.15, shown, strict=True):
        axes.text(x, y, f"{one.risk:.0%}", ha="center", va="center", fontsize=7.5)
    axes.set(aspect=1, xlim=(-1.25, 1.25), ylim=(-1.22, 1.22))
    _scatter(figure, axes, points, shown, size=70)


def interval_shares(attention: Floats) -> Floats:
    """Attention on each of `INTERVALS` equal parts. A bin that straddles two is shared between them."""
    edges = np.linspace(0, len(attention), INTERVALS + 1)
    so_far: Floats = np.interp(edges, np.arange(len(attention) + 1), np.append(0, attention.cumsum()))
    return np.diff(so_far)


def _draw_intervals(kinds: list[list[Shown]], figure: Figure) -> None:
    axes = figure.subplots()
    places = np.arange(1, INTERVALS + 1)
    for kind, (label, name, shade) in zip(kinds, _KINDS, strict=True):
        shares = np.mean([interval_shares(one.attention) for one in kind], axis=0)
        axes.bar(places + (0.2 if label else -0.2), shares, 0.38, color=shade, label=name)
    axes.axhline(1 / INTERVALS, linestyle="--", color=INK, linewidth=0.8)
    axes.set(xlabel="Tenth of the operation", ylabel="Share of attention", xticks=places)
    axes.yaxis.set_major_formatter(percent)
    axes.xaxis.grid(False)
    figure.legend(loc="outside upper center", ncols=2)


def _draw_heat_map(shown: list[Shown], spec: InputSpec, figure: Figure) -> None:
    axes = figure.subplots()
    grid = np.full((len(shown), max(len(one.attention) for one in shown)), np.nan)
    for row, one in zip(grid, shown, strict=True):
        row[: len(one.attention)] = one.attention * len(one.attention)
    hours = grid.shape[1] * spec.bin_s / 3600
    extent = (0, hours, len(shown), 0)
    top = np.nanquantile(grid, 0.99)
    image = axes.imshow(grid, "Blues", aspect="auto", extent=extent, interpolation="none", vmin=0, vmax=top)
    marks = [row + 0.5 for row, one in enumerate(shown) if one.label]
    axes.plot([-0.015 * hours] * len(marks), marks, "s", color=WITH_OUTCOME, markersize=2.6)
    axes.set(xlabel="Hours from the start", yticks=[], xlim=(-0.03 * hours, hours))
    axes.spines["left"].set_visible(False)
    axes.grid(False)
    figure.colorbar(image, label="Times even attention")


def _columns_to_draw(pair: list[Shown], spec: InputSpec) -> list[int]:
    """Four channels: first those measured in both operations, and among equals those in `_CURVES`."""
    measured_in = sum((~np.isnan(one.inputs.bins)).any(axis=0).astype(int) for one in pair)
    ranks = {name: rank for rank, name in enumerate(_CURVES)}
    preference = [ranks.get(name, len(ranks)) for name in spec.channels]
    order = np.lexsort(np.array([preference, np.negative(measured_in)]))
    columns: list[int] = order[:4].tolist()
    return columns


def _draw_pair(pair: list[Shown], spec: InputSpec, figure: Figure) -> None:
    """Give each operation a column of panels: its channels over time, and its attention below them."""
    columns = _columns_to_draw(pair, spec)
    grid = figure.subplots(len(columns) + 1, 2, sharex="col", sharey="row", squeeze=False)
    for panels, one, (_, name, shade) in zip(grid.T, pair, _KINDS, strict=True):
        edges = np.arange(len(one.attention) + 1) * spec.bin_s / 3600
        for axes, column in zip(panels, columns, strict=False):
            values = one.inputs.bins[:, column]
            known = ~np.isnan(values)
            axes.plot((edges[1:] + edges[:-1])[known] / 2, values[known], ".-", color=shade, markersize=4)
        panels[0].set_title(f"{name.capitalize()}: scored {one.risk:.0%}")
        panels[-1].stairs(one.attention, edges, fill=True, color=shade)
        panels[-1].set(xlabel="Hours from the start")
        panels[-1].yaxis.set_major_formatter(percent)
    labels = [spec.channels[column] for column in columns] + ["attention"]
    for axes, label in zip(grid[:, 0], labels, strict=True):
        axes.set_ylabel(label)
    figure.align_ylabels()
