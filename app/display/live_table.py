"""The open operations as a table for the terminal."""

from collections.abc import Callable
from threading import Lock

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from ...schemas.outputs import MONITOR, AlertEvent, AlertState, Provenance
from ...schemas.timeline import Phase
from ...streams.client import Event
from ...streams.kafka.wall_clock import wall_clock
from . import display_text
from .suite import IN_THEATRE, OperationStatus, SuiteStatus, Trend

_ARROWS = {Trend.RISING: " ↑", Trend.FALLING: " ↓", Trend.STEADY: " →", None: ""}
_FRAME_LINES = 7
"""Lines of the screen that are kept for the headings, a warning and the footnotes."""


class LiveTable:
    """A table with a row for each open operation, or for each that `shows` accepts.

    Feed it events with `update`, and give it to `rich.live.Live`, which may draw from another thread.
    """

    def __init__(
        self, now: Callable[[], int] = wall_clock, shows: Callable[[OperationStatus], bool] | None = None
    ) -> None:
        self._now = now
        self._shows = shows
        self._suite = SuiteStatus()
        self._lock = Lock()
        self.warning: str | None = None
        """Shown above the table."""

    def update(self, event: Event) -> None:
        """Take in a score or an alert. It shows at the next drawing."""
        with self._lock:
            self._suite.update(event)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        with self._lock:
            now = self._now()
            statuses = list(filter(self._shows, self._suite.open_operations(now)))
            statuses.sort(key=lambda status: (status.phase not in IN_THEATRE, status.phase is Phase.BOOKED))
            shown = _fitting(statuses, console.height - _FRAME_LINES) if console.is_terminal else statuses
            table = _table(shown, now)
            simulated = any(status.simulated for status in shown)
        if self.warning:
            yield Text(f" {self.warning} ", "bold white on red")
        yield table
        if len(shown) < len(statuses):
            yield Text(f"and {len(statuses) - len(shown)} more")
        elif not statuses and not self.warning:
            yield Text("No open operations.")
        if simulated:
            yield Text("* From a model trained on simulated data.", "dim")


def _fitting(statuses: list[OperationStatus], lines: int) -> list[OperationStatus]:
    """The operations that fit in so many lines, in the same order. Those with alerts have first claim."""
    kept = set()
    for status in sorted(statuses, key=lambda status: not status.alerts):
        lines -= max(len(status.alerts), 1)
        if lines >= 0:
            kept.add(status.operation_id)
    return [status for status in statuses if status.operation_id in kept]


def _table(statuses: list[OperationStatus], now: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False, pad_edge=False)
    outcomes = sorted({name for status in statuses for name in status.series}, key=display_text.outcome_order)
    for heading in ("theatre", "operation", "phase", *outcomes, "alerts", "data age"):
        # On a narrow screen the names give way, never a score or an alert.
        table.add_column(_text(heading), no_wrap=heading not in ("theatre", "operation"))
    for status in statuses:
        table.add_row(
            _text(status.location or "-"),
            _text(status.operation_id),
            _text(display_text.plain(status.phase)),
            *(_score(status, outcome, now) for outcome in outcomes),
            Text("\n").join(map(_alert, status.alerts)),
            Text(display_text.duration(now - status.data_at) if status.data_at else "-", justify="right"),
        )
    return table


def _score(status: OperationStatus, outcome: str, now: int) -> Text:
    """The cell for one outcome: its probability and trend, starred if the model learnt on simulated data."""
    series = status.series.get(outcome)
    if series is None or series.newest.probability is None:
        return Text("no score", "dim italic")
    if status.overdue(series, now):
        return Text("overdue", "italic")
    mark = "*" if series.newest.provenance is Provenance.SIMULATED else ""
    return Text(f"{display_text.percent(series.newest.probability)}{mark}{_ARROWS[series.trend]}", "bold")


def _alert(event: AlertEvent) -> Text:
    if event.subject == MONITOR:
        return Text("monitor silent", "bold cyan")
    if event.state is AlertState.ESCALATED:
        return _text(f"▲▲ {event.subject}", "bold red")
    return _text(f"▲ {event.subject}", "bold yellow")


def _text(text: str, style: str = "") -> Text:
    """Text for one line of a cell. It is never read as markup, and its control codes are escaped."""
    return Text(display_text.printable(text), style, no_wrap=True, overflow="ellipsis")
