"""Merging input partitions by time, so that a backlog is journalled as it would have been live."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from aiokafka import TopicPartition

from ...schemas.record import NEVER
from .intake import Run

MAX_WAITING_RECORDS = 30_000
PATIENCE_S = 5.0
"""A partition that has a backlog but delivers nothing, say for want of a leader, holds the rest this long."""


@dataclass
class _PartitionQueue:
    """One partition's records that wait to be released, in offset order."""

    heard_at_s: float
    runs: deque[Run] = field(default_factory=deque)
    latest_at: int = -1
    """The latest time among its waiting records or, if there are none, its last ones."""
    behind: bool = True

    def take_until(self, limit: int) -> list[Run]:
        """Remove and return the records before the first whose time is later than `limit`."""
        taken = []
        while self.runs:
            run = self.runs.popleft()
            if self.latest_at > limit:
                later = np.flatnonzero(run.times > limit)
                if len(later):
                    taken.append(run[: later[0]])
                    self.runs.appendleft(run[later[0] :])
                    break
            taken.append(run)
        return taken


class Merge:
    """Holds each partition's records back until every partition with a backlog has reached their time."""

    def __init__(self, partitions: Collection[TopicPartition], now_s: float) -> None:
        self._queues = {tp: _PartitionQueue(now_s) for tp in partitions}

    def polled(self, tp: TopicPartition, *, delivered: bool, behind: bool, now_s: float) -> None:
        """Note what a poll showed of a partition: whether it gave records, and whether it has more."""
        queue = self._queues[tp]
        if delivered or queue.runs or not queue.behind:
            queue.heard_at_s = now_s
        queue.behind = behind

    def add(self, tp: TopicPartition, run: Run) -> None:
        """Queue a partition's next records. The run must not be empty."""
        queue = self._queues[tp]
        latest_waiting_at = queue.latest_at if queue.runs else -1
        queue.latest_at = max(int(run.times.max()), latest_waiting_at)
        queue.runs.append(run)

    def release(self, now_s: float) -> list[Run]:
        """Take out every record that no partition with a backlog could still precede.

        Each partition keeps its own order.
        """
        awaited = [
            queue for queue in self._queues.values() if queue.behind and now_s - queue.heard_at_s < PATIENCE_S
        ]
        limit = min((queue.latest_at for queue in awaited), default=NEVER)
        released: list[Run] = []
        for queue in self._queues.values():
            released += queue.take_until(limit)
        return [run for run in released if run]

    def waiting_from(self) -> dict[TopicPartition, int]:
        """The first offset still held back, for each partition that has one."""
        return {tp: queue.runs[0].first_offset for tp, queue in self._queues.items() if queue.runs}

    def full(self) -> list[TopicPartition]:
        """The partitions with so many records held back that fetching them should pause."""
        return [tp for tp, queue in self._queues.items() if sum(map(len, queue.runs)) > MAX_WAITING_RECORDS]
