"""What one journal entry does to one operation. It changes state and plans scores, but runs no model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import msgpack

from ...models.model import Model
from ...schemas.his import HisEvent
from ...schemas.journal import Fact, JournalEntry
from ...schemas.kinds import kind_of
from ...schemas.outputs import SEQUENCE_STRIDE, Notice, SetupEvent, Trigger, Unused, event_id
from ...schemas.record import MINUTE, NEVER, SECOND
from ...schemas.samples import Samples
from ...schemas.timeline import ENDED, MONITORED, Phase, supersedes
from .alerts import AlertBook, Moment
from .artefacts import plausible
from .monitor import Dropped
from .operation import Operation, ScoringPosition
from .settings import EngineSettings
from .view import View, view

MAX_FACTS = 5_000
MAX_FACT_BYTES = 2 * 2**20
_CHANGE_STEP = 10_000  # more than the bins that one entry can close


class Due(NamedTuple):
    """A score to compute."""

    now: Moment
    alerts: AlertBook
    model: Model
    trigger: Trigger
    view: View


class Changed(NamedTuple):
    """A reason to look at the alerts again."""

    now: Moment
    alerts: AlertBook


Planned = Due | Changed | Notice | SetupEvent


class EntryProcessor:
    __slots__ = ("entry", "models", "offset", "operation", "plan", "settings", "status", "steps")

    def __init__(
        self,
        operation: Operation,
        offset: int,
        entry: JournalEntry,
        models: Sequence[Model],
        settings: EngineSettings,
        plan: list[Planned],
    ) -> None:
        self.operation, self.status, self.offset, self.entry = operation, operation.status, offset, entry
        self.models, self.settings, self.plan = models, settings, plan
        self.steps: dict[str, int] = {}

    def adopt(self, setup_id: str, setup_json: str, shadows: Sequence[str]) -> None:
        """Start under the engine's bundles and settings, or change over to them."""
        status, latest = self.status, self.operation.monitor.latest_sample_at
        identity = event_id("setup", status.operation_id, self.offset, setup_id)
        self.plan.append(SetupEvent(identity, status.operation_id, self.offset, setup_json))
        under_way, status.setup_id = bool(status.setup_id), setup_id
        earlier, status.progress = status.progress, {}
        self.operation.caches.clear()
        for model in self.models:
            digest, width = model.identity.digest, model.spec.bin_ms
            fresh = ScoringPosition(
                max(self.operation.bin_start(latest, width), -1), shadow=digest in shadows
            )
            unchanged = digest in earlier and earlier[digest].shadow == fresh.shadow
            status.progress[digest] = earlier[digest] if unchanged else fresh
            if under_way and not unchanged:
                self._score(model, Trigger.SETUP_CHANGED)
        if under_way:
            self._changed()

    def take(self) -> None:
        entry, status = self.entry, self.status
        if entry.is_clock:
            self._clock()
        elif 0 < entry.serial <= status.serial:
            self._refuse(Unused.REPEAT)
        else:
            status.serial, status.heard_at = entry.serial or status.serial, entry.received_at
            if entry.facts:
                self._facts(entry.facts)
            if entry.samples:
                self._samples(entry.samples)
        self._report_dropped()

    def take_after_close(self) -> None:
        """Refuse what comes for a freed operation. A cancelled one still charts facts, without scoring."""
        self.status.heard_at = self.entry.received_at
        if self.status.cancelled:
            self._chart(self.entry.facts)
            self._refuse_samples(Unused.AFTER_CLOSE)
        else:
            self._refuse(Unused.AFTER_CLOSE)

    def _refuse(self, reason: Unused) -> None:
        for fact in self.entry.facts:
            if not kind_of(fact.event).follow_up:
                self._unused_fact(reason, fact)
        self._refuse_samples(reason)

    def _refuse_samples(self, reason: Unused) -> None:
        if self.entry.samples and self.entry.samples.packed:
            self._unused_samples(Dropped(reason, "vitals", self.entry.samples.rows))

    def _samples(self, samples: Samples) -> None:
        operation, status = self.operation, self.status
        source = operation.source("matched" if self.entry.serial else "named")
        monitor = operation.monitor
        latest = monitor.latest_sample_at
        changed_from = source.add(
            samples, self.settings.allowed_lateness_s * SECOND, operation.timeline.in_room_at
        )
        operation.changed_from(changed_from)
        if status.graph_version is None:
            status.graph_version = self.entry.graph_version
        # Samples that are empty, or from a clock that has stopped or jumped back, close no bin with a new
        # reading. Were they to count as a sign of life, scores would stop with no alert.
        stuck = changed_from == NEVER or changed_from == latest == monitor.latest_sample_at
        heard = not stuck and samples.has_values
        if heard or status.monitor_heard_at is None:
            status.monitor_heard_at = self.entry.received_at
        resumed = (
            status.silent and heard and plausible(samples.rows["values"].T, samples.extra_channels).any()
        )
        status.silent &= not resumed
        if resumed or (latest < 0) != (monitor.latest_sample_at < 0):
            self._changed()
        for model in self.models:
            if model.spec.follows_time:
                self._advance(model, changed_from, bool(resumed), corrected=samples.replaces is not None)
        if monitor.dropped and (artefacts := [d for d in monitor.dropped if d.reason is Unused.IMPLAUSIBLE]):
            self._notice_dead_signal(int(artefacts[0].rows["at"].min()))

    def _advance(self, model: Model, changed_from: int, resumed: bool, *, corrected: bool) -> None:
        monitor, width, bin_start = self.operation.monitor, model.spec.bin_ms, self.operation.bin_start
        progress = self.status.progress[model.identity.digest]
        horizon = self.operation.horizons[model.identity.outcome]
        within_open_bin = (
            progress.scored_to <= changed_from and monitor.latest_sample_at < progress.scored_to + width
        )
        if changed_from == NEVER or (within_open_bin and horizon == NEVER and not (resumed or corrected)):
            return
        progress.scored_to = bin_start(changed_from if progress.scored_to < 0 else progress.scored_to, width)
        corrected = corrected and changed_from < min(progress.scored_to + width, horizon)
        progress.behind |= changed_from < (progress.scored_to if horizon == NEVER else horizon)
        closed_to = bin_start(min(monitor.latest_sample_at, horizon), width)
        if closed_to > progress.scored_to:
            monitor.update_medians()
            first, last = monitor.minutes.searchsorted([progress.scored_to, closed_to])
            # A gap in the data gets one event, not one for each empty bin.
            ends = {bin_start(minute, width) + width for minute in monitor.minutes[first:last].tolist()}
            for end in sorted({*ends, closed_to}):
                self._score(model, Trigger.BIN_CLOSED, end)
            progress.behind, resumed = horizon != NEVER, False
        progress.scored_to = closed_to if corrected else max(closed_to, progress.scored_to)
        if corrected:
            self._score(model, Trigger.CORRECTION)
        elif (resumed and horizon == NEVER) or (
            progress.behind and monitor.latest_sample_at + MINUTE >= horizon
        ):
            self._score(model, Trigger.LATE_DATA)  # otherwise the next bin to close takes the late data in

    def _notice_dead_signal(self, first_artefact_at: int) -> None:
        """A monitor that sends nothing but artefacts, such as zeros, is as good as silent."""
        monitor = self.operation.monitor
        monitor.update_medians()
        last_read = monitor.minutes[-1] + MINUTE if len(monitor.minutes) else first_artefact_at
        if monitor.latest_sample_at - last_read >= self.settings.silent_after_s * SECOND:
            self._fall_silent(monitor.latest_sample_at)

    def _facts(self, facts: Sequence[Fact]) -> None:
        operation, status = self.operation, self.status
        first, phase = not status.events, operation.phase
        before = [
            (operation.chart(m.identity.outcome), operation.horizons[m.identity.outcome]) for m in self.models
        ]
        in_room_at = operation.timeline.in_room_at
        trigger = self._chart(facts)
        if trigger is None:
            return
        moved = operation.phase is not phase
        if operation.phase not in MONITORED:
            status.silent = False
        elif phase not in MONITORED:
            status.monitor_heard_at = self.entry.received_at
        for model, (old, old_horizon) in zip(self.models, before, strict=True):
            new, horizon = operation.chart(model.identity.outcome), operation.horizons[model.identity.outcome]
            if (progress := status.progress[model.identity.digest]).scored_to >= 0:  # the bins may have moved
                progress.scored_to = operation.bin_start(progress.scored_to, model.spec.bin_ms)
            if (
                first
                or horizon != old_horizon
                or in_room_at != operation.timeline.in_room_at
                or (moved and Phase.CANCELLED in (phase, operation.phase))
                or (moved and horizon == NEVER and operation.phase not in ENDED)
                or _differ(old.facts, new.facts, model.spec.facts)
                or _differ(old.series, new.series, model.spec.channels)
            ):
                self._score(model, trigger)
        if moved:
            self._changed()

    def _chart(self, facts: Sequence[Fact]) -> Trigger | None:
        """Put the facts on the chart. Returns what they are to a score, or None if none was new."""
        operation, status = self.operation, self.status
        taken, corrected = [], False
        for fact in facts:
            event, held = fact.event, status.events.get(fact.event.event_id)
            if held is not None and not supersedes(event, held):
                self._unused_fact(Unused.REPEAT if event == held else Unused.SUPERSEDED, fact)
            elif not self._keep(event, held):
                self._unused_fact(Unused.OVER_LIMIT, fact)
            else:
                operation.changed_from(min(event.occurred_at, (held or event).occurred_at) - 1)
                taken.append(event)
                corrected |= held is not None
        if not taken:
            return None
        operation.charted(taken, corrected=corrected)
        return Trigger.CORRECTION if corrected else Trigger.HIS_EVENT

    def _keep(self, event: HisEvent, held: HisEvent | None) -> bool:
        """Hold the event if there is room. Some is reserved, so that a flooded operation can still end."""
        status, room = self.status, 1.1 if event.milestone or event.cancellation else 1
        growth = len(msgpack.encode(event)) - (len(msgpack.encode(held)) if held else 0)
        too_many = held is None and len(status.events) >= MAX_FACTS * room
        if too_many or (growth > 0 and status.event_bytes + growth > MAX_FACT_BYTES * room):
            return False
        status.events[event.event_id] = event
        status.event_bytes += growth
        return True

    def _clock(self) -> None:
        operation, status, now = self.operation, self.status, self.entry.received_at
        if now >= operation.idle_at(self.settings) and operation.yet_to_begin:
            operation.forget_samples()  # they were taken on the ward, and the operation is still to come
            self._changed()
        elif now >= operation.idle_at(self.settings):
            status.freed = True
            operation.monitor.update_medians()
            for model in self.models:
                self._score(model, Trigger.CLOSED)
            status.silent = False
            self._changed()
        elif now >= operation.silent_at(self.settings) and status.monitor_heard_at is not None:
            heard = (
                operation.monitor.latest_sample_at
                if operation.monitor.latest_sample_at >= 0
                else operation.latest_at
            )
            self._fall_silent(heard + now - status.monitor_heard_at)
            for model in self.models:
                if status.progress[model.identity.digest].behind:
                    self._score(model, Trigger.LATE_DATA)

    def _fall_silent(self, at: int) -> None:
        if self.operation.phase in MONITORED and not self.status.silent:
            self.status.silent = True
            for model in self.models:
                if model.spec.monitor_columns:
                    self._score(model, Trigger.SILENCE, at)
            self._changed(at)

    def _score(self, model: Model, trigger: Trigger, at: int | None = None) -> None:
        identity = model.identity
        if at is None:
            at = self.operation.time(identity.outcome)
        self.status.progress[identity.digest].behind = False
        seen = view(self.operation, model, at, open_bin=trigger is not Trigger.BIN_CLOSED)
        self.plan.append(Due(self._moment(at, identity.digest), self.status.alerts, model, trigger, seen))

    def _changed(self, at: int | None = None) -> None:
        self.plan.append(Changed(self._moment(at or self.operation.latest_at), self.status.alerts))

    def _moment(self, at: int, digest: str = "") -> Moment:
        # Each bundle counts its own steps, so its events do not depend on which bundles run beside it. A
        # change takes the next number after them all, because alerts follow both scores and changes.
        if digest:
            step = self.steps[digest] = max(self.steps.get(digest, -1), self.steps.get("", -1)) + 1
        else:
            step = self.steps[""] = (max(self.steps.values(), default=0) // _CHANGE_STEP + 1) * _CHANGE_STEP
        operation = self.operation
        return Moment(
            self.status.operation_id,
            self.offset * SEQUENCE_STRIDE + step,
            at,
            self.entry.received_at,
            operation.phase,
            operation.timeline.location,
            self.status.silent,
        )

    def _report_dropped(self) -> None:
        dropped = self.operation.monitor.dropped
        while dropped:
            self._unused_samples(dropped.pop(0))

    def _unused_samples(self, dropped: Dropped) -> None:
        reason, subject, rows = dropped
        # Some monitors resend the cuff with every sample: listing those would double the archive.
        listed = rows[:0] if reason is Unused.CUFF_RESENT else rows
        sources = tuple(listed["partition"].tolist()), tuple(listed["offset"].tolist())
        self._notice(reason, subject, int(rows["at"].min()), len(rows), *sources)

    def _unused_fact(self, reason: Unused, fact: Fact) -> None:
        self._notice(
            reason, fact.event.event_id, fact.event.occurred_at, 1, (fact.partition,), (fact.offset,)
        )

    def _notice(
        self,
        reason: Unused,
        subject: str,
        at: int,
        count: int,
        partitions: tuple[int, ...],
        offsets: tuple[int, ...],
    ) -> None:
        operation_id = self.status.operation_id
        identity = event_id(
            "notice", operation_id, self.offset, reason, subject, at, count, partitions, offsets
        )
        self.plan.append(
            Notice(identity, operation_id, self.offset, at, reason, count, subject, partitions, offsets)
        )


def _differ(old: Mapping[str, object], new: Mapping[str, object], names: Sequence[str]) -> bool:
    return list(map(old.get, names)) != list(map(new.get, names))
