"""An operation's chart: the facts and series that follow from its HIS events, in any order of arrival."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...models.inputs import FactValue
from ...schemas.his import HisEvent
from ...schemas.kinds import KINDS, ChartEntry, Measured, Stated
from ...schemas.record import NEVER
from ...schemas.timeline import standing
from ...schemas.units import plain_name
from .derived import derived

__all__ = ["Chart", "Series", "standing"]

Series = tuple[list[int], list[float]]
"""Times, and the value at each."""


@dataclass(slots=True)
class Chart:
    """The facts up to a horizon, under the names that `models.inputs` lists."""

    facts: dict[str, FactValue] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)
    latest_at: int = 0
    """The time of the last event that it took, up to the horizon."""
    _charted: dict[str, FactValue] = field(default_factory=dict)
    """The facts without those that are derived."""
    _shared: dict[str, Series] = field(default_factory=dict)
    """The series of the chart that this one is being built from, which must not change."""

    @classmethod
    def of(cls, revisions: Iterable[HisEvent], horizon: int = NEVER) -> "Chart":
        """The chart of whichever of these events stand."""
        return cls().after(standing(revisions), horizon)

    def after(self, events: Iterable[HisEvent], horizon: int) -> "Chart":
        """A new chart, with standing events that happened after all of this one's."""
        chart = Chart(
            series=dict(self.series),
            latest_at=self.latest_at,
            _charted=dict(self._charted),
            _shared=self.series,
        )
        for event in events:
            chart._take(event, horizon)
        chart.facts = derived(chart._charted) | chart._charted
        chart._shared = {}
        return chart

    def _take(self, event: HisEvent, horizon: int) -> None:
        """Enter what the event says, unless it is past the horizon and of a kind that changes with time."""
        body = event.body
        kind = KINDS[type(body)]
        in_time = event.occurred_at <= horizon
        if kind.chart is None or not (in_time or kind.timeless):
            return
        for entry in kind.chart(body):
            self._enter(entry, event.occurred_at)
        if in_time:
            self.latest_at = event.occurred_at

    def _enter(self, entry: ChartEntry, at: int) -> None:
        """Set a fact. A measurement or a running total also extends the series of that name."""
        if isinstance(entry, Stated):
            self._state(entry.name, entry.value)
        elif isinstance(entry, Measured):
            self._append(entry.name, at, entry.value)
        else:
            so_far = self.series[entry.name][1][-1] if entry.name in self.series else 0
            self._append(entry.name, at, so_far + entry.amount)

    def _state(self, name: str, value: FactValue | None) -> None:
        if isinstance(value, str):
            text = plain_name(value)
            if text not in ("", "unknown"):
                self._charted[name] = text
        elif isinstance(value, frozenset):
            self._charted[name] = value
        elif value is not None:
            self._charted[name] = float(value)

    def _append(self, name: str, at: int, value: float) -> None:
        """Add a point to a series, copying it first if the earlier chart shares it."""
        series = self.series.setdefault(name, ([], []))
        if series is self._shared.get(name):
            series = (series[0].copy(), series[1].copy())
            self.series[name] = series
        times, values = series
        times.append(at)
        values.append(value)
        self._charted[name] = float(value)
