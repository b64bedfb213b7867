"""Everything the engine holds about one operation, and its snapshot."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import numpy as np

from ...models.inputs import Floats
from ...schemas import formats
from ...schemas.his import HisEvent
from ...schemas.outcomes import OUTCOMES
from ...schemas.patients import Ownership
from ...schemas.record import MINUTE, NEVER, SECOND
from ...schemas.timeline import ENDED, MONITORED, RANK, Phase, Timeline, chronological, standing
from .alerts import AlertBook
from .chart import Chart
from .monitor import Monitor, MonitorState
from .settings import EngineSettings
from .sources import BothSources

SampleRoute = Literal["named", "matched"]


class ScoringPosition(msgspec.Struct, array_like=True):
    """How far one bundle has scored the operation."""

    scored_to: int = -1
    """The end of the last closed bin."""
    behind: bool = False
    """Samples have come that the newest score should have used."""
    shadow: bool = False


class BinCache:
    """One bundle's closed bins and memo. Never saved: both can be rebuilt."""

    __slots__ = ("bins", "bounds", "memo", "valid_to")

    def __init__(self) -> None:
        self.bins: Floats = np.empty((0, 0))
        self.bounds: tuple[int, int, int] | None = None
        self.valid_to = 0
        self.memo: dict[str, Any] = {}


class Status(msgspec.Struct):
    """The part of an operation that is saved as it stands."""

    operation_id: str
    offset: int = -1
    """The last journal entry applied."""
    serial: int = 0
    setup_id: str = ""
    graph_version: int | None = None
    """Fixed by the first samples."""
    heard_at: int = 0
    monitor_heard_at: int | None = None
    """None until samples are expected."""
    silent: bool = False
    freed: bool = False
    cancelled: bool = False
    """Of a marker, which then keeps its events in case the operation goes ahead after all."""
    events: dict[str, HisEvent] = {}
    event_bytes: int = 0
    progress: dict[str, ScoringPosition] = {}
    alerts: AlertBook = msgspec.field(default_factory=AlertBook)


_SNAPSHOT_DECODER = msgspec.msgpack.Decoder(tuple[Status, dict[SampleRoute, MonitorState]])


