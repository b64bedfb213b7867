"""Following risks and alerts for a display, which must know when it is no longer current."""

import asyncio
import time
from collections.abc import Callable

from aiokafka.errors import KafkaError

from ...schemas.outputs import AlertEvent, RiskEvent
from ...schemas.record import InvalidInput
from ...streams.client import Event, Subscription, subscribe
from ...streams.kafka.cluster import Cluster
from ...streams.kafka.wall_clock import wall_clock
from .suite import SHOWN_FOR

LOST_AFTER_S = 10
"""A source that has not answered for this long is reported as lost."""
BEHIND_FROM = 500
"""The consumer lag, in records, from which a display is no longer current."""


class Follower:
    """Hands each risk event and alert to `update`, and knows whether it is keeping up with Kafka."""

    def __init__(self, cluster: Cluster, update: Callable[[Event], None]) -> None:
        self._cluster = cluster
        self._update = update
        self._answered_at: float | None = None
        self._backlog = 0
        self._unreadable = 0
        self._awaits_registry = False

    @property
    def current(self) -> bool:
        """Whether what has been handed on can be shown as live."""
        return self._connected and self._backlog < BEHIND_FROM and not self._awaits_registry

    @property
    def warning(self) -> str | None:
        """The gravest reason not to trust the display, as a sentence. None if there is none."""
        if not self._connected:
            return "No connection to Kafka: scores and alerts are not current."
        if self._awaits_registry:
            return "Waiting for the schema registry: scores and alerts are not current."
        if not self.current:
            return "Catching up: scores and alerts are not yet current."
        if self._unreadable:
            return f"Events that could not be read: {self._unreadable}. An alert may be missing."
        return None

    @property
    def _connected(self) -> bool:
        return self._answered_at is not None and time.monotonic() - self._answered_at < LOST_AFTER_S

    async def follow(self) -> None:
        """Learn how things stand, then keep up. It ends only by an error."""
        # An alert that still stands may have been raised days ago.
        since: dict[type[Event], int] = {AlertEvent: 0, RiskEvent: wall_clock() - SHOWN_FOR}
        self._unreadable = 0
        try:
            async with (
                subscribe(
                    self._cluster, *since, since=since, on_unreadable=self._count_unreadable
                ) as subscription,
                asyncio.TaskGroup() as tasks,
            ):
                tasks.create_task(self._probe(subscription))
                async for delivery in subscription:
                    self._update(delivery.event)
        finally:
            self._answered_at = None

    def _count_unreadable(self, _: InvalidInput) -> None:
        self._unreadable += 1

    async def _probe(self, subscription: Subscription[Event]) -> None:
        """Ask the broker for the lag every second, since a consumer waits for a lost broker in silence."""
        while True:
            try:
                async with asyncio.timeout(LOST_AFTER_S):
                    self._backlog = await subscription.backlog()
                self._answered_at = time.monotonic()
                self._awaits_registry = subscription.awaits_registry
            except (KafkaError, TimeoutError):
                self._answered_at = None
            await asyncio.sleep(1)
