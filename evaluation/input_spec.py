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

_RACE = re.compile(r"(?<![a-z])rac(e|ial)|ethnic", re.IGNORECASE)


def is_race(name: str) -> bool:
    return bool(_RACE.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def refuse_race(name: str) -> None:
    if is_race(name):
        raise InvalidInput("bad-setting", f"{name} cannot be an input: periop never scores by race")


def factors_of(fact: str, levels: Counter[str], fewest: float, *, several: bool = False) -> list[Factor]:
    """A number as it is, grades in their order, and otherwise one column for each common level."""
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
        choice = asked.over(default_choice(self.outcome, method))
        without = choice.without or ()
        # To a model of rows, a result that comes once is a fact, unless it is asked for as a channel.
        series = self.channels if method.reads_sequences or self.outcome.inputs else self.repeated
        named = _names(choice.channels)
        channels = self._matching(named, series, self.channels, without, strict=asked.channels is not None)
        moving = {*channels, "elapsed_min"} if method.reads_sequences else set()
        still = Counter({name: count for name, count in self.facts.items() if name not in moving})
        known = self.facts + Counter(["phase"])
        coded = [entry for entry in choice.facts or () if isinstance(entry, Factor)]
        self._matching([factor.fact for factor in coded], still, known, (), strict=True)
        facts = self._matching(_names(choice.facts), still, known, without, strict=asked.facts is not None)
        factors = [
            factor
            for fact in facts
            if all(fact != given.fact for given in coded)
            for factor in factors_of(fact, self.levels[fact], self._fewest, several=fact == "classes")
        ]
        monitored = any(":" not in name for name in channels)
        if not (factors or coded or channels) or (
            not monitored and (method.reads_sequences or choice.min_bins)
        ):
            wanted = "monitor channels" if factors or coded or channels else "variables"
            raise InvalidInput("no-inputs", f"the archive has none of the {wanted} that this training needs")
        bin_s = choice.bin_s or 300
        try:
            return InputSpec(
                (*factors, *coded),
                tuple(channels),
                bin_s,
                choice.stale_after_s or 3 * bin_s,
                int(not method.reads_sequences and bool(factors))
                if choice.min_facts is None
                else choice.min_facts,
                int(method.reads_sequences) if choice.min_bins is None else choice.min_bins,
            )
        except ValueError as error:
            raise InvalidInput("bad-setting", f"[inputs]: {error}") from None

    @property
    def _fewest(self) -> float:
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
        return [name for name in dict.fromkeys(found) if not any(fnmatchcase(name, no) for no in without)]


def _names(entries: str | Sequence[str | Factor] | None) -> list[str]:
    return ["*"] if entries == "all" else [entry for entry in entries or () if isinstance(entry, str)]
