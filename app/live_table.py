"""The open operations as a table for the terminal."""

from collections.abc import Callable
from threading import Lock

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from ..schemas.outputs import MONITOR, AlertState, Provenance
from ..streams.client import Event, wall_clock
from . import words
from .suite import IN_THEATRE, Case, Series, Suite, Trend

_ARROWS = {Trend.RISING: " ↑", Trend.FALLING: " ↓", Trend.STEADY: " →", None: ""}
_FRAME_LINES = 7


class LiveTable:
    """Feed it events with `update`, and give it to `rich.live.Live`, which may draw from another thread."""

    def __init__(
        self, now: Callable[[], int] = wall_clock, shows: Callable[[Case], bool] | None = None
    ) -> None:
        self._now, self._shows = now, shows
        self._suite, self._lock = Suite(), Lock()
        self.warning: str | None = None
        """Shown above the table."""

    def update(self, event: Event) -> None:
        with self._lock:
            self._suite.update(event)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for heading in ("Theatre", "Operation", "Phase", "Pain", "Surgical", "Alerts", "Data age"):
            table.add_column(heading, no_wrap=heading in ("Phase", "Data age"), overflow="fold")
        with self._lock:
            now = self._now()
            cases = list(filter(self._shows, self._suite.open_cases(now)))
            shown = _fitting(cases, console.height - _FRAME_LINES) if console.is_terminal else cases
            for case in shown:
                table.add_row(*_row(case, now))
            scores = [series.newest for case in cases for series in case.series.values()]
        if self.warning:
            yield Text(f" {self.warning} ", "bold white on red")
        yield table
        if len(shown) < len(cases) or not cases:
            yield Text(f"and {len(cases) - len(shown)} more" if cases else "No open operations.")
        if any(score.provenance is Provenance.SIMULATED for score in scores):
            yield Text("* From a model trained on simulated data.", "dim")


def _fitting(cases: list[Case], lines: int) -> list[Case]:
    """When not all fit the screen, those with alerts stay, then those in theatre."""
    kept = set()
    for case in sorted(cases, key=lambda case: (not case.alerts, case.phase not in IN_THEATRE)):
        lines -= max(len(case.alerts), len(case.surgical), 1)
        if lines >= 0:
            kept.add(case.operation_id)
    return [case for case in cases if case.operation_id in kept]


def _row(case: Case, now: int) -> list[Text]:
    pain = case.series.get("pain")
    surgical = [
        _text(f"{series.newest.outcome} ", "dim") + _score(case, series, now) for series in case.surgical
    ]
    alerts = [
        _text("! monitor silent", "bold cyan")
        if event.subject == MONITOR
        else _text(f"▲▲ {event.subject}", "bold red")
        if event.state is AlertState.ESCALATED
        else _text(f"▲ {event.subject}", "bold yellow")
        for event in case.alerts
    ]
    return [
        _text(case.location or "-"),
        _text(case.operation_id),
        _text(words.phase(case.phase)),
        _score(case, pain, now) if pain else Text("-"),
        Text("\n").join(surgical) or Text("-"),
        Text("\n").join(alerts),
        Text(words.duration(now - case.data_at) if case.data_at else "-", justify="right"),
    ]


def _score(case: Case, series: Series, now: int) -> Text:
    score = series.newest
    if score.probability is None:
        return Text(words.reason(score.reason), "italic not dim")
    if case.overdue(series, now):
        return Text("score overdue", "italic not dim")
    mark = "*" if score.provenance is Provenance.SIMULATED else ""
    return Text(f"{words.percent(score.probability)}{mark}{_ARROWS[series.trend]}", "bold not dim")


def _text(text: str, style: str = "") -> Text:
    """A sender's text must reach the terminal as neither markup nor control codes."""
    return Text("".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text), style)
