"""The look that all charts share, and a chart as SVG to set in a page."""

from collections.abc import Callable
from io import StringIO
from typing import Any, NamedTuple

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure

from .inputs import Inputs

COLOURS = ("#0b6aa8", "#d1580a", "#0a8a66", "#a8508a", "#8a7500", "#4c9fd0")
"""One for each bundle, distinct to colour-blind readers."""
INK, GREY, FAINT = "#1d2733", "#7b8794", "#e6eaee"
WITH_OUTCOME, WITHOUT_OUTCOME = "#b3243c", "#8fa3b5"

THIRD, HALF, WHOLE = 3.5, 5.3, 10.8
"""Widths in inches, which the page's columns match, so that text is one size throughout."""

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # names come from users
    "font.size": 9.5,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.7,
}


class Illustration(NamedTuple):
    """An operation that a model's figures may be drawn from, at its last score."""

    inputs: Inputs
    label: bool
    risk: float


class SvgChart(NamedTuple):
    title: str
    caption: str
    svg: Markup
    columns: int
    """Of the page's six."""


def percent(share: float, _place: object = None) -> str:
    """A tick's label."""
    return f"{round(100 * share, 6):g}%"


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def chart(
    title: str, caption: str, draw: Callable[[Figure], object], width: float, height: float
) -> SvgChart:
    with rc_context(_STYLE | {"svg.hashsalt": title}):
        figure, text = Figure((width, height), layout="constrained"), StringIO()
        draw(figure)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = text.getvalue()
    return SvgChart(title, caption, Markup(svg[svg.index("<svg") :]), round(6 * width / WHOLE))
