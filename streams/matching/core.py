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
from .occupancy import stays_of
from .outline import place_name
from .place import Chunk, Place
from .records import KnownOperation, UnassignedEvent
from .refusals import Refusal, refused_samples
from .settings import MatchingSettings

SERIALS_PER_RECORD = 2**20
"""A record's entries take their serials from its offset times this."""
MAX_CLOCK_STEP = MINUTE
"""Time that the workers spent stopped does not count against a sample: its milestone was not read either."""
MAX_DISORDER = 5 * MINUTE
"""Below the engine's allowed lateness. Samples further behind than this have their minutes restated."""
KEEP_TRACES = 2 * DAY
"""Less than it takes to seal an operation, whose visits then go."""

# A place's key is one of these, followed by its location or its patient's id.
_AT_LOCATION = "at "
_OF_PATIENT = "of "

_StalePlaces = dict[str, bool]
"""The keys of the places whose stays may have changed, each with whether to judge all its samples again."""


class Matched(NamedTuple):
    """What one record gives rise to: entries for the journal, and inputs to make dead letters of."""

    entries: list[JournalEntry]
    refusals: list[Refusal]


class _State(msgspec.Struct):
    """All that a checkpoint holds."""

    settings: MatchingSettings
    offset: int = 0
    """The next record to fold."""
    now: int = 0
    """The latest wall-clock time on any record."""
    clock: int = 0
    """How long the workers have run. No device's clock moves it."""
    graph_version: int = 0
    places: dict[str, Place] = {}
    cases: dict[str, KnownOperation] = {}
    """The operations, by id."""
    loose: dict[str, list[UnassignedEvent]] = {}
    """The revisions of each unassigned event, by event id."""


