"""A theatre suite: who is where and when, and each operation put together."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import inf
from typing import NamedTuple

import numpy as np

from ...schemas.record import MINUTE, SECOND, InvalidInput, instant
from ..recording import Recording
from ..stream import TimedRecord, merged
from .case import Procedure, Timetable, draw_case, draw_plan
from .charting import MAX_DELAY, Clerk, Slot, before_the_operation, milestones
from .monitors import draw_readings
from .outcomes import draw_follow_up, draw_pain_scores, true_risks
from .physiology import draw_physiology

DEFAULT_START = instant(datetime(2020, 1, 6, 8, tzinfo=UTC))
TURNOVER_MIN = 20
"""Longer than a fact can be late or wrong, so that two patients never seem to share a place for good."""
_STAGGER_MIN = 15

# Each part of an operation has a random stream of its own.
_PLAN_STREAM = 0
_PATIENT_STREAM = 1
_CHARTING_STREAM = 2
_MONITOR_STREAM = 3


class SimulatedOperation(NamedTuple):
    """One operation's recording, with the truth behind it that a hospital would not know."""

    recording: Recording
    patient_id: str
    slot: Slot
    true_risk: dict[str, float]
    """By outcome: the probability that it was drawn with. No model can do better on average."""


class _Booked(NamedTuple):
    """An operation that has its place in the schedule, but no patient yet."""

    procedure: Procedure
    timetable: Timetable
    slot: Slot


@dataclass(frozen=True)
class Suite:
    """A list of simulated operations, run back to back in several theatres. Iterate over it to draw them.

    An operation's content depends on the seed and its index alone; the other operations only move it.
    """

    operations: int = 20
    seed: int = 1
    theatres: int = 8
    start: int = DEFAULT_START
    """When the first patient enters a theatre."""
    sample_period_s: float = 5
    minutes: float | None = None
    """Every operation's time in the room. By default it depends on the procedure."""
    late_share: float = 0.15
    """Of milestones, doses and fluids: charted 1 to 10 minutes late."""
    correction_share: float = 0.04
    """Of the same: charted wrongly, and corrected or withdrawn 1 to 10 minutes later."""
    dropout_share: float = 0.15
    """Of operations: the monitor sends nothing for up to 6 minutes."""

    def __post_init__(self) -> None:
        limits = {
            "operations": (0, inf), "seed": (0, inf), "theatres": (1, 100_000), "sample_period_s": (1, 60),
            "minutes": (10, 1_440), "late_share": (0, 1), "correction_share": (0, 1), "dropout_share": (0, 1),
        }  # fmt: skip
        for name, (low, high) in limits.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InvalidInput("bad-setting", f"{name} is {value:g}, outside {low:g} to {high:g}")

    def __iter__(self) -> Iterator[SimulatedOperation]:
        """Draw the operations one at a time, in the order that they begin."""
        return (self._operation(index, booked) for index, booked in enumerate(self._schedule()))

    def recordings(self) -> Iterator[Recording]:
        """Each operation's events and samples, with all of its follow-up."""
        return (operation.recording for operation in self)

    def finished(self, now: int) -> Iterator[Recording]:
        """The recordings as an archive would hold them by `now`, without follow-up that is still to come."""
        if self.ends_at() > now:
            raise InvalidInput(
                "future-time", "the last operations would end in the future: start earlier or add theatres"
            )
        return (_as_known_by(recording, now) for recording in self.recordings())

    def ends_at(self) -> int:
        """When the last patient has left recovery and all of it is charted. Only follow-up comes later."""
        ends = (slot.at(timetable.out_of_recovery) + MAX_DELAY for _, timetable, slot in self._schedule())
        return max(ends, default=self.start)

    def timed_for(self, speed: float, now: int) -> "Suite":
        """This suite, started as late as it can be without overtaking the wall clock.

        It is to be played from `now` at `speed`. At full speed, a suite that is already over keeps its start,
        so that a run repeats exactly.
        """
        if speed == inf and self.ends_at() <= now:
            return self
        head_start = (self.ends_at() - self.start) * max(1 - 1 / speed, 0)
        return replace(self, start=(now - round(head_start)) // SECOND * SECOND)

    def stream(self, now: int, *, by_location: bool = False) -> Iterator[TimedRecord]:
        """Everything, in the order that it became known, except follow-up that is still to come."""
        return merged(self.recordings(), until=max(now, self.ends_at()), by_location=by_location)

    def _rng(self, index: int, stream: int) -> np.random.Generator:
        """The generator for one part of one operation, so that no part disturbs the draws of another."""
        return np.random.default_rng([stream, index, self.seed])

    def _schedule(self) -> Iterator[_Booked]:
        """Give each operation the first theatre to come free, and a free recovery bay or else a new one."""
        stagger = _STAGGER_MIN * MINUTE // SECOND
        # Both are heaps of when each place is next free, and its number from 0.
        theatres = [(self.start + n * stagger // self.theatres * SECOND, n) for n in range(self.theatres)]
        bays: list[tuple[int, int]] = []
        for index in range(self.operations):
            procedure, when = draw_plan(self._rng(index, _PLAN_STREAM), self.minutes)
            in_room_at, theatre = theatres[0]
            slot = Slot(in_room_at, theatre=f"OR-{theatre + 1}", bay="", wrong_theatre=f"OR-{theatre or 2}")
            heapq.heapreplace(theatres, (slot.at(when.out_of_room + TURNOVER_MIN), theatre))
            if bays and bays[0][0] <= slot.at(when.in_recovery):
                _, bay = heapq.heappop(bays)
            else:
                bay = len(bays)
            heapq.heappush(bays, (slot.at(when.out_of_recovery + TURNOVER_MIN), bay))
            yield _Booked(procedure, when, replace(slot, bay=f"PACU-{bay + 1}"))

    def _operation(self, index: int, booked: _Booked) -> SimulatedOperation:
        """Draw the patient, their course and their outcomes, and then chart and monitor them."""
        rng = self._rng(index, _PATIENT_STREAM)
        slot = booked.slot
        case = draw_case(rng, booked.procedure, booked.timetable)
        physiology = draw_physiology(rng, case)
        risks = true_risks(case, physiology)

        operation_id = f"sim{self.seed}-{index + 1:04}"
        patient_id = f"sim{self.seed}-patient-{index + 1:04}"
        clerk = Clerk(self._rng(index, _CHARTING_STREAM), operation_id, patient_id, slot)
        clerk.chart(before_the_operation(rng, case, slot))
        clerk.chart(milestones(case, slot) + physiology.treatment, self.late_share, self.correction_share)
        clerk.chart(draw_pain_scores(rng, case, risks["pain"]) + draw_follow_up(rng, case, risks))

        minutes, channels = draw_readings(
            self._rng(index, _MONITOR_STREAM), case, physiology, self.sample_period_s, self.dropout_share
        )
        times = slot.in_room_at + (minutes * MINUTE).round().astype(np.int64)
        recording = Recording.of(operation_id, clerk.events, times, channels)
        return SimulatedOperation(recording, patient_id, slot, risks)


def _as_known_by(recording: Recording, now: int) -> Recording:
    """The recording without the events that are charted after `now`."""
    return replace(recording, events=[event for event in recording.events if event.known_at <= now])
