"""The samples held for one location, or for one patient where the monitor gave no location."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ...schemas.record import NEVER, as_datetime
from ...schemas.samples import Block, Rows, row_type
from ...schemas.unmatched import Pack, Source
from ...schemas.vitals import CHANNELS
from .occupancy import GAP, Doubt, Gap, Stay, verdict
from .refusals import Refusal, refused_samples

MAX_CHUNK_BYTES = 32_768
CHUNK_OVERHEAD = 1_000
"""Counted against the limits, so that a device that invents ids cannot fill memory with tiny chunks."""
MAX_RUNS = 500
MAX_TRACES = 500

_WHY = {
    Doubt.VACANT: "no milestone put a patient there at that time: is the location spelt as in IN_ROOM?",
    Doubt.MISMATCH: "the monitor's patient is not the patient charted there at that time",
    Doubt.CONTESTED: "two operations are charted there at that time",
    Doubt.UNCONFIRMED: "the monitor had been off, and no milestone says that the patient was still there",
}

SurvivorOf = Callable[[str], str]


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
    heard: int
    """Like `opened`, by the matcher's clock."""
    packed: bytes

    @property
    def rows(self) -> Rows:
        return np.frombuffer(self.packed, row_type(len(self.extra_channels)))

    @property
    def block(self) -> Block:
        return Block(self.rows, self.extra_channels)

    def like(self, other: "Chunk") -> bool:
        return (self.source, self.operation_id, self.doubt, self.extra_channels, self.topic) == (
            other.source, other.operation_id, other.doubt, other.extra_channels, other.topic,
        )  # fmt: skip

    def refused(self, reason: str | None = None, message: str | None = None) -> Iterator[Refusal]:
        doubt = self.doubt or Doubt.VACANT
        cause = reason or doubt.value, message or _WHY[doubt]
        return refused_samples(self.source, self.topic, self.block, *cause)

    def too_late(self) -> Refusal:
        """Of a trace, whose only row is the first that it had."""
        span = " to ".join(f"{as_datetime(at):%Y-%m-%d %H:%M:%S}" for at in (self.first_at, self.last_at))
        message = (
            f"a correction took the samples of {self.source.location or 'a patient'} from {span} UTC out of "
            f"{self.operation_id}; they are no longer held, so send them again to have them matched"
        )
        row = self.rows[0]
        return Refusal(self.topic, int(row["partition"]), int(row["offset"]), "corrected-late", message, None)