class Matcher:
    """Gives samples and HIS events to their operations, and takes them back when the chart changes.

    The same records give the same entries, serials included, from any snapshot on.
    """

    def __init__(self, settings: MatchingSettings | None = None, state: _State | None = None) -> None:
        self.state = state or _State(settings or MatchingSettings())
        self._places = self.state.places
        self._operations = self.state.cases
        self._directory = Directory(self._operations, self.state.loose)
        self._held_bytes = sum(place.size for place in self._places.values())

    def snapshot(self) -> bytes:
        """The whole state, as a checkpoint stores it."""
        return formats.CHECKPOINT.pack(self.state)

    @classmethod
    def restore(cls, snapshot: bytes) -> "Matcher":
        """The matcher that gave this snapshot, with the settings that it had then."""
        return cls(state=formats.CHECKPOINT.unpack(snapshot, msgspec.msgpack.Decoder(_State)))

    def waiting(self) -> Counter[str]:
        """How many held samples have no operation, by reason."""
        counts: Counter[str] = Counter()
        for place in self._places.values():
            for chunk in place.chunks:
                if chunk.doubt:
                    counts[chunk.doubt.value] += len(chunk.rows)
        return counts

    def tick_due_at(self) -> int:
        """When, by the wall clock, an empty record should say that time has passed."""
        state = self.state
        if self._held_bytes:
            return state.now + state.settings.tick_ms
        return state.now + HOUR if state.loose or state.cases else NEVER

    def fold(self, offset: int, record: Unmatched) -> Matched:
        """Take in the record at this offset of the unmatched topic. One already folded gives nothing."""
        state = self.state
        if offset < state.offset:
            return Matched([], [])
        previous_now = state.now
        previous_clock = state.clock
        state.offset = offset + 1
        state.now = max(previous_now, record.received_at)
        state.clock += min(state.now - previous_now, MAX_CLOCK_STEP)
        state.graph_version = max(state.graph_version, record.graph_version)

        # HIS events and new readings can both change who was where.
        refusals: list[Refusal] = []
        for fact in record.facts:
            refusals += self._directory.add(fact, state.now)
        changes = self._directory.settle()
        stale = self._places_touched(changes)
        arrived = []
        for pack in record.packs:
            key = self._admit(pack, stale)
            if key is None:
                refusals += self._refuse_new_place(pack)
            else:
                arrived.append((key, pack))

        # Held samples change hands first, and then the new ones are given out.
        samples_for = self._rejudge(stale, refusals)
        for operation_id, chunks in self._hold(arrived).items():
            samples_for[operation_id] += self._hand_over(self._operations[operation_id], chunks)

        # Let go of what there is no room for, and of what has been kept long enough.
        refusals += self._make_room(sorted({key for key, _ in arrived} | stale.keys()))
        if state.clock // state.settings.tick_ms != previous_clock // state.settings.tick_ms:
            refusals += self._expire()
        if state.now // HOUR != previous_now // HOUR:
            refusals += self._directory.expire(state.now)
        return Matched(list(self._entries(offset, record, changes, samples_for)), refusals)

    def _places_touched(self, changes: Changes) -> _StalePlaces:
        """The places whose stays may have changed, and whether their monitors' patients have too."""
        keys: set[str] = set()
        unplaced: set[str] = set()  # patients with a visit that names no location
        for visit in changes.visits:
            if visit.location:
                keys.add(_AT_LOCATION + visit.location)
            for patient in visit.patients:
                group = self._directory.identities.group(patient)
                keys.update(_OF_PATIENT + patient_id for patient_id in group)
                if not visit.location:
                    unplaced |= group
        stale = dict.fromkeys(keys & self._places.keys(), False)
        if unplaced or changes.patients:
            for key, place in self._places.items():
                if not changes.patients.isdisjoint(place.patients):
                    stale[key] = True
                elif not unplaced.isdisjoint(place.patients):
                    stale[key] = False
        return stale

    def _admit(self, pack: Pack, stale: _StalePlaces) -> str | None:
        """Find or open the pack's place, and add it to `stale` if its stays need working out again.

        Returns the place's key, or None if it is new and there is no room for another.
        """
        directory = self._directory
        location = place_name(pack.source.location)
        patient = pack.source.patient_id or ""
        key = _AT_LOCATION + location if location else _OF_PATIENT + patient
        if key not in self._places:
            if len(self._places) >= self.state.settings.max_places:
                # A charted place always gets in, so that a device that invents locations cannot shut it out.
                charted = directory.visits_to(location) if location else directory.visits_of(patient)
                if not charted:
                    return None
            self._places[key] = Place(location)
            stale[key] = False
        place = self._places[key]
        stays_may_change = place.note_readings(pack)
        if stays_may_change or not all(directory.is_open(stay.operation_id) for stay in place.stays):
            stale.setdefault(key, False)
        return key

    def _refuse_new_place(self, pack: Pack) -> Iterator[Refusal]:
        message = f"samples are held for {len(self._places)} locations already"
        return refused_samples(pack.source, pack.samples.topic, pack.samples.block, "over-limit", message)

    def _update_stays(self, place: Place) -> int:
        """Work out the place's stays again. Returns the earliest time whose samples may have a new fate."""
        directory = self._directory
        gaps = place.gaps
        before = place.stays
        of_its_patients = {visit for patient in place.patients for visit in directory.visits_of(patient)}
        if place.location:
            unplaced = (visit for visit in of_its_patients if not visit.location)
            place.stays = stays_of(directory.visits_to(place.location), gaps)
            place.stays += stays_of(unplaced, gaps, placed=False)
        else:
            place.stays = stays_of(of_its_patients, gaps)
        changed = set(before) ^ set(place.stays)
        return min((stay.start for stay in changed), default=NEVER)

    def _rejudge(self, stale: _StalePlaces, refusals: list[Refusal]) -> dict[str, list[Samples]]:
        """Judge the stale places' samples again, and return what to journal for each operation.

        Samples that change hands but are no longer held are added to `refusals`.
        """
        survivor = self._directory.identities.survivor
        gained: dict[str, list[Chunk]] = defaultdict(list)
        lost: dict[str, list[Chunk]] = defaultdict(list)
        for key, judge_all in sorted(stale.items()):
            place = self._places[key]
            changed_from = self._update_stays(place)
            since = -NEVER if judge_all else changed_from
            size_before = place.size
            for former, chunk in place.rejudge(since, survivor):
                if former is not None:
                    lost[former].append(chunk)
                if chunk.operation_id is not None:
                    gained[chunk.operation_id].append(chunk)
            for trace in place.disown(since, survivor):
                lost[trace.operation_id or ""].append(trace)
                refusals.append(trace.corrected_late())
            self._held_bytes += place.size - size_before

        samples_for: dict[str, list[Samples]] = defaultdict(list)
        for operation_id in sorted(gained.keys() | lost.keys()):
            if self._directory.is_open(operation_id):
                operation = self._operations[operation_id]
                samples_for[operation_id] += self._restate(
                    operation, gained[operation_id], lost[operation_id]
                )
        return samples_for

    def _restate(
        self, operation: KnownOperation, gained: list[Chunk], lost: list[Chunk]
    ) -> Iterator[Samples]:
        """Restate the minutes that changed hands. If the operation only gains newer samples, append them."""
        if lost or any(chunk.first_at <= operation.latest_sample_at for chunk in gained):
            held, traces = self._given_to(operation.operation_id)
            # Minutes that are only partly held cannot be restated, so there the engine decides what is late.
            stragglers = [
                chunk for chunk in gained if handover.overlaps(traces, chunk.first_at, chunk.last_at + 1)
            ]
            changed = lost + [chunk for chunk in gained if chunk not in stragglers]
            if changed:
                yield from handover.restated(changed, held, traces)
            yield from handover.appended(stragglers)
        else:
            yield from handover.appended(gained)
        self._note_given(operation, gained)

    def _hold(self, arrived: Iterable[tuple[str, Pack]]) -> dict[str, list[Chunk]]:
        """Hold each new pack in its place. Returns the chunks that have an operation, by its id."""
        given: dict[str, list[Chunk]] = defaultdict(list)
        survivor = self._directory.identities.survivor
        open_ms = self.state.settings.hold_s * SECOND // 32
        for key, pack in arrived:
            place = self._places[key]
            size_before = place.size
            for chunk in place.hold(pack, self.state.clock, open_ms, survivor):
                if chunk.operation_id is not None:
                    given[chunk.operation_id].append(chunk)
            self._held_bytes += place.size - size_before
        return given

    def _hand_over(self, operation: KnownOperation, new: list[Chunk]) -> Iterator[Samples]:
        """Give an operation its new samples, restating their minutes if they are far behind its latest.

        A theatre's partition may be read long after its bay's, and the engine would take it as late.
        """
        late_before = operation.latest_sample_at - MAX_DISORDER
        if any(chunk.first_at < late_before for chunk in new):
            held, _ = self._given_to(operation.operation_id)
            # An old cuff reading that comes with every message must not be a correction every time.
            if handover.adds_to(held, new, late_before):
                yield from self._restate(operation, gained=new, lost=[])
                return
        yield from handover.appended(new)
        self._note_given(operation, new)

    def _given_to(self, operation_id: str) -> tuple[list[Chunk], list[Chunk]]:
        """The operation's held samples, and its traces."""
        held: list[Chunk] = []
        traces: list[Chunk] = []
        for place in self._places.values():
            if any(stay.operation_id == operation_id for stay in place.stays):
                held += [chunk for chunk in place.chunks if chunk.operation_id == operation_id]
                traces += [trace for trace in place.traces if trace.operation_id == operation_id]
        return held, traces

    def _note_given(self, operation: KnownOperation, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            if chunk.last_at > operation.latest_sample_at:
                operation.latest_sample_at = chunk.last_at
        operation.heard_at = self.state.now

    def _make_room(self, keys: Iterable[str]) -> Iterator[Refusal]:
        """Get back within the limits on bytes, after the places with these keys have grown.

        The place that holds too much, or else the most, gives up its oldest samples.
        """
        settings = self.state.settings
        message = "it had no operation when its location ran out of room to hold samples"
        for key in keys:
            place = self._places[key]
            while place.size > settings.max_place_bytes:
                oldest = place.chunks[: len(place.chunks) // 16 + 1]
                yield from self._let_go(place, oldest, "over-limit", message)
        while self._held_bytes > settings.max_bytes:
            fullest = max(self._places.values(), key=lambda place: place.size)
            oldest = fullest.chunks[: len(fullest.chunks) // 4 + 1]
            yield from self._let_go(fullest, oldest, "over-limit", message)

    def _expire(self) -> Iterator[Refusal]:
        """Let go of the chunks and traces whose time is up, and of the places that this leaves empty."""
        clock = self.state.clock
        hold_ms = self.state.settings.hold_s * SECOND
        for key, place in list(self._places.items()):
            expired = [chunk for chunk in place.chunks if clock - chunk.heard >= hold_ms]
            if expired:
                yield from self._let_go(place, expired)
            place.traces = [trace for trace in place.traces if self._can_take_back(trace)]
            if not (place.chunks or place.traces):
                del self._places[key]

    def _can_take_back(self, trace: Chunk) -> bool:
        """Whether the trace's operation was heard of recently enough for the trace to be kept."""
        operation = self._operations.get(trace.operation_id or "")
        return operation is not None and self.state.now - operation.heard_at < KEEP_TRACES

    def _let_go(
        self, place: Place, chunks: list[Chunk], reason: str | None = None, message: str | None = None
    ) -> list[Refusal]:
        """Have the place let these chunks go, and keep count of the bytes that it frees."""
        size_before = place.size
        refusals = list(place.let_go(chunks, reason, message))
        self._held_bytes += place.size - size_before
        return refusals

    def _entries(
        self, offset: int, record: Unmatched, changes: Changes, samples_for: dict[str, list[Samples]]
    ) -> Iterator[JournalEntry]:
        """The record's journal entries: for each operation its facts, then its samples, in rising serials."""
        graph_version = self.state.graph_version
        for operation_id in dict.fromkeys([*changes.facts, *samples_for]):
            serial = offset * SERIALS_PER_RECORD
            for facts in fact_groups(changes.facts.get(operation_id, [])):
                serial += 1
                yield JournalEntry(operation_id, record.received_at, None, facts, graph_version, serial)
            for samples in samples_for.get(operation_id, ()):
                serial += 1
                yield JournalEntry(operation_id, record.received_at, samples, (), graph_version, serial)
