"""The [table] part of a training configuration: what a table's columns mean."""

from msgspec import Struct, convert

from ..feeds.tabular import Dialect
from ..models.manifest import Manifest


class TableFactor(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One column to learn from, and how its cells become a fact."""

    column: str
    fact: str | None = None
    """The stream's name for it. Without one it is `measure:COLUMN` or `grade:COLUMN`."""
    unit: str | None = None
    """Of a laboratory result, if it is not the standard one."""
    values: dict[str, float | str] = {}
    """What each text stands for, as the stream would say it."""
    grades: tuple[str, ...] = ()
    """Every text, from the least severe; with `cuts`, from the lowest number."""
    cuts: tuple[float, ...] = ()
    """The number at which each grade but the first begins."""
    monotone: int = 0

    def __post_init__(self) -> None:
        if self.grades and self.cuts and len(self.cuts) != len(self.grades) - 1:
            raise ValueError(f"{self.column} has {len(self.grades)} grades, so it needs one cut fewer")
        if list(self.cuts) != sorted(set(self.cuts)):
            raise ValueError(f"the cuts of {self.column} must rise")
        if self.monotone not in (-1, 0, 1):
            raise ValueError(f"monotone is -1, 0 or 1, but {self.column} has {self.monotone}")


class TableLayout(Dialect, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a table is written, and which of its columns hold the label, patient, date and factors."""

    label: str
    patient: str | None = None
    date: str | None = None
    factors: tuple[str | TableFactor, ...] = ()
    """Without any, every other column."""
    without: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    """Texts of the label, besides yes and no, true and false, 1 and 0."""
    min_facts: int = 1


def stored_layout(manifest: Manifest) -> TableLayout | None:
    """The layout of the table that a bundle was trained on, or None if it was not trained on one."""
    return convert(manifest.parameters["table"], TableLayout) if "table" in manifest.parameters else None
