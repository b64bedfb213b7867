"""What a model asks the engine for, and what it is given.

Facts, by name: `age_years`, `sex`, `height_cm`, `weight_kg`, `bmi`, `asa`, `urgency`, `emergency`, `team`,
`anaesthesia`, `position`, `approach`, `incision_grade`, `magnitude`, `procedure`, `classes`, `has:NAME`
(a comorbidity, 1 or 0), `measure:NAME`, `grade:NAME`, `lab:NAME` (the latest), `dose:NAME` and `fluid:NAME`
(totals so far; `dose:opioid` sums the opioids), `phase` and `elapsed_min`. `grade:anaemia` and
`lab:egfr`, where not charted, follow from haemoglobin and creatinine.

Channels: a monitor's (`heart_rate`), `lab:NAME` in the bin it was taken in, or a `dose:` or `fluid:` total.
"""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import nan
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ..schemas.record import SECOND
from ..schemas.timeline import Phase

Floats = NDArray[np.float64]
FactValue = float | str | frozenset[str]
Facts = Mapping[str, FactValue]


class Factor(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One fact as one number. A missing fact, or a level that is not listed, is NaN."""

    fact: str
    levels: tuple[str, ...] = ()
    """Grades in order of severity, coded 0, 1, 2..."""
    cuts: tuple[float, ...] = ()
    """Grades a number by how many cuts it has reached."""
    equals: str | None = None
    """1 if the fact is, or includes, this value; otherwise 0."""
    monotone: int = 0
    """1 if risk must not fall as the code rises, -1 if it must not rise."""

    @property
    def name(self) -> str:
        return self.fact if self.equals is None else f"{self.fact}={self.equals}"

    def code(self, facts: Facts) -> float:
        """The number that a model sees for this factor, given an operation's facts."""
        value = facts.get(self.fact)
        if value is None:
            return nan
        if self.equals is not None:
            return float(self.equals in value if isinstance(value, frozenset) else self.equals == value)
        if isinstance(value, (str, frozenset)):
            return float(self.levels.index(value)) if value in self.levels else nan
        return float(bisect_right(self.cuts, value)) if self.cuts else value


class InputSpec(Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """A bundle's inputs, and how little of them is too little."""

    factors: tuple[Factor, ...] = ()
    channels: tuple[str, ...] = ()
    bin_s: int = 300
    stale_after_s: int = 900
    min_facts: int = 0
    min_bins: int = 0
    """The fewest bins with a monitor reading that a score needs."""

    def __post_init__(self) -> None:
        if self.bin_s <= 0 or self.bin_s % 60:
            raise ValueError(f"bin_s is {self.bin_s}, but a bin must be a whole number of minutes")

    @cached_property
    def bin_ms(self) -> int:
        return self.bin_s * SECOND

    @cached_property
    def facts(self) -> tuple[str, ...]:
        """The names of the facts that the factors read, each once and in order."""
        return tuple(dict.fromkeys(factor.fact for factor in self.factors))

    @cached_property
    def monitor_columns(self) -> list[int]:
        """The columns of the channels that come from a monitor, and not from the HIS."""
        return [column for column, name in enumerate(self.channels) if ":" not in name]

    @cached_property
    def follows_time(self) -> bool:
        """Whether a closed bin can change the score."""
        return bool(self.channels) or "elapsed_min" in self.facts

    def static(self, facts: Facts) -> Floats:
        """Every factor's code, as `Inputs.static` holds them."""
        return np.array([factor.code(facts) for factor in self.factors], dtype=np.float64)


@dataclass(slots=True)
class Inputs:
    """One operation at one moment. Models must not write to the arrays."""

    operation_id: str
    patient_id: str | None
    at: int
    phase: Phase
    facts: Facts
    static: Floats
    """[factors]"""
    bins: Floats
    """[bins, channels], NaN where nothing was measured."""
    closed_bins: int
    """How many leading bins are closed. Any after them are still filling."""
    start: int
    """When the first bin starts."""
    graph_version: int
    final: bool
    """The operation is being closed."""
    memo: dict[str, Any]
    """The model's cache for this operation. It may be emptied at any time, and must not change a result."""
