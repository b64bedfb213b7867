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


class LiveTable:
    """Feed it events with `update`, and give it to `rich.live.Live`, which may draw from another thread."""

    def __init__(
        self, now: Callable[[], int] = wall_clock, shows: Callable[[OperationStatus], bool] | None = None
    ) -> None:
        self._now, self._shows = now, shows
        self._suite, self._lock = SuiteStatus(), Lock()
        self.warning: str | None = None
        """Shown above the table."""

    def update(self, event: Event) -> None:
        with self._lock:
            self._suite.update(event)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        with self._lock:
            now = self._now()
            cases = list(filter(self._shows, self._suite.open_cases(now)))
            cases.sort(key=lambda case: (case.phase not in IN_THEATRE, case.phase is Phase.BOOKED))
            shown = _fitting(cases, console.height - _FRAME_LINES) if console.is_terminal else cases
            table = _table(shown, now)
            simulated = any(case.simulated for case in shown)
        if self.warning:
            yield Text(f" {self.warning} ", "bold white on red")
        yield table
        if len(shown) < len(cases) or not (cases or self.warning):
            yield Text(f"and {len(cases) - len(shown)} more" if cases else "No open operations.")
        if simulated:
            yield Text("* From a model trained on simulated data.", "dim")


def _fitting(cases: list[OperationStatus], lines: int) -> list[OperationStatus]:
    """When not all fit the screen, those with alerts stay."""
    kept = set()
    for case in sorted(cases, key=lambda case: not case.alerts):
        lines -= max(len(case.alerts), 1)
        if lines >= 0:
            kept.add(case.operation_id)
    return [case for case in cases if case.operation_id in kept]


def _table(cases: list[OperationStatus], now: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False, pad_edge=False)
    outcomes = sorted({name for case in cases for name in case.series}, key=display_text.outcome_order)
    for heading in ("theatre", "operation", "phase", *outcomes, "alerts", "data age"):
        # On a narrow screen the names give way, never a score or an alert.
        table.add_column(_text(heading), no_wrap=heading not in ("theatre", "operation"))
    for case in cases:
        table.add_row(
            _text(case.location or "-"),
            _text(case.operation_id),
            _text(display_text.plain(case.phase)),
            *(_score(case, outcome, now) for outcome in outcomes),
            Text("\n").join(map(_alert, case.alerts)),
            Text(display_text.duration(now - case.data_at) if case.data_at else "-", justify="right"),
        )
    return table


def _score(case: OperationStatus, outcome: str, now: int) -> Text:
    series = case.series.get(outcome)
    if series is None or series.newest.probability is None:
        return Text("no score", "dim italic")
    if case.overdue(series, now):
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
    """Never read as markup."""
    return Text(display_text.printable(text), style, no_wrap=True, overflow="ellipsis")
