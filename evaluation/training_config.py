"""A training configuration, as its TOML file gives it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ..models.inputs import Factor
from ..models.manifest import Manifest
from ..models.methods import METHODS, Method, MethodName, MethodSettings
from ..schemas.outcomes import LabelRule, Outcome
from .table_layout import TableLayout, stored_layout

Count = Annotated[int, Meta(ge=0)]


class InputChoice(Struct, frozen=True, forbid_unknown_fields=True):
    """Which of an archive's variables to use. A name may hold `*`, and `all` is the same as `["*"]`."""

    facts: Literal["all"] | tuple[str | Factor, ...] | None = None
    channels: Literal["all"] | tuple[str, ...] | None = None
    without: tuple[str, ...] | None = None
    bin_s: int | None = None
    stale_after_s: Count | None = None
    min_facts: Count | None = None
    min_bins: Count | None = None

    def over(self, other: "InputChoice") -> "InputChoice":
        """This choice, with `other` filling in whatever it leaves unsaid."""
        fields = {name: getattr(self, name) for name in InputChoice.__struct_fields__}
        given = {name: value for name, value in fields.items() if value is not None}
        return msgspec.structs.replace(other, **given)


def _with_method_tables(base: type[Struct], kind: Any, default: Any) -> Any:
    """A subclass of `base` with a field named after each method."""
    return msgspec.defstruct("MethodTables", [(name, kind, default) for name in METHODS], bases=(base,))


class _Strict(Struct, frozen=True, forbid_unknown_fields=True):
    """A frozen struct that refuses unknown fields. Its subclasses inherit these options."""


class InputsTable(_with_method_tables(InputChoice, InputChoice, InputChoice())):  # type: ignore[misc]
    """`[inputs]`, and `[inputs.METHOD]` for what one method takes instead."""


class TrainingConfig(_with_method_tables(_Strict, dict[str, Any], {})):  # type: ignore[misc]
    """The whole file. Besides these fields it has a table of settings for each method."""

    provenance: Literal["simulated", "public", "site"] | None = None
    trained_on: str | None = None
    min_events: Annotated[int, Meta(ge=5)] = 20
    min_followed_up: Annotated[float, Meta(ge=0, le=1)] = 0.5
    """For an outcome with a fixed follow-up, the share of operations that must have a label."""
    not_leaks: tuple[str, ...] = ()
    """Inputs that are known before the outcome, although they all but decide it."""
    label: LabelRule = LabelRule()
    inputs: InputsTable = InputsTable()
    table: TableLayout | None = None

    def choice(self, method: MethodName) -> InputChoice:
        """The inputs that the file itself asks for: `[inputs.METHOD]` over `[inputs]`, with no defaults."""
        own: InputChoice = getattr(self.inputs, method)
        return own.over(self.inputs.over(InputChoice()))

    def settings(self, method: MethodName) -> MethodSettings:
        """The method's own table."""
        table: MethodSettings = getattr(self, method)
        return table

    @property
    def needs_table(self) -> bool:
        """Whether the file describes a table and no archive.

        Its inputs and provenance would then not be the archive's.
        """
        return self.table is not None and self.inputs == InputsTable()

    def continuing(self, manifest: Manifest) -> "TrainingConfig":
        """This configuration for `--from`: it takes the bundle's label rule and table, if it has none."""
        label = self.label if self.label != LabelRule() else msgspec.convert(manifest.label, LabelRule)
        return msgspec.structs.replace(self, label=label, table=self.table or stored_layout(manifest))


def default_choice(outcome: Outcome, method: Method) -> InputChoice:
    """The inputs that the outcome names, or else whatever the archive has."""
    if outcome.inputs is None:
        return InputChoice("all", "all")
    facts, channels = outcome.inputs
    # A model of sequences would start afresh whenever a static input moved.
    clock = () if method.reads_sequences else ("elapsed_min",)
    return InputChoice((*facts, *clock), channels, min_bins=1)
