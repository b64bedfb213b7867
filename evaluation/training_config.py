"""A training configuration, as its TOML file gives it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ..models.bundle import Manifest, Method
from ..models.inputs import Factor
from ..schemas.outputs import Outcome
from ..schemas.vitals import PAPER_CHANNELS
from .labels import LabelRule
from .table_layout import TableLayout, stored_layout

Count = Annotated[int, Meta(ge=0)]

_PAPER_FACTS = (
    "sex", "age_years", "height_cm", "weight_kg", "bmi", "asa", "emergency", "classes", "team", "anaesthesia",
    "position", "approach", "incision_grade", "magnitude", "has:*",
)  # fmt: skip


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
        given = {name: getattr(self, name) for name in InputChoice.__struct_fields__}
        return msgspec.structs.replace(other, **{k: v for k, v in given.items() if v is not None})


class InputsTable(InputChoice, frozen=True, forbid_unknown_fields=True):
    gbdt: InputChoice = InputChoice()
    doseformer: InputChoice = InputChoice()


class TrainingConfig(Struct, frozen=True, forbid_unknown_fields=True):
    provenance: Literal["simulated", "public", "site"] | None = None
    trained_on: str | None = None
    min_events: Annotated[int, Meta(ge=5)] = 20
    min_followed_up: Annotated[float, Meta(ge=0, le=1)] = 0.5
    """For death-30d, the share of operations that must have a label."""
    not_leaks: tuple[str, ...] = ()
    """Inputs that are known before the outcome, although they all but decide it."""
    label: LabelRule = LabelRule()
    inputs: InputsTable = InputsTable()
    table: TableLayout | None = None
    gbdt: dict[str, Any] = {}
    doseformer: dict[str, Any] = {}

    def choice(self, method: Method) -> InputChoice:
        """What the file itself asks for."""
        own: InputChoice = getattr(self.inputs, method)
        return own.over(self.inputs.over(InputChoice()))

    def check(self, method: Method) -> None:
        """Before an archive is replayed, not minutes after. Only that method's libraries are loaded."""
        if method == "gbdt":
            from ..models.gbdt.settings import GbdtSettings

            GbdtSettings.of(self.gbdt)
        else:
            from ..models.doseformer.settings import Settings

            Settings().updated(self.doseformer)

    @property
    def needs_table(self) -> bool:
        """It describes a table and no archive, so its inputs and provenance would not be the archive's."""
        return self.table is not None and self.inputs == InputsTable()

    def continuing(self, manifest: Manifest) -> "TrainingConfig":
        """For `--from`: the bundle's outcome and table columns, unless this file has its own."""
        label = self.label if self.label != LabelRule() else msgspec.convert(manifest.label, LabelRule)
        return msgspec.structs.replace(self, label=label, table=self.table or stored_layout(manifest))


def default_choice(outcome: Outcome, method: Method) -> InputChoice:
    """For pain, DoseFormer's inputs. For the other outcomes, whatever the archive has."""
    if outcome != "pain":
        return InputChoice("all", "all")
    # DoseFormer knows the time from its steps, and would start afresh whenever a static input moved.
    facts = _PAPER_FACTS if method == "doseformer" else (*_PAPER_FACTS, "elapsed_min")
    return InputChoice(facts, (*PAPER_CHANNELS, "dose:*"), min_bins=1)
