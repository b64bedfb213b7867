"""The matcher: folds the unmatched topic into journal entries. It has no I/O and no clock of its own."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from ...schemas import formats
from ...schemas.journal import JournalEntry, fact_groups
from ...schemas.record import DAY, HOUR, MINUTE, NEVER, SECOND
from ...schemas.samples import Samples
from ...schemas.unmatched import Pack, Unmatched
from . import handover
from .directory import Changes, Directory
from .occupancy import stays
from .outline import place_name
from .place import Chunk, Place
from .records import KnownOperation, UnassignedEvent
from .refusals import Refusal, refused_samples
from .settings import MatchingSettings

SERIALS_PER_RECORD = 2**20
MAX_CLOCK_STEP = MINUTE
"""Time that the workers spent stopped does not count against a sample: its milestone was not read either."""
MAX_DISORDER = 5 * MINUTE
"""Below the engine's allowed lateness. Samples further behind than this have their minutes restated."""
KEEP_TRACES = 2 * DAY
"""Less than it takes to seal an operation, whose visits then go."""

_AT, _OF = "at ", "of "


class Matched(NamedTuple):
    entries: list[JournalEntry]
    refusals: list[Refusal]


class _State(msgspec.Struct):
    settings: MatchingSettings
    offset: int = 0
    """The next record to fold."""
    now: int = 0
    clock: int = 0
    """How long the workers have run. No device's clock moves it."""
    graph_version: int = 0
    places: dict[str, Place] = {}
    cases: dict[str, KnownOperation] = {}
    loose: dict[str, list[UnassignedEvent]] = {}