class Operation:
    __slots__ = (
        "_charts", "_ownership", "_sources", "_standing",
        "caches", "horizons", "monitor", "patient_id", "status", "timeline",
    )  # fmt: skip

    def __init__(self, status: Status, sources: Mapping[SampleRoute, MonitorState] | None = None) -> None:
        self.status = status
        self.monitor: Monitor | BothSources = Monitor()
        self._sources: dict[SampleRoute, Monitor] = {}
        for source, state in (sources or {}).items():
            self._attach(source, Monitor(state))
        self.caches: dict[str, BinCache] = {}
        self._standing: list[HisEvent]
        self._charts: dict[int, Chart]
        self.horizons: dict[str, int]
        self._reread()

    def source(self, source: SampleRoute) -> Monitor:
        """Where to add samples. `monitor` is where to read them."""
        if source not in self._sources:
            self._attach(source, Monitor())
        return self._sources[source]

    def _attach(self, source: SampleRoute, monitor: Monitor) -> None:
        self._sources[source] = monitor
        self.monitor = (
            BothSources(self._sources["named"], self._sources["matched"])
            if len(self._sources) > 1
            else monitor
        )

    def snapshot(self) -> bytes:
        sources = {source: monitor.state() for source, monitor in self._sources.items()}
        return formats.SNAPSHOT.pack((self.status, sources))

    @classmethod
    def restore(cls, snapshot: bytes) -> "Operation":
        return cls(*formats.SNAPSHOT.unpack(snapshot, _SNAPSHOT_DECODER))

    def charted(self, events: list[HisEvent], *, corrected: bool) -> None:
        """Call after these have gone into `status.events`."""
        new = standing(events)
        in_order = not (self._standing and new and chronological(new[0]) < chronological(self._standing[-1]))
        if corrected or not in_order:
            self._reread()
            return
        self._standing += new
        in_use = set(self.horizons.values())
        self._charts = {h: chart.after(new, h) for h, chart in self._charts.items() if h in in_use}
        self._follow(new)

    def _reread(self) -> None:
        self._standing = standing(self.status.events.values())
        self._charts = {}
        self.timeline = Timeline()
        self._ownership = Ownership()
        self._follow(self._standing)

    def _follow(self, events: list[HisEvent]) -> None:
        """Take in the newest standing events. This must not cost more as the operation goes on."""
        for event in events:
            self.timeline.add(event)
            self._ownership.add(event)
        self.patient_id = self._ownership.patient()
        self.horizons = _Horizons(self.timeline)

    def marker(self, heard_at: int) -> "Operation":
        """What is kept of a freed operation, so that stragglers cannot revive it."""
        status = self.status
        marker = Status(status.operation_id, status.offset, heard_at=heard_at, freed=True)
        if self.timeline.cancelled:
            marker.cancelled = True
            marker.events = status.events
            marker.event_bytes = status.event_bytes
        return Operation(marker)

    def goes_ahead_with(self, events: list[HisEvent]) -> bool:
        """Whether these events would leave a cancelled operation booked or under way again."""
        timeline = Timeline.of(standing([*self.status.events.values(), *events]))
        return not timeline.cancelled and (timeline.booked or timeline.in_room_at is not None)

    def chart(self, outcome: str) -> Chart:
        horizon = self.horizons[outcome]
        if horizon not in self._charts:
            self._charts[horizon] = Chart().after(self._standing, horizon)
        return self._charts[horizon]

    def changed_from(self, at: int) -> None:
        for cache in self.caches.values():
            if at < cache.valid_to:
                cache.valid_to = at

    @property
    def phase(self) -> Phase:
        phase = self.timeline.phase
        if self.status.freed and phase not in ENDED:
            return Phase.CLOSED
        return Phase.IN_ROOM if phase is Phase.BOOKED and self.monitor.latest_sample_at >= 0 else phase

    @property
    def yet_to_begin(self) -> bool:
        """It is booked and has samples, but no milestone says that they came from a theatre."""
        booked = self.timeline.phase is Phase.BOOKED and self.timeline.booked
        return booked and self.monitor.latest_sample_at >= 0

    def forget_samples(self) -> None:
        self.monitor, self._sources, self.caches = Monitor(), {}, {}
        status = self.status
        status.silent, status.monitor_heard_at, status.graph_version = False, None, None
        status.progress = {
            digest: ScoringPosition(shadow=old.shadow) for digest, old in status.progress.items()
        }

    def phase_as_input(self, outcome: str) -> Phase:
        """It stops at the horizon and ignores closing, or a score would depend on when it was last made."""
        begun = Phase.IN_ROOM if self.monitor.latest_sample_at >= 0 else Phase.BOOKED
        furthest = max([begun, *self.timeline.reached_at], key=RANK.__getitem__)
        return min(furthest, OUTCOMES[outcome].horizon.phase, key=RANK.__getitem__)

    def bin_start(self, at: int, width: int) -> int:
        """Bins count from the minute of entering the room, so that theatres do not all score at once."""
        origin = self.timeline.in_room_at or self.monitor.first_at
        return at - (at - origin // MINUTE * MINUTE) % width

    def time(self, outcome: str) -> int:
        """The latest moment that the operation's inputs speak of."""
        horizon = self.horizons[outcome]
        return (
            horizon if horizon != NEVER else max(self.monitor.latest_sample_at, self.chart(outcome).latest_at)
        )

    @property
    def latest_at(self) -> int:
        return max(self.monitor.latest_sample_at, self._standing[-1].occurred_at if self._standing else 0)

    def silent_at(self, settings: EngineSettings) -> int:
        """When, by the wall clock, the monitor's silence would call for an event."""
        status = self.status
        expected = self.phase in MONITORED and not status.silent
        if status.monitor_heard_at is None or not (
            expected or any(p.behind for p in status.progress.values())
        ):
            return NEVER
        return status.monitor_heard_at + settings.silent_after_s * SECOND

    def idle_at(self, settings: EngineSettings) -> int:
        """When, by the wall clock, to free the operation or to forget its marker."""
        if self.status.cancelled or self.phase is Phase.BOOKED:
            wait_s = settings.abandon_booking_after_s
        elif self.status.freed:
            wait_s = settings.forget_after_s
        elif self.phase is Phase.CLOSED:
            wait_s = settings.close_after_s
        else:
            wait_s = settings.abandon_after_s
        return self.status.heard_at + wait_s * SECOND


class _Horizons(dict[str, int]):
    """Each outcome's horizon, worked out when it is first asked for."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    def __missing__(self, outcome: str) -> int:
        return self.setdefault(outcome, self._timeline.horizon(OUTCOMES[outcome].horizon.phase))