class Place(Struct, array_like=True):
    location: str | None
    chunks: list[Chunk] = []
    """Oldest first."""
    traces: list[Chunk] = []
    """What operations were given from here and is no longer held. It can still be taken back."""
    runs: list[tuple[int, int]] = []
    """When there were readings, with no gap."""
    patients: list[str] = []
    """Those that its monitors named."""
    stays: list[Stay] = []
    size: int = 0

    @property
    def gaps(self) -> list[Gap]:
        return [(before[1], after[0]) for before, after in pairwise([(-NEVER, -NEVER), *self.runs])]

    def note(self, pack: Pack) -> bool:
        """Record that there were readings. Returns whether that may change who was here."""
        patient, rows = pack.source.patient_id, pack.samples.rows
        if new_patient := patient is not None and patient not in self.patients:
            self.patients.append(patient)
        times = rows["at"][(rows["values"][:, : len(CHANNELS)] > 0).any(axis=1)].tolist()
        if not times:
            return new_patient
        runs = self.runs
        breaks = [i for i, (a, b) in enumerate(pairwise(times), 1) if b - a > GAP]
        if runs and not breaks and runs[-1][0] <= times[0] <= runs[-1][1] + GAP:
            runs[-1] = runs[-1][0], max(runs[-1][1], times[-1])
            return new_patient
        self.runs = []
        new = ((times[i], times[j - 1]) for i, j in pairwise([0, *breaks, len(times)]))
        for first, last in sorted([*runs, *new]):
            if self.runs and first <= self.runs[-1][1] + GAP:
                self.runs[-1] = self.runs[-1][0], max(self.runs[-1][1], last)
            else:
                self.runs.append((first, last))
        del self.runs[:-MAX_RUNS]
        return new_patient or self.runs != runs

    def take(self, pack: Pack, clock: int, open_ms: int, survivor: SurvivorOf) -> list[Chunk]:
        """Hold new samples, and return them with their fates."""
        samples = pack.samples
        span = samples.first_at, samples.last_at, clock, clock
        parts = self._judged(
            Chunk(pack.source, samples.topic, samples.extra_channels, None, None, *span, samples.packed),
            survivor,
        )
        for part in parts:
            self.size += len(part.packed)
            last = next((chunk for chunk in self.chunks[:-9:-1] if chunk.like(part)), None)
            if last and clock - last.opened < open_ms and len(last.packed) < MAX_CHUNK_BYTES:
                last.first_at, last.last_at = (
                    min(last.first_at, part.first_at),
                    max(last.last_at, part.last_at),
                )
                last.packed, last.heard = last.packed + part.packed, clock
            else:
                self.chunks.append(replace(part))
                self.size += CHUNK_OVERHEAD
        return parts

    def rejudge(self, since: int, survivor: SurvivorOf) -> list[tuple[str | None, Chunk]]:
        """The held samples from `since` on that change hands, each with its former operation."""
        moved, chunks = [], []
        for chunk in self.chunks:
            parts = self._judged(chunk, survivor) if chunk.last_at >= since else [chunk]
            moved += [(chunk.operation_id, part) for part in parts if part.operation_id != chunk.operation_id]
            chunks += parts
        self.size += CHUNK_OVERHEAD * (len(chunks) - len(self.chunks))
        self.chunks = chunks
        return moved

    def disown(self, since: int, survivor: SurvivorOf) -> list[Chunk]:
        """The parts of the traces that turn out not to have been their operations'."""
        kept: list[Chunk] = []
        lost: list[Chunk] = []
        for trace in self.traces:
            if trace.last_at < since:
                kept.append(trace)
                continue
            for start, end, fate in self._fates(trace, survivor):
                part = replace(trace, first_at=start, last_at=end - 1)
                (lost if isinstance(fate, Doubt) or fate != trace.operation_id else kept).append(part)
        self.traces = kept
        return lost

    def let_go(self, chunks: Sequence[Chunk], *cause: str) -> Iterator[Refusal]:
        """Stop holding these. Those that have no operation are refused."""
        going = set(map(id, chunks))
        self.chunks = [chunk for chunk in self.chunks if id(chunk) not in going]
        self.patients = sorted(
            {c.source.patient_id for c in (*self.chunks, *self.traces, *chunks) if c.source.patient_id}
        )
        for chunk in chunks:
            self.size -= len(chunk.packed) + CHUNK_OVERHEAD
            if chunk.operation_id is None:
                yield from chunk.refused(*cause)
                continue
            last = next((trace for trace in self.traces[:-9:-1] if trace.like(chunk)), None)
            if last and last.first_at <= chunk.first_at <= last.last_at + GAP:
                last.last_at, last.heard = max(last.last_at, chunk.last_at), chunk.heard
            else:
                self.traces.append(replace(chunk, packed=chunk.rows[:1].tobytes()))
        del self.traces[:-MAX_TRACES]

    def _fates(self, chunk: Chunk, survivor: SurvivorOf) -> list[tuple[int, int, str | Doubt]]:
        first, end = chunk.first_at, chunk.last_at + 1
        near = [stay for stay in self.stays if stay.start < end and stay.end > first]
        edges = {at for s in near for at in (s.start, s.end, s.sure_to, s.named_to) if first < at < end}
        fates: list[tuple[int, int, str | Doubt]] = []
        for start, stop in pairwise([first, *sorted(edges), end]):
            fate = verdict(near, start, chunk.source.patient_id, survivor)
            same = fates and fates[-1][2] == fate and type(fates[-1][2]) is type(fate)
            fates.append((fates.pop()[0] if same else start, stop, fate))
        return fates

    def _judged(self, chunk: Chunk, survivor: SurvivorOf) -> list[Chunk]:
        fates, parts = self._fates(chunk, survivor), []
        for start, end, fate in fates:
            operation_id, doubt = (None, fate) if isinstance(fate, Doubt) else (fate, None)
            part = replace(chunk, operation_id=operation_id, doubt=doubt)
            if len(fates) > 1:
                rows = chunk.rows[(chunk.rows["at"] >= start) & (chunk.rows["at"] < end)]
                if not len(rows):
                    continue
                part.first_at, part.last_at = int(rows["at"].min()), int(rows["at"].max())
                part.packed = rows.tobytes()
            parts.append(part)
        return parts