class Matcher:
    """The same records give the same entries, serials included, from any snapshot on."""

    def __init__(self, settings: MatchingSettings | None = None, state: _State | None = None) -> None:
        self.state = state or _State(settings or MatchingSettings())
        self._places = self.state.places
        self._directory = Directory(self.state.cases, self.state.loose)
        self._size = sum(place.size for place in self._places.values())

    def snapshot(self) -> bytes:
        return formats.CHECKPOINT.pack(self.state)

    @classmethod
    def restore(cls, snapshot: bytes) -> "Matcher":
        return cls(state=formats.CHECKPOINT.unpack(snapshot, msgspec.msgpack.Decoder(_State)))

    def waiting(self) -> Counter[str]:
        """How many held samples have no operation, by reason."""
        counts: Counter[str] = Counter()
        for chunk in (chunk for place in self._places.values() for chunk in place.chunks):
            if chunk.doubt:
                counts[chunk.doubt.value] += len(chunk.rows)
        return counts

    def tick_due_at(self) -> int:
        """When, by the wall clock, an empty record should say that time has passed."""
        state = self.state
        if self._size:
            return state.now + state.settings.tick_ms
        return state.now + HOUR if state.loose or state.cases else NEVER

    def fold(self, offset: int, record: Unmatched) -> Matched:
        state, refusals = self.state, list[Refusal]()
        if offset < state.offset:
            return Matched([], [])
        before, clock = state.now, state.clock
        state.offset, state.now = offset + 1, max(before, record.received_at)
        state.clock += min(state.now - before, MAX_CLOCK_STEP)
        state.graph_version = max(state.graph_version, record.graph_version)

        for fact in record.facts:
            refusals += self._directory.add(fact, state.now)
        changes = self._directory.settle()
        stale = self._touched(changes)
        arrived = []
        for pack in record.packs:
            if (key := self._admit(pack, stale)) is not None:
                arrived.append((key, pack))
            else:
                samples, why = pack.samples, f"samples are held for {len(self._places)} locations already"
                origin = pack.source, samples.topic, samples.block
                refusals += refused_samples(*origin, "over-limit", why)
        samples_for = self._rejudge(stale, refusals)
        for name, chunks in self._take(arrived).items():
            samples_for[name] += self._hand_over(state.cases[name], chunks)
        refusals += self._make_room(sorted({key for key, _ in arrived} | stale.keys()))
        if state.clock // state.settings.tick_ms != clock // state.settings.tick_ms:
            refusals += self._expire()
        if state.now // HOUR != before // HOUR:
            refusals += self._directory.age(state.now)
        return Matched(list(self._entries(offset, record, changes, samples_for)), refusals)

    def _touched(self, changes: Changes) -> dict[str, bool]:
        """The places whose stays may have changed, and whether their monitors' patients have too."""
        group = self._directory.identities.group
        keys = {_AT + visit.location for visit in changes.visits if visit.location}
        keys |= {
            _OF + id_ for visit in changes.visits for patient in visit.patients for id_ in group(patient)
        }
        stale = dict.fromkeys(keys & self._places.keys(), False)
        unplaced = {i for v in changes.visits if not v.location for p in v.patients for i in group(p)}
        if unplaced or changes.patients:
            for key, place in self._places.items():
                if not changes.patients.isdisjoint(place.patients):
                    stale[key] = True
                elif not unplaced.isdisjoint(place.patients):
                    stale[key] = False
        return stale

    def _admit(self, pack: Pack, stale: dict[str, bool]) -> str | None:
        location, patient = place_name(pack.source.location), pack.source.patient_id or ""
        key = _AT + location if location else _OF + patient
        if key not in self._places:
            # A charted place always gets in, so that a device that invents locations cannot shut it out.
            directory = self._directory
            if len(self._places) >= self.state.settings.max_places and not (
                directory.visits_to(location) if location else directory.visits_of(patient)
            ):
                return None
            self._places[key], stale[key] = Place(location), False
        place = self._places[key]
        if place.note(pack) or not all(self._directory.is_open(stay.operation_id) for stay in place.stays):
            stale.setdefault(key, False)
        return key

    def _restay(self, place: Place) -> int:
        """Returns the earliest time whose samples may now be someone else's."""
        directory, gaps, before = self._directory, place.gaps, place.stays
        named = {visit for patient in place.patients for visit in directory.visits_of(patient)}
        if place.location:
            place.stays = stays(directory.visits_to(place.location), gaps)
            place.stays += stays((visit for visit in named if not visit.location), gaps, placed=False)
        else:
            place.stays = stays(named, gaps)
        return min((stay.start for stay in set(before) ^ set(place.stays)), default=NEVER)

    def _rejudge(self, stale: dict[str, bool], refusals: list[Refusal]) -> dict[str, list[Samples]]:
        survivor = self._directory.identities.survivor
        gained: dict[str, list[Chunk]] = defaultdict(list)
        lost: dict[str, list[Chunk]] = defaultdict(list)
        for key, everything in sorted(stale.items()):
            place = self._places[key]
            since, size = self._restay(place), place.size
            since = -NEVER if everything else since
            for former, chunk in place.rejudge(since, survivor):
                if former is not None:
                    lost[former].append(chunk)
                if chunk.operation_id is not None:
                    gained[chunk.operation_id].append(chunk)
            for trace in place.disown(since, survivor):
                lost[trace.operation_id or ""].append(trace)
                refusals.append(trace.too_late())
            self._size += place.size - size
        samples_for: dict[str, list[Samples]] = defaultdict(list)
        for name in filter(self._directory.is_open, sorted(gained.keys() | lost.keys())):
            samples_for[name] += self._restate(self.state.cases[name], gained[name], lost[name])
        return samples_for

    def _restate(self, case: KnownOperation, gained: list[Chunk], lost: list[Chunk]) -> Iterator[Samples]:
        if lost or any(chunk.first_at <= case.latest_sample_at for chunk in gained):
            held, traces = self._given(case.operation_id)
            # Minutes that are only partly held cannot be restated, so there the engine decides what is late.
            stragglers = [c for c in gained if handover.overlaps(traces, c.first_at, c.last_at + 1)]
            if changed := lost + [chunk for chunk in gained if chunk not in stragglers]:
                yield from handover.replaced(changed, held, traces)
            yield from handover.appended(stragglers)
        else:
            yield from handover.appended(gained)
        self._gave(case, gained)

    def _take(self, arrived: Iterable[tuple[str, Pack]]) -> dict[str, list[Chunk]]:
        given: dict[str, list[Chunk]] = defaultdict(list)
        state, survivor = self.state, self._directory.identities.survivor
        open_ms = state.settings.hold_s * SECOND // 32
        for key, pack in arrived:
            place = self._places[key]
            size = place.size
            for chunk in place.take(pack, state.clock, open_ms, survivor):
                if chunk.operation_id is not None:
                    given[chunk.operation_id].append(chunk)
            self._size += place.size - size
        return given

    def _hand_over(self, case: KnownOperation, new: list[Chunk]) -> Iterator[Samples]:
        """A theatre's partition may be read long after its bay's, and the engine would take it as late."""
        before = case.latest_sample_at - MAX_DISORDER
        late = any(chunk.first_at < before for chunk in new)
        # An old cuff reading that comes with every message must not be a correction every time.
        if late and handover.adds_to(self._given(case.operation_id)[0], new, before):
            yield from self._restate(case, new, [])
        else:
            yield from handover.appended(new)
            self._gave(case, new)

    def _given(self, name: str) -> tuple[list[Chunk], list[Chunk]]:
        """The operation's held samples, and its traces."""
        places = [p for p in self._places.values() if any(stay.operation_id == name for stay in p.stays)]
        held = [chunk for place in places for chunk in place.chunks if chunk.operation_id == name]
        return held, [trace for place in places for trace in place.traces if trace.operation_id == name]

    def _gave(self, case: KnownOperation, chunks: Iterable[Chunk]) -> None:
        case.latest_sample_at, case.heard_at = (
            max([case.latest_sample_at, *(chunk.last_at for chunk in chunks)]),
            self.state.now,
        )

    def _make_room(self, keys: Iterable[str]) -> Iterator[Refusal]:
        """The place that holds too much, or else the most, gives up its oldest samples."""
        settings = self.state.settings
        why = "over-limit", "it had no operation when its location ran out of room to hold samples"
        for place in map(self._places.__getitem__, keys):
            while place.size > settings.max_place_bytes:
                yield from self._let_go(place, place.chunks[: len(place.chunks) // 16 + 1], *why)
        while self._size > settings.max_bytes:
            place = max(self._places.values(), key=lambda place: place.size)
            yield from self._let_go(place, place.chunks[: len(place.chunks) // 4 + 1], *why)

    def _expire(self) -> Iterator[Refusal]:
        clock, hold_ms = self.state.clock, self.state.settings.hold_s * SECOND
        for key, place in list(self._places.items()):
            if over := [chunk for chunk in place.chunks if clock - chunk.heard >= hold_ms]:
                yield from self._let_go(place, over)
            cases = self.state.cases
            place.traces = [
                trace
                for trace in place.traces
                if (case := cases.get(trace.operation_id or ""))
                and self.state.now - case.heard_at < KEEP_TRACES
            ]
            if not (place.chunks or place.traces):
                del self._places[key]

    def _let_go(self, place: Place, chunks: list[Chunk], *cause: str) -> list[Refusal]:
        size, refusals = place.size, list(place.let_go(chunks, *cause))
        self._size += place.size - size
        return refusals

    def _entries(
        self, offset: int, record: Unmatched, changes: Changes, samples_for: dict[str, list[Samples]]
    ) -> Iterator[JournalEntry]:
        for name in dict.fromkeys([*changes.facts, *samples_for]):
            facts, serial = changes.facts.get(name, []), offset * SERIALS_PER_RECORD
            groups = fact_groups(facts)
            parts = [*((None, group) for group in groups), *((s, ()) for s in samples_for.get(name, ()))]
            for number, part in enumerate(parts, serial + 1):
                yield JournalEntry(name, record.received_at, *part, self.state.graph_version, number)
