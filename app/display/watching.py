"""Risks and alerts in the terminal: a live table, or one line for each event."""

import asyncio
import json
import sys
from collections.abc import Collection
from dataclasses import dataclass

import msgspec
from rich.live import Live

from ...schemas.outputs import AlertEvent, AlertState, RiskEvent
from ...schemas.record import InvalidInput
from ...streams.client import Delivery, Event, subscribe
from ...streams.kafka.cluster import Cluster
from .fhir import risk_assessment
from .following import Follower
from .live_table import LiveTable
from .suite import OperationStatus


@dataclass(frozen=True)
class Filter:
    """What `periop watch` was asked to show. An empty field lets everything through."""

    theatres: Collection[str] = ()
    operation_ids: Collection[str] = ()
    subjects: Collection[str] = ()
    alerts_only: bool = False
    min_risk: float | None = None

    def accepts(self, event: Event) -> bool:
        """Whether the event gets a line of its own."""
        if isinstance(event, AlertEvent):  # never by its probability, which would drop an alert's end
            return self._selects_operation(event) and self.concerns(event)
        if self.alerts_only:
            return False
        high = self.min_risk is None or (event.probability is not None and event.probability >= self.min_risk)
        return high and self._selects_operation(event) and self.concerns(event)

    def shows(self, status: OperationStatus) -> bool:
        """Whether the operation gets a row in the table.

        That depends on how it stands now, so that the row leaves when it no longer fits.
        """
        if not self._selects_operation(status):
            return False
        if status.alerts:
            return True
        if self.alerts_only:
            return False
        if self.min_risk is None:
            return True
        return any((series.newest.probability or 0) >= self.min_risk for series in status.series.values())

    def concerns(self, event: Event) -> bool:
        """Whether the event is about one of the chosen subjects: an outcome, or the monitor."""
        subject = event.subject if isinstance(event, AlertEvent) else event.outcome
        return not self.subjects or subject in self.subjects

    def _selects_operation(self, item: Event | OperationStatus) -> bool:
        """Whether its theatre and its operation id are both among those chosen."""
        theatres = {name.casefold() for name in self.theatres}
        if theatres and (item.location or "").casefold() not in theatres:
            return False
        return not self.operation_ids or item.operation_id in self.operation_ids


async def show_table(cluster: Cluster, wanted: Filter) -> None:
    """Redraw the table of open operations twice a second, until cancelled or until following fails."""
    table = LiveTable(shows=wanted.shows)

    def update(event: Event) -> None:
        if wanted.concerns(event):
            table.update(event)

    follower = Follower(cluster, update)
    table.warning = follower.warning
    following = asyncio.create_task(follower.follow())
    try:
        with Live(table, auto_refresh=False) as live:
            while True:
                ended, _ = await asyncio.wait([following], timeout=0.5)
                if ended:
                    break
                table.warning = follower.warning
                live.refresh()
        following.result()
    finally:
        following.cancel()


async def print_lines(
    cluster: Cluster, wanted: Filter, *, fhir: bool, group: str | None, since: int | None, limit: int | None
) -> None:
    """Print a line of JSON for each wanted event. A line is flushed before its event is acknowledged."""
    kinds: list[type[Event]]
    if fhir:
        kinds = [RiskEvent]
    elif wanted.alerts_only:
        kinds = [AlertEvent]
    else:
        kinds = [AlertEvent, RiskEvent]
    printed = 0
    # The patient may have moved since an alert was raised. Whoever saw it raised must see it end.
    standing: set[str] = set()
    async with subscribe(
        cluster, *kinds, group=group, since=since, on_unreadable=_report_unreadable
    ) as subscription:
        async for delivery in subscription:
            event = delivery.event
            if isinstance(event, AlertEvent):
                if not wanted.accepts(event) and event.alert_id not in standing:
                    continue
                if event.state is AlertState.CLEARED:
                    standing.discard(event.alert_id)
                else:
                    standing.add(event.alert_id)
            elif not wanted.accepts(event):
                continue
            line = risk_assessment(event) if fhir and isinstance(event, RiskEvent) else _fields(delivery)
            print(json.dumps(line), flush=True)
            printed += 1
            if printed == limit:
                await subscription.acknowledge()
                return


def _fields(delivery: Delivery[Event]) -> dict[str, object]:
    """What a JSON line holds: the event's type, its own fields, and how timely it was."""
    kind = "alert" if isinstance(delivery.event, AlertEvent) else "risk"
    timing = {"age_s": delivery.age_s, "overtaken": delivery.overtaken, "fresh": delivery.fresh}
    return {"type": kind, **msgspec.to_builtins(delivery.event), **timing}


def _report_unreadable(error: InvalidInput) -> None:
    print(f"periop: skipped a record: {error}", file=sys.stderr)
