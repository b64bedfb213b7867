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
    """An empty field lets everything through."""

    theatres: Collection[str] = ()
    operation_ids: Collection[str] = ()
    subjects: Collection[str] = ()
    alerts_only: bool = False
    min_risk: float | None = None

    def is_transient(self, event: Event) -> bool:
        if isinstance(event, AlertEvent):  # never by its probability, which would drop an alert's end
            return self._placed(event) and self.concerns(event)
        high = self.min_risk is None or (event.probability is not None and event.probability >= self.min_risk)
        return high and not self.alerts_only and self._placed(event) and self.concerns(event)

    def shows(self, case: OperationStatus) -> bool:
        """A row is chosen by how the operation stands now, so that it leaves when it no longer fits."""
        scores = (series.newest for series in case.series.values())
        narrowed = self.alerts_only or self.min_risk is not None
        high = any((score.probability or 0) >= (self.min_risk or 0) for score in scores)
        return self._placed(case) and bool(not narrowed or case.alerts or (high and not self.alerts_only))

    def concerns(self, event: Event) -> bool:
        subject = event.subject if isinstance(event, AlertEvent) else event.outcome
        return not self.subjects or subject in self.subjects

    def _placed(self, item: Event | OperationStatus) -> bool:
        theatres = {name.casefold() for name in self.theatres}
        return (not theatres or (item.location or "").casefold() in theatres) and (
            not self.operation_ids or item.operation_id in self.operation_ids
        )


async def show_table(cluster: Cluster, wanted: Filter) -> None:
    table = LiveTable(shows=wanted.shows)
    follower = Follower(cluster, lambda event: table.update(event) if wanted.concerns(event) else None)
    table.warning = follower.warning
    following = asyncio.create_task(follower.follow())
    try:
        with Live(table, auto_refresh=False) as live:
            while not (await asyncio.wait([following], timeout=0.5))[0]:
                table.warning = follower.warning
                live.refresh()
        following.result()
    finally:
        following.cancel()


async def print_lines(
    cluster: Cluster, wanted: Filter, *, fhir: bool, group: str | None, since: int | None, limit: int | None
) -> None:
    """A line is flushed before its event is acknowledged."""
    kinds: list[type[Event]] = (
        [RiskEvent] if fhir else [AlertEvent] if wanted.alerts_only else [AlertEvent, RiskEvent]
    )
    printed = 0
    # The patient may have moved since an alert was raised. Whoever saw it raised must see it end.
    standing: set[str] = set()
    async with subscribe(cluster, *kinds, group=group, since=since, on_unreadable=_report) as subscription:
        async for delivery in subscription:
            event = delivery.event
            if not (
                wanted.is_transient(event) or (isinstance(event, AlertEvent) and event.alert_id in standing)
            ):
                continue
            if isinstance(event, AlertEvent):
                (standing.discard if event.state is AlertState.CLEARED else standing.add)(event.alert_id)
            line = risk_assessment(event) if fhir and isinstance(event, RiskEvent) else _fields(delivery)
            print(json.dumps(line), flush=True)
            printed += 1
            if printed == limit:
                await subscription.acknowledge()
                return


def _fields(delivery: Delivery[Event]) -> dict[str, object]:
    kind = "alert" if isinstance(delivery.event, AlertEvent) else "risk"
    timing = {"age_s": delivery.age_s, "overtaken": delivery.overtaken, "fresh": delivery.fresh}
    return {"type": kind, **msgspec.to_builtins(delivery.event), **timing}


def _report(error: InvalidInput) -> None:
    print(f"periop: skipped a record: {error}", file=sys.stderr)
