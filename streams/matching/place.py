"""The samples held for one location, or for one patient where the monitor gave no location."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ...schemas.record import NEVER, as_datetime
from ...schemas.samples import Block, Rows, row_type
from ...schemas.unmatched import Pack, Source
from ...schemas.vitals import CHANNELS
from .occupancy import GAP, Doubt, Gap, Stay, SurvivorOf, fate_at
from .refusals import Refusal, refused_samples

MAX_CHUNK_BYTES = 32_768
CHUNK_OVERHEAD = 1_000
"""Counted against the limits, so that a device that invents ids cannot fill memory with tiny chunks."""
MAX_RUNS = 500
MAX_TRACES = 500

_DOUBT_MESSAGES = {
    Doubt.VACANT: "no milestone put a patient there at that time: is the location spelt as in IN_ROOM?",
    Doubt.MISMATCH: "the monitor's patient is not the patient charted there at that time",
    Doubt.CONTESTED: "two operations are charted there at that time",
    Doubt.UNCONFIRMED: "the monitor had been off, and no milestone says that the patient was still there",
}

_NEWEST_FIRST = slice(None, -9, -1)
"""The last eight chunks or traces, which are as far back as a new one looks for one to join."""


class Chunk(Struct, array_like=True):
    """Samples of one source that share a fate. Once their time is up only the trace of them stays."""

    source: Source
    topic: str
    extra_channels: tuple[str, ...]
    operation_id: str | None
    doubt: Doubt | None
    first_at: int
    last_at: int
    opened: int
    """When its first samples came, by the matcher's clock."""
    heard: int
    """When its last samples came, by the same clock."""
    packed: bytes

    @property
    def rows(self) -> Rows:
        return np.frombuffer(self.packed, row_type(len(self.extra_channels)))

    @property
    def block(self) -> Block:
        return Block(self.rows, self.extra_channels)

    def can_join(self, other: "Chunk") -> bool:
        """Whether the two have the same source, fate, channels and topic, and so could be one chunk."""
        return (
            self.source == other.source
            and self.operation_id == other.operation_id
            and self.doubt == other.doubt
            and self.extra_channels == other.extra_channels
            and self.topic == other.topic
        )

    def refused(self, reason: str | None = None, message: str | None = None) -> Iterator[Refusal]:
        """A refusal for each of its samples. Unless they are given, its doubt is the reason and message."""
        doubt = self.doubt or Doubt.VACANT
        reason = reason or doubt.value
        message = message or _DOUBT_MESSAGES[doubt]
        return refused_samples(self.source, self.topic, self.block, reason, message)

    def corrected_late(self) -> Refusal:
        """The one refusal for a trace that has been taken back, which says what to send again.

        It points at the trace's only row, which is the first that it had.
        """
        span = " to ".join(f"{as_datetime(at):%Y-%m-%d %H:%M:%S}" for at in (self.first_at, self.last_at))
        message = (
            f"a correction took the samples of {self.source.location or 'a patient'} from {span} UTC out of "
            f"{self.operation_id}; they are no longer held, so send them again to have them matched"
        )
        row = self.rows[0]
        return Refusal(
            topic=self.topic,
            partition=int(row["partition"]),
            offset=int(row["offset"]),
            reason="corrected-late",
            message=message,
            record=None,
        )


