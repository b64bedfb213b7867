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
"""How samples came: under the operation's id, or through matching."""


class ScoringPosition(msgspec.Struct, array_like=True):
    """How far one bundle has scored the operation."""

    scored_to: int = -1
    """The end of the last closed bin, or -1."""
    behind: bool = False
    """Samples have come that the newest score should have used."""
    shadow: bool = False


class BinCache:
    """One bundle's closed bins and memo. Never saved: both can be rebuilt."""

    __slots__ = ("bins", "bounds", "memo", "valid_to")

    def __init__(self) -> None:
        self.bins: Floats = np.empty((0, 0))
        self.bounds: tuple[int, int, int] | None = None
        """The first bin's start, the first reading's time and the horizon that `bins` were built for."""
        self.valid_to = 0
        """No input from before this time has changed since they were built."""
        self.memo: dict[str, Any] = {}


class Status(msgspec.Struct):
    """The part of an operation that is saved as it stands."""

    operation_id: str
    offset: int = -1
    """The last journal entry applied."""
    serial: int = 0
    """That of the last entry from matching."""
    setup_id: str = ""
    graph_version: int | None = None
    """Fixed by the first samples."""
    heard_at: int = 0
    """When, by the wall clock, input last came."""
    monitor_heard_at: int | None = None
    """The same for a sign of life from the monitor. None until samples are expected."""
    silent: bool = False
    freed: bool = False
    cancelled: bool = False
    """Of a marker, which then keeps its events and samples in case the operation goes ahead after all."""
    events: dict[str, HisEvent] = {}
    """The highest revision of each HIS event, by id."""
    event_bytes: int = 0
    progress: dict[str, ScoringPosition] = {}
    """By the bundle's digest."""
    alerts: AlertBook = msgspec.field(default_factory=AlertBook)


_SNAPSHOT_DECODER = msgspec.msgpack.Decoder(tuple[Status, dict[SampleRoute, MonitorState]])


