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
from .notices import fact_notice, samples_notice
from .operation import Operation, ScoringPosition
from .settings import EngineSettings
from .view import View, view

MAX_FACTS = 5_000
MAX_FACT_BYTES = 2 * 2**20

_CHANGE_STEP = 10_000  # more than the bins that one entry can close
_NO_BUNDLE = ""  # in place of a digest, for the steps that are changes and not scores


class Due(NamedTuple):
    """A score to compute."""

    now: Moment
    alerts: AlertBook
    model: Model
    trigger: Trigger
    view: View


class AlertCheck(NamedTuple):
    """A reason to look at the alerts again."""

    now: Moment
    alerts: AlertBook


Planned = Due | AlertCheck | Notice | SetupEvent


class EntryProcessor:
    """Applies one entry to its operation, and appends to `plan` the scores, changes and notices that follow.

    One is made for each entry. `_add_samples` and `_advance` run for nearly all of them, and so keep their
    steps inline.
    """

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
        self.operation = operation
        self.status = operation.status
        self.offset = offset
        self.entry = entry
        self.models = models
        self.settings = settings
        self.plan = plan
        self.steps: dict[str, int] = {}
        """The number of each bundle's last step within this entry, by digest."""

    def adopt_setup(self, setup_id: str, setup_json: str, shadows: Sequence[str]) -> None:
        """Start under the engine's bundles and settings, or change over to them.

        On a change, a bundle that is new, or has moved between shadow and live, scores at once.
        """
        operation = self.operation
        status = self.status
        setup_event_id = event_id("setup", status.operation_id, self.offset, setup_id)
        self.plan.append(SetupEvent(setup_event_id, status.operation_id, self.offset, setup_json))

        under_way = bool(status.setup_id)
        earlier = status.progress
        status.setup_id = setup_id
        status.progress = {}
        operation.caches.clear()
        for model in self.models:
            digest = model.identity.digest
            shadow = digest in shadows
            if digest in earlier and earlier[digest].shadow == shadow:
                status.progress[digest] = earlier[digest]
                continue
            open_bin_start = operation.bin_start(operation.monitor.latest_sample_at, model.spec.bin_ms)
            status.progress[digest] = ScoringPosition(max(open_bin_start, -1), shadow=shadow)
            if under_way:
                self._plan_score(model, Trigger.SETUP_CHANGED)
        if under_way:
            self._plan_alert_check()

    def apply(self) -> None:
        """Apply the entry to an open operation, unless matching has written it before."""
        entry = self.entry
        status = self.status
        if entry.is_clock:
            self._pass_time()
        elif 0 < entry.serial <= status.serial:
            self.refuse(Unused.REPEAT)
        else:
            status.serial = entry.serial or status.serial
            status.heard_at = entry.received_at
            if entry.facts:
                self._add_facts(entry.facts)
            if entry.samples:
                self._add_samples(entry.samples)
        self._report_dropped()

    def refuse(self, reason: Unused) -> None:
        """Give notice that the whole entry is unused. Follow-up gets none, as it still makes a label."""
        for fact in self.entry.facts:
            if not kind_of(fact.event).follow_up:
                self._report_fact(reason, fact)
        if self.entry.samples and self.entry.samples.packed:
            self._report_samples(Dropped(reason, "vitals", self.entry.samples.rows))

    def _add_samples(self, samples: Samples) -> None:
        """Give samples to the monitor, note whether it is alive, and plan the scores that they make due."""
        operation = self.operation
        status = self.status
        source = operation.source("matched" if self.entry.serial else "named")
        monitor = operation.monitor  # only now, because a new source replaces it
        previous_latest = monitor.latest_sample_at
        lateness_ms = self.settings.allowed_lateness_s * SECOND
        changed_from = source.add(samples, lateness_ms, operation.timeline.in_room_at)
        operation.invalidate_bins(changed_from)
        if status.graph_version is None:
            status.graph_version = self.entry.graph_version

        # Samples that are empty, or from a clock that has stopped or jumped back, close no bin with a new
        # reading. Were they to count as a sign of life, scores would stop with no alert.
        stuck = changed_from == NEVER or changed_from == previous_latest == monitor.latest_sample_at
        heard = not stuck and samples.has_values
        if heard or status.monitor_heard_at is None:
            status.monitor_heard_at = self.entry.received_at
        resumed = False
        if status.silent and heard and plausible(samples.rows["values"].T, samples.extra_channels).any():
            resumed = True
            status.silent = False
        # A booking with samples counts as in the room, so gaining the first or losing the last moves it.
        phase_may_have_moved = (previous_latest < 0) != (monitor.latest_sample_at < 0)
        if resumed or phase_may_have_moved:
            self._plan_alert_check()

        restated = samples.replaces is not None
        for model in self.models:
            if model.spec.follows_time:
                self._advance(model, changed_from, resumed=resumed, restated=restated)
        if monitor.dropped:
            artefacts = [dropped for dropped in monitor.dropped if dropped.reason is Unused.IMPLAUSIBLE]
            if artefacts:
                self._check_for_dead_signal(int(artefacts[0].rows["at"].min()))

    def _advance(self, model: Model, changed_from: int, *, resumed: bool, restated: bool) -> None:
        """Plan one bundle's scores for new samples: one for each bin that closes, and any that cannot wait.

        `resumed` says that the samples ended a silence, and `restated` that they replaced earlier ones.
        """
        operation = self.operation
        monitor = operation.monitor
        width = model.spec.bin_ms
        progress = self.status.progress[model.identity.digest]
        horizon = operation.horizons[model.identity.outcome]
        within_open_bin = (
            progress.scored_to <= changed_from and monitor.latest_sample_at < progress.scored_to + width
        )
        can_wait = within_open_bin and horizon == NEVER and not (resumed or restated)
        if can_wait or changed_from == NEVER:
            return

        # Find where scoring stands, and whether the samples fall in time that is scored already.
        scored_to = changed_from if progress.scored_to < 0 else progress.scored_to
        progress.scored_to = operation.bin_start(scored_to, width)
        corrected = restated and changed_from < min(progress.scored_to + width, horizon)
        late_before = progress.scored_to if horizon == NEVER else horizon
        if changed_from < late_before:
            progress.behind = True

        # Score the bins that have closed. A gap in the data gets one event, not one for each empty bin.
        closed_to = operation.bin_start(min(monitor.latest_sample_at, horizon), width)
        if closed_to > progress.scored_to:
            monitor.update_medians()
            first, last = monitor.minutes.searchsorted([progress.scored_to, closed_to])
            minutes = monitor.minutes[first:last].tolist()
            bin_ends = {operation.bin_start(minute, width) + width for minute in minutes}
            for end in sorted({*bin_ends, closed_to}):
                self._plan_score(model, Trigger.BIN_CLOSED, end)
            progress.behind = horizon != NEVER  # the score at the horizon has yet to see these samples
            resumed = False
        progress.scored_to = closed_to if corrected else max(closed_to, progress.scored_to)

        # Score now if that cannot be left. Otherwise the next bin to close takes the late data in.
        back_from_silence = resumed and horizon == NEVER
        no_bin_to_come = progress.behind and monitor.latest_sample_at + MINUTE >= horizon
        if corrected:
            self._plan_score(model, Trigger.CORRECTION)
        elif back_from_silence or no_bin_to_come:
            self._plan_score(model, Trigger.LATE_DATA)

    def _check_for_dead_signal(self, first_artefact_at: int) -> None:
        """Count the monitor as silent if it has long sent nothing but artefacts, such as zeros."""
        monitor = self.operation.monitor
        monitor.update_medians()
        last_read_at = monitor.minutes[-1] + MINUTE if len(monitor.minutes) else first_artefact_at
        if monitor.latest_sample_at - last_read_at >= self.settings.silent_after_s * SECOND:
            self._fall_silent(monitor.latest_sample_at)

    def _add_facts(self, facts: Sequence[Fact]) -> None:
        """Chart HIS events, and plan a score for each bundle whose inputs they change."""
        operation = self.operation
        status = self.status
        first_facts = not status.events
        old_phase = operation.phase
        old_in_room_at = operation.timeline.in_room_at
        before = [
            (operation.chart(model.identity.outcome), operation.horizons[model.identity.outcome])
            for model in self.models
        ]
        trigger = self._chart(facts)
        if trigger is None:
            return

        phase = operation.phase
        if phase not in MONITORED:
            status.silent = False
        elif old_phase not in MONITORED:
            status.monitor_heard_at = self.entry.received_at  # silence counts from here

        phase_moved = phase is not old_phase
        cancelled_or_reinstated = phase_moved and Phase.CANCELLED in (old_phase, phase)
        in_room_moved = operation.timeline.in_room_at != old_in_room_at
        affects_every_bundle = first_facts or in_room_moved or cancelled_or_reinstated
        for model, (old_chart, old_horizon) in zip(self.models, before, strict=True):
            chart = operation.chart(model.identity.outcome)
            horizon = operation.horizons[model.identity.outcome]
            progress = status.progress[model.identity.digest]
            if progress.scored_to >= 0:  # the bins may have moved
                progress.scored_to = operation.bin_start(progress.scored_to, model.spec.bin_ms)
            moved_before_horizon = phase_moved and horizon == NEVER and phase not in ENDED
            if (
                affects_every_bundle
                or moved_before_horizon
                or horizon != old_horizon
                or _differ(old_chart.facts, chart.facts, model.spec.facts)
                or _differ(old_chart.series, chart.series, model.spec.channels)
            ):
                self._plan_score(model, trigger)
        if phase_moved:
            self._plan_alert_check()

    def _chart(self, facts: Sequence[Fact]) -> Trigger | None:
        """Put the facts on the chart. Returns the trigger for a score, or None if no fact was new."""
        taken = []
        corrected = False
        for fact in facts:
            event = fact.event
            held = self.status.events.get(event.event_id)
            if held is not None and not supersedes(event, held):
                self._report_fact(Unused.REPEAT if event == held else Unused.SUPERSEDED, fact)
            elif not self._keep(event, held):
                self._report_fact(Unused.OVER_LIMIT, fact)
            else:
                changed_from = event.occurred_at
                if held is not None:
                    corrected = True
                    changed_from = min(changed_from, held.occurred_at)
                self.operation.invalidate_bins(changed_from - 1)
                taken.append(event)
        if not taken:
            return None
        self.operation.update_charts(taken, corrected=corrected)
        return Trigger.CORRECTION if corrected else Trigger.HIS_EVENT

    def _keep(self, event: HisEvent, held: HisEvent | None) -> bool:
        """Hold the event in place of `held`, and return whether there was room for it.

        Some room is reserved, so that a flooded operation can still end.
        """
        status = self.status
        allowance = 1.1 if event.milestone or event.cancellation else 1
        growth = len(msgpack.encode(event))
        if held is not None:
            growth -= len(msgpack.encode(held))
        too_many = held is None and len(status.events) >= MAX_FACTS * allowance
        too_big = growth > 0 and status.event_bytes + growth > MAX_FACT_BYTES * allowance
        if too_many or too_big:
            return False
        status.events[event.event_id] = event
        status.event_bytes += growth
        return True

    def _pass_time(self) -> None:
        """Act on a clock entry, which may show the operation to be idle or its monitor to be silent."""
        operation = self.operation
        monitor_heard_at = self.status.monitor_heard_at
        now = self.entry.received_at
        idle = now >= operation.idle_at(self.settings)
        if idle and operation.yet_to_begin:
            operation.forget_samples()  # they were taken on the ward, and the operation is still to come
            self._plan_alert_check()
        elif idle:
            self._free()
        elif now >= operation.silent_at(self.settings) and monitor_heard_at is not None:
            self._time_out_monitor(now - monitor_heard_at)

    def _free(self) -> None:
        """Mark the operation as freed, and plan its last scores and the end of its alerts."""
        self.status.freed = True
        self.operation.monitor.update_medians()
        for model in self.models:
            self._plan_score(model, Trigger.CLOSED)
        self.status.silent = False
        self._plan_alert_check()

    def _time_out_monitor(self, silence_ms: int) -> None:
        """Stop waiting for samples: report the silence, and score late data that no bin will now take in."""
        heard_at = self.operation.monitor.latest_sample_at
        if heard_at < 0:
            heard_at = self.operation.latest_at
        self._fall_silent(heard_at + silence_ms)
        for model in self.models:
            if self.status.progress[model.identity.digest].behind:
                self._plan_score(model, Trigger.LATE_DATA)

    def _fall_silent(self, at: int) -> None:
        """Begin a silence, if the patient should be on a monitor. Each bundle that reads it says so."""
        if self.operation.phase in MONITORED and not self.status.silent:
            self.status.silent = True
            for model in self.models:
                if model.spec.monitor_columns:
                    self._plan_score(model, Trigger.SILENCE, at)
            self._plan_alert_check(at)

    def _plan_score(self, model: Model, trigger: Trigger, at: int | None = None) -> None:
        """Fix the bundle's view at `at`, by default the time of its latest input, and list it as due."""
        identity = model.identity
        if at is None:
            at = self.operation.time(identity.outcome)
        self.status.progress[identity.digest].behind = False
        seen = view(self.operation, model, at, open_bin=trigger is not Trigger.BIN_CLOSED)
        now = self._next_moment(at, identity.digest)
        self.plan.append(Due(now, self.status.alerts, model, trigger, seen))

    def _plan_alert_check(self, at: int | None = None) -> None:
        now = self._next_moment(at or self.operation.latest_at, _NO_BUNDLE)
        self.plan.append(AlertCheck(now, self.status.alerts))

    def _next_moment(self, at: int, digest: str) -> Moment:
        """Number the next step of this entry, and record where the operation stands at it.

        Each bundle counts its own steps, so its events do not depend on which bundles run beside it. A
        change takes the next round number after them all, because alerts follow both scores and changes.
        """
        steps = self.steps
        if digest == _NO_BUNDLE:
            step = (max(steps.values(), default=0) // _CHANGE_STEP + 1) * _CHANGE_STEP
        else:
            step = max(steps.get(digest, -1), steps.get(_NO_BUNDLE, -1)) + 1
        steps[digest] = step
        return Moment(
            self.status.operation_id,
            self.offset * SEQUENCE_STRIDE + step,
            at,
            self.entry.received_at,
            self.operation.phase,
            self.operation.timeline.location,
            self.status.silent,
        )

    def _report_dropped(self) -> None:
        """Give notice of all that the monitor has set aside."""
        dropped = self.operation.monitor.dropped
        while dropped:
            self._report_samples(dropped.pop(0))

    def _report_samples(self, dropped: Dropped) -> None:
        self.plan.append(samples_notice(self.status.operation_id, self.offset, dropped))

    def _report_fact(self, reason: Unused, fact: Fact) -> None:
        self.plan.append(fact_notice(self.status.operation_id, self.offset, reason, fact))


def _differ(old: Mapping[str, object], new: Mapping[str, object], names: Sequence[str]) -> bool:
    """Whether any of these names has changed its value, come or gone."""
    return list(map(old.get, names)) != list(map(new.get, names))