class Place(Struct, array_like=True):
    """One place's held samples, with the stays and the runs of readings that decide whose they are."""

    location: str | None
    """None if the place is a patient."""
    chunks: list[Chunk] = []
    """Oldest first."""
    traces: list[Chunk] = []
    """What operations were given from here and is no longer held. It can still be taken back."""
    runs: list[tuple[int, int]] = []
    """The first and last time of each run of readings with no gap, in order."""
    patients: list[str] = []
    """Those that its monitors named."""
    stays: list[Stay] = []
    size: int = 0
    """The bytes that its chunks count against the limits."""

    @property
    def gaps(self) -> list[Gap]:
        """The silence before each run of readings. The first reaches back for ever."""
        runs = [(-NEVER, -NEVER), *self.runs]
        return [(ended, began) for (_, ended), (began, _) in pairwise(runs)]

    def note_readings(self, pack: Pack) -> bool:
        """Record that there were readings. Returns whether that may change who was here."""
        patient = pack.source.patient_id
        new_patient = False
        if patient is not None and patient not in self.patients:
            self.patients.append(patient)
            new_patient = True

        rows = pack.samples.rows
        has_reading = (rows["values"][:, : len(CHANNELS)] > 0).any(axis=1)
        times = rows["at"][has_reading].tolist()
        if not times:
            return new_patient
        breaks = [index for index, (at, next_at) in enumerate(pairwise(times), 1) if next_at - at > GAP]
        if self.runs and not breaks:
            first, last = self.runs[-1]
            if first <= times[0] <= last + GAP:  # the usual case: the latest run goes on
                self.runs[-1] = (first, max(last, times[-1]))
                return new_patient

        before = self.runs
        new = [(times[start], times[end - 1]) for start, end in pairwise([0, *breaks, len(times)])]
        self.runs = _joined_runs(before + new)[-MAX_RUNS:]
        return new_patient or self.runs != before

    def hold(self, pack: Pack, clock: int, open_ms: int, survivor: SurvivorOf) -> list[Chunk]:
        """Hold new samples, and return them with their fates.

        They join a held chunk like them, if it has room and was opened less than `open_ms` ago.
        """
        samples = pack.samples
        unjudged = Chunk(
            pack.source,
            samples.topic,
            samples.extra_channels,
            None,  # operation_id
            None,  # doubt
            samples.first_at,
            samples.last_at,
            clock,  # opened
            clock,  # heard
            samples.packed,
        )
        parts = self._split_by_fate(unjudged, survivor)
        for part in parts:
            self.size += len(part.packed)
            held = next((chunk for chunk in self.chunks[_NEWEST_FIRST] if chunk.can_join(part)), None)
            if held and clock - held.opened < open_ms and len(held.packed) < MAX_CHUNK_BYTES:
                held.first_at = min(held.first_at, part.first_at)
                held.last_at = max(held.last_at, part.last_at)
                held.packed += part.packed
                held.heard = clock
            else:
                self.chunks.append(replace(part))  # a copy, because it will grow
                self.size += CHUNK_OVERHEAD
        return parts

    def rejudge(self, since: int, survivor: SurvivorOf) -> list[tuple[str | None, Chunk]]:
        """Judge the held samples again from `since` on.

        Returns the chunks that change hands, each with its former operation.
        """
        moved = []
        chunks = []
        for chunk in self.chunks:
            parts = self._split_by_fate(chunk, survivor) if chunk.last_at >= since else [chunk]
            moved += [(chunk.operation_id, part) for part in parts if part.operation_id != chunk.operation_id]
            chunks += parts
        self.size += CHUNK_OVERHEAD * (len(chunks) - len(self.chunks))
        self.chunks = chunks
        return moved

    def disown(self, since: int, survivor: SurvivorOf) -> list[Chunk]:
        """Remove and return the parts of the traces that turn out not to have been their operations'."""
        kept: list[Chunk] = []
        lost: list[Chunk] = []
        for trace in self.traces:
            if trace.last_at < since:
                kept.append(trace)
                continue
            for start, end, fate in self._fates(trace, survivor):
                part = replace(trace, first_at=start, last_at=end - 1)
                if isinstance(fate, Doubt) or fate != trace.operation_id:
                    lost.append(part)
                else:
                    kept.append(part)
        self.traces = kept
        return lost

    def let_go(self, chunks: Sequence[Chunk], reason: str | None, message: str | None) -> Iterator[Refusal]:
        """Stop holding these chunks. Those that have an operation leave a trace, and the rest are refused."""
        going = set(map(id, chunks))
        self.chunks = [chunk for chunk in self.chunks if id(chunk) not in going]
        named = {chunk.source.patient_id for chunk in (*self.chunks, *self.traces, *chunks)}
        self.patients = sorted(patient for patient in named if patient)
        for chunk in chunks:
            self.size -= len(chunk.packed) + CHUNK_OVERHEAD
            if chunk.operation_id is None:
                yield from chunk.refused(reason, message)
            else:
                self._leave_trace(chunk)
        del self.traces[:-MAX_TRACES]

    def _leave_trace(self, chunk: Chunk) -> None:
        """Extend the trace that the chunk follows on from, or else start one with its first row."""
        trace = next((trace for trace in self.traces[_NEWEST_FIRST] if trace.can_join(chunk)), None)
        if trace and trace.first_at <= chunk.first_at <= trace.last_at + GAP:
            trace.last_at = max(trace.last_at, chunk.last_at)
            trace.heard = chunk.heard
        else:
            self.traces.append(replace(chunk, packed=chunk.rows[:1].tobytes()))

    def _fates(self, chunk: Chunk, survivor: SurvivorOf) -> list[tuple[int, int, str | Doubt]]:
        """The chunk's time, cut wherever its fate changes: the start, end and fate of each part."""
        first = chunk.first_at
        end = chunk.last_at + 1
        near = [stay for stay in self.stays if stay.start < end and stay.end > first]
        edges = set()
        for stay in near:
            for at in (stay.start, stay.end, stay.sure_to, stay.named_to):
                if first < at < end:
                    edges.add(at)

        fates: list[tuple[int, int, str | Doubt]] = []
        for start, stop in pairwise([first, *sorted(edges), end]):
            fate = fate_at(near, start, chunk.source.patient_id, survivor)
            if fates:
                earlier_start, _, earlier_fate = fates[-1]
                # A doubt is a string too, so an operation's id could equal one.
                if earlier_fate == fate and type(earlier_fate) is type(fate):
                    fates[-1] = (earlier_start, stop, fate)
                    continue
            fates.append((start, stop, fate))
        return fates

    def _split_by_fate(self, chunk: Chunk, survivor: SurvivorOf) -> list[Chunk]:
        """The chunk's samples as new chunks, each with the operation or the doubt that it now has."""
        fates = self._fates(chunk, survivor)
        parts = []
        for start, end, fate in fates:
            if isinstance(fate, Doubt):
                part = replace(chunk, operation_id=None, doubt=fate)
            else:
                part = replace(chunk, operation_id=fate, doubt=None)
            if len(fates) > 1:
                rows = chunk.rows[(chunk.rows["at"] >= start) & (chunk.rows["at"] < end)]
                if not len(rows):
                    continue
                part.first_at = int(rows["at"].min())
                part.last_at = int(rows["at"].max())
                part.packed = rows.tobytes()
            parts.append(part)
        return parts


def _joined_runs(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The runs in order, joined wherever there is no gap between them."""
    joined: list[tuple[int, int]] = []
    for first, last in sorted(runs):
        if joined and first <= joined[-1][1] + GAP:
            earlier_first, earlier_last = joined[-1]
            joined[-1] = (earlier_first, max(earlier_last, last))
        else:
            joined.append((first, last))
    return joined