class Operation:
    """One operation as the engine holds it, or the marker of one that has been freed.

    Only `status` and the monitors are saved. The timeline, patient, horizons and charts all follow from the
    HIS events in `status`.
    """

    __slots__ = (
        "_charts", "_ownership", "_sources", "_standing",
        "caches", "horizons", "monitor", "patient_id", "status", "timeline",
    )  # fmt: skip

    def __init__(self, status: Status, sources: Mapping[SampleRoute, MonitorState] | None = None) -> None:
        self.status = status
        self.monitor: Monitor | BothSources = Monitor()
        self._sources: dict[SampleRoute, Monitor] = {}
        for route, state in (sources or {}).items():
            self._attach(route, Monitor(state))
        self.caches: dict[str, BinCache] = {}
        self._standing: list[HisEvent]
        self._charts: dict[int, Chart]  # by horizon
        self.horizons: dict[str, int]
        self._reread()

    def source(self, route: SampleRoute) -> Monitor:
        """The monitor that takes this route's samples. Read them from `monitor`, which has every route's."""
        if route not in self._sources:
            self._attach(route, Monitor())
        return self._sources[route]

    def _attach(self, route: SampleRoute, monitor: Monitor) -> None:
        """Give a route its monitor, and make `self.monitor` read from every route in use."""
        self._sources[route] = monitor
        if len(self._sources) > 1:
            self.monitor = BothSources(self._sources["named"], self._sources["matched"])
        else:
            self.monitor = monitor

    def snapshot(self) -> bytes:
        """The operation as the changelog stores it."""
        return formats.SNAPSHOT.pack((self.status, self._source_states()))

    def _source_states(self) -> dict[SampleRoute, MonitorState]:
        return {route: monitor.state() for route, monitor in self._sources.items()}

    @classmethod
    def restore(cls, snapshot: bytes) -> "Operation":
        """The operation that gave this snapshot."""
        status, sources = formats.SNAPSHOT.unpack(snapshot, _SNAPSHOT_DECODER)
        return cls(status, sources)

    def update_charts(self, events: list[HisEvent], *, corrected: bool) -> None:
        """Bring the charts and the timeline up to date, after these events have gone into `status.events`.

        A correction, or an event that is out of order, means reading them all again.
        """
        new = standing(events)
        out_of_order = self._standing and new and chronological(new[0]) < chronological(self._standing[-1])
        if corrected or out_of_order:
            self._reread()
            return
        self._standing += new
        in_use = set(self.horizons.values())
        self._charts = {
            horizon: chart.after(new, horizon) for horizon, chart in self._charts.items() if horizon in in_use
        }
        self._follow(new)

    def _reread(self) -> None:
        """Work out afresh all that follows from `status.events`."""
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
        if not self.timeline.cancelled:
            return Operation(marker)
        marker.cancelled = True
        marker.serial = status.serial
        marker.graph_version = status.graph_version
        marker.events = status.events
        marker.event_bytes = status.event_bytes
        return Operation(marker, self._source_states())

    def goes_ahead_with(self, events: list[HisEvent]) -> bool:
        """Whether these events would leave a cancelled operation booked or under way again."""
        if not events:
            return False
        timeline = Timeline.of(standing([*self.status.events.values(), *events]))
        return not timeline.cancelled and (timeline.booked or timeline.in_room_at is not None)

    def chart(self, outcome: str) -> Chart:
        """The chart up to this outcome's horizon."""
        horizon = self.horizons[outcome]
        if horizon not in self._charts:
            self._charts[horizon] = Chart().after(self._standing, horizon)
        return self._charts[horizon]

    def invalidate_bins(self, changed_from: int) -> None:
        """Have every bundle build its bins again from this time on."""
        for cache in self.caches.values():
            if changed_from < cache.valid_to:
                cache.valid_to = changed_from

    @property
    def phase(self) -> Phase:
        """The timeline's phase, except that samples put a booking in the room, and freeing closes it."""
        phase = self.timeline.phase
        if self.status.freed and phase not in ENDED:
            return Phase.CLOSED
        return Phase.IN_ROOM if phase is Phase.BOOKED and self.monitor.latest_sample_at >= 0 else phase

    @property
    def yet_to_begin(self) -> bool:
        """Whether it is booked and has samples, but no milestone says that they came from a theatre."""
        booked = self.timeline.phase is Phase.BOOKED and self.timeline.booked
        return booked and self.monitor.latest_sample_at >= 0

    def forget_samples(self) -> None:
        """Go back to having had no samples. The HIS events and the alerts stay."""
        self.monitor = Monitor()
        self._sources = {}
        self.caches = {}
        status = self.status
        status.silent = False
        status.monitor_heard_at = None
        status.graph_version = None
        status.progress = {
            digest: ScoringPosition(shadow=old.shadow) for digest, old in status.progress.items()
        }

    def phase_as_input(self, outcome: str) -> Phase:
        """The phase that a bundle for this outcome is given as a fact.

        It stops at the horizon and ignores closing, or a score would depend on when it was last made.
        """
        begun = Phase.IN_ROOM if self.monitor.latest_sample_at >= 0 else Phase.BOOKED
        furthest = max([begun, *self.timeline.reached_at], key=RANK.__getitem__)
        return min(furthest, OUTCOMES[outcome].horizon.phase, key=RANK.__getitem__)

    def bin_start(self, at: int, width: int) -> int:
        """The start of the bin that `at` falls in, for bins of `width` milliseconds.

        Bins count from the minute of entering the room, so that theatres do not all score at once.
        """
        origin = self.timeline.in_room_at or self.monitor.first_at
        return at - (at - origin // MINUTE * MINUTE) % width

    def time(self, outcome: str) -> int:
        """The latest moment that the operation's inputs speak of, or the outcome's horizon if it has one."""
        horizon = self.horizons[outcome]
        if horizon != NEVER:
            return horizon
        return max(self.monitor.latest_sample_at, self.chart(outcome).latest_at)

    @property
    def latest_at(self) -> int:
        """The time of the newest sample or standing event, whatever the horizons."""
        latest_event_at = self._standing[-1].occurred_at if self._standing else 0
        return max(self.monitor.latest_sample_at, latest_event_at)

    def silent_at(self, settings: EngineSettings) -> int:
        """When, by the wall clock, the monitor's silence would call for an event."""
        status = self.status
        if status.monitor_heard_at is None:
            return NEVER
        samples_expected = self.phase in MONITORED and not status.silent
        if samples_expected or any(position.behind for position in status.progress.values()):
            return status.monitor_heard_at + settings.silent_after_s * SECOND
        return NEVER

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
