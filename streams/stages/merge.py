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
    heard_at: float
    runs: deque[Run] = field(default_factory=deque)
    latest_at: int = -1
    """The latest time among its waiting records or, if there are none, its last ones."""
    behind: bool = True


class Merge:
    def __init__(self, partitions: Collection[TopicPartition], now_s: float) -> None:
        self._lanes = {tp: _PartitionQueue(now_s) for tp in partitions}

    def polled(self, tp: TopicPartition, *, delivered: bool, behind: bool, now_s: float) -> None:
        lane = self._lanes[tp]
        if delivered or lane.runs or not lane.behind:
            lane.heard_at = now_s
        lane.behind = behind

    def add(self, tp: TopicPartition, run: Run) -> None:
        lane = self._lanes[tp]
        lane.latest_at = max(int(run.times.max()), lane.latest_at if lane.runs else -1)
        lane.runs.append(run)

    def release(self, now_s: float) -> list[Run]:
        """Every record that no partition with a backlog could still precede. Each keeps its own order."""
        awaited = [
            lane for lane in self._lanes.values() if lane.behind and now_s - lane.heard_at < PATIENCE_S
        ]
        limit = min((lane.latest_at for lane in awaited), default=NEVER)
        released = []
        for lane in self._lanes.values():
            while lane.runs:
                run = lane.runs.popleft()
                if lane.latest_at > limit and len(later := np.flatnonzero(run.times > limit)):
                    released.append(run[: later[0]])
                    lane.runs.appendleft(run[later[0] :])
                    break
                released.append(run)
        return [run for run in released if run]

    def waiting_from(self) -> dict[TopicPartition, int]:
        return {tp: lane.runs[0].first_offset for tp, lane in self._lanes.items() if lane.runs}

    def full(self) -> list[TopicPartition]:
        return [tp for tp, lane in self._lanes.items() if sum(map(len, lane.runs)) > MAX_WAITING_RECORDS]
