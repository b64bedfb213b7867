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
INK = "#1d2733"
GREY = "#7b8794"
FAINT = "#e6eaee"
WITH_OUTCOME = "#b3243c"
WITHOUT_OUTCOME = "#8fa3b5"

# Widths in inches, which the page's columns match, so that text is one size throughout.
THIRD = 3.5
HALF = 5.3
WHOLE = 10.8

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
    """A finished chart, with the words and the width that a page sets it with."""

    title: str
    caption: str
    svg: Markup
    columns: int
    """How many of the page's six columns it spans."""


def percent(share: float, _place: object = None) -> str:
    """A share as a tick's label, such as `12.5%`. Matplotlib also passes the tick's place."""
    return f"{round(100 * share, 6):g}%"


def colour(index: int) -> str:
    """The colour of a report's bundle at this index. The colours repeat once they run out."""
    return COLOURS[index % len(COLOURS)]


def chart(
    title: str, caption: str, draw: Callable[[Figure], object], width: float, height: float
) -> SvgChart:
    """Let `draw` fill a figure of this size in inches, and return it as SVG.

    The SVG has no date and no random ids, so the same chart is always the same text.
    """
    with rc_context(_STYLE | {"svg.hashsalt": title}):
        figure = Figure((width, height), layout="constrained")
        draw(figure)
        text = StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = text.getvalue()
    return SvgChart(title, caption, Markup(svg[svg.index("<svg") :]), round(6 * width / WHOLE))
