"""From the variables that a configuration names to a bundle's inputs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from ..models.inputs import Factor, InputSpec
from ..models.methods import Method
from ..schemas.journal import Journalled, standing_events
from ..schemas.outcomes import Outcome
from ..schemas.record import InvalidInput
from ..schemas.timeline import Timeline
from ..streams.engine.chart import Chart
from .training_config import InputChoice, default_choice

MIN_SHARE = 0.01
"""A pattern takes in only the variables and levels that this share of the operations has."""
MAX_LEVELS = 24

ORDERED = {
    "urgency": ("elective", "expedited", "urgent", "immediate"),
    "magnitude": ("minor", "intermediate", "major", "complex"),
    "phase": ("booked", "in_room", "incision", "closure", "awake", "recovery", "closed"),
    "grade:anaemia": ("none", "mild", "moderate", "severe"),
}
"""The facts whose levels have a natural order, from the lowest."""

_RACE = re.compile(r"(?<![a-z])rac(e|ial)|ethnic", re.IGNORECASE)


def is_race(name: str) -> bool:
    """Whether a variable's name speaks of race or ethnicity, even inside a camel-case name."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return bool(_RACE.search(words))


def refuse_race(name: str) -> None:
    """Raise `InvalidInput` if the name speaks of race or ethnicity."""
    if is_race(name):
        raise InvalidInput("bad-setting", f"{name} cannot be an input: periop never scores by race")


def factors_of(fact: str, levels: Counter[str], fewest: float, *, several: bool = False) -> list[Factor]:
    """The factors that code a fact, given how many operations have each of its levels.

    A number stays as it is, and grades keep their order. Otherwise each level that at least `fewest`
    operations have gets a column. Two levels share one, unless an operation can have `several` at once.
    """
    if fact in ORDERED and levels.keys() <= set(ORDERED[fact]):
        return [Factor(fact, ORDERED[fact])]
    if not levels:
        return [Factor(fact)]
    ranked = sorted(levels, key=lambda level: (-levels[level], level))
    common = sorted(level for level in ranked[:MAX_LEVELS] if levels[level] >= fewest)
    if len(levels) == len(common) == 2 and not several:
        return [Factor(fact, tuple(common))]
    return [Factor(fact, equals=level) for level in common]


class Census:
    """How many operations have each variable. It never looks at an outcome."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.operations = 0
        self.facts: Counter[str] = Counter()
        self.levels: dict[str, Counter[str]] = defaultdict(Counter)
        self.channels: Counter[str] = Counter()
        self.repeated: Counter[str] = Counter()

    def add(self, journal: Sequence[Journalled]) -> None:
        """Count one operation's facts, up to the outcome's horizon, and its channels."""
        events = standing_events(journal)
        chart = Chart.of(events, Timeline.of(events).horizon(self.outcome.horizon.phase))
        monitored: set[str] = set()
        for samples in (entry.samples for _, entry in journal if entry.samples):
            monitored.update(samples.block.measured_channels())
        self.operations += 1
        self.facts.update([*chart.facts, "elapsed_min"])
        self.channels.update([*monitored, *chart.series])
        self.repeated.update([*monitored, *(name for name, (at, _) in chart.series.items() if len(at) > 1)])
        for name, value in chart.facts.items():
            if not isinstance(value, float):
                self.levels[name].update([value] if isinstance(value, str) else value)

    def spec(self, asked: InputChoice, method: Method) -> InputSpec:
        """A bundle's inputs: the choice asked for, over the defaults, matched to what was counted."""
        choice = asked.over(default_choice(self.outcome, method))
        channels = self._chosen_channels(choice, method, strict=asked.channels is not None)
        factors = self._chosen_factors(choice, method, channels, strict=asked.facts is not None)

        has_inputs = bool(factors or channels)
        has_monitor = any(":" not in name for name in channels)
        needs_monitor = method.reads_sequences or choice.min_bins
        if not has_inputs or (needs_monitor and not has_monitor):
            wanted = "monitor channels" if has_inputs else "variables"
            raise InvalidInput("no-inputs", f"the archive has none of the {wanted} that this training needs")

        bin_s = choice.bin_s or 300
        min_facts = choice.min_facts
        if min_facts is None:
            has_named_facts = len(factors) > len(_coded(choice))
            min_facts = 1 if has_named_facts and not method.reads_sequences else 0
        min_bins = choice.min_bins
        if min_bins is None:
            min_bins = 1 if method.reads_sequences else 0
        try:
            return InputSpec(
                factors=tuple(factors),
                channels=tuple(channels),
                bin_s=bin_s,
                stale_after_s=choice.stale_after_s or 3 * bin_s,
                min_facts=min_facts,
                min_bins=min_bins,
            )
        except ValueError as error:
            raise InvalidInput("bad-setting", f"[inputs]: {error}") from None

    def _chosen_channels(self, choice: InputChoice, method: Method, *, strict: bool) -> list[str]:
        # To a model of rows, a result that comes once is a fact, unless it is asked for as a channel.
        series = self.channels if method.reads_sequences or self.outcome.inputs else self.repeated
        without = choice.without or ()
        return self._matching(_names(choice.channels), series, self.channels, without, strict=strict)

    def _chosen_factors(
        self, choice: InputChoice, method: Method, channels: Sequence[str], *, strict: bool
    ) -> list[Factor]:
        """The factors of the facts that the choice names, and then those that it codes itself."""
        moving = {*channels, "elapsed_min"} if method.reads_sequences else set()
        static = Counter({name: count for name, count in self.facts.items() if name not in moving})
        known = self.facts + Counter(["phase"])
        coded = _coded(choice)
        coded_facts = [factor.fact for factor in coded]
        self._matching(coded_facts, static, known, (), strict=True)  # only to refuse a wrong name
        factors = []
        for fact in self._matching(_names(choice.facts), static, known, choice.without or (), strict=strict):
            if fact not in coded_facts:
                factors += factors_of(fact, self.levels[fact], self._fewest, several=fact == "classes")
        return [*factors, *coded]

    @property
    def _fewest(self) -> float:
        """How many operations must have a variable or a level for it to count as common."""
        return max(MIN_SHARE * self.operations, 3)

    def _matching(
        self,
        names: Iterable[str],
        pool: Counter[str],
        known: Counter[str],
        without: Sequence[str],
        *,
        strict: bool,
    ) -> list[str]:
        """The variables that `names` stand for, each once, less those that match `without`.

        A pattern takes the common variables of `pool`. A plain name must be in `known`: any other is refused
        if `strict`, and otherwise dropped.
        """
        found = []
        for name in names:
            refuse_race(name)
            if "*" in name:
                common = (other for other in sorted(pool) if pool[other] >= self._fewest)
                found += [other for other in common if fnmatchcase(other, name) and not is_race(other)]
            elif name in known:
                found.append(name)
            elif strict:
                listed = ", ".join(sorted(known)) or "none"
                raise InvalidInput(
                    "bad-setting", f"[inputs] names {name}, which no operation has. They have: {listed}"
                )
        distinct = dict.fromkeys(found)
        return [name for name in distinct if not any(fnmatchcase(name, pattern) for pattern in without)]


def _names(entries: str | Sequence[str | Factor] | None) -> list[str]:
    """The names and patterns among a choice's entries."""
    if entries == "all":
        return ["*"]
    return [entry for entry in entries or () if isinstance(entry, str)]


def _coded(choice: InputChoice) -> list[Factor]:
    """The factors that a choice spells out in full."""
    return [entry for entry in choice.facts or () if isinstance(entry, Factor)]
