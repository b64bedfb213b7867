"""The mapping file: which file holds which table, and what its columns, words and units mean."""

from collections.abc import Iterator
from zoneinfo import available_timezones

from msgspec import Struct

from ....schemas.his import Step
from ....schemas.kinds import BOOKING_TEXTS
from ....schemas.units import CHANNEL_LIMITS
from ...tabular import Dialect

STEPS = {step.lower(): step for step in Step if step is not Step.UNKNOWN}
BOOKING_FIELDS = ("location", *BOOKING_TEXTS)
MEASURES = ("age_years", "height_cm", "weight_kg")

FIELDS = {
    "cases": (
        "operation_id", "patient_id", *STEPS, "bay", "booked_at", "scheduled_at", *MEASURES, "sex",
        *BOOKING_FIELDS, "class", "incision_grade", "asa", "urgency",
    ),
    "vitals": ("operation_id", "time", "channel", "value", "unit", *CHANNEL_LIMITS),
    "labs": ("operation_id", "patient_id", "time", "reported", "analyte", "value", "unit"),
    "doses": ("operation_id", "time", "drug", "amount", "unit", "route"),
    "fluids": ("operation_id", "time", "kind", "volume_ml"),
    "pain": ("operation_id", "time", "score"),
    "outcomes": ("operation_id", "icu_hours", "discharged", "died_in_hospital", "died", "last_seen_alive"),
}  # fmt: skip
"""The fields of each table, with the tables in the order that they are read."""
OPEN_FIELDS = {"cases": ("has:", "measure:", "grade:", "lab:"), "vitals": ("other:",)}
"""Prefixes that make a field of any name that follows, as in `has:diabetes`."""
_CONVERTED = tuple(dict.fromkeys((*MEASURES, "volume_ml", *CHANNEL_LIMITS)))


class TableMapping(Struct, frozen=True, forbid_unknown_fields=True):
    """One table. A field that `columns` leaves out is read from the column of its own name, if any."""

    file: str | None = None
    """A pattern for its files' names. By default they start with the table's name."""
    sheet: str | None = None
    timezone: str | None = None
    columns: dict[str, str | tuple[str, str]] = {}
    """By field, the column that holds it. A time may come from two columns, date and time of day."""
    values: dict[str, dict[str, str]] = {}
    """By field, what each of the hospital's words stands for."""
    units: dict[str, str] = {}
    """The unit of a field, channel, analyte or drug, where no column gives it."""


class Mapping(Struct, frozen=True, forbid_unknown_fields=True):
    """A whole mapping file: what holds for every table, and a section for each table that needs one."""

    timezone: str | None = None
    format: Dialect = Dialect()
    cases: TableMapping | None = None
    vitals: TableMapping | None = None
    labs: TableMapping | None = None
    doses: TableMapping | None = None
    fluids: TableMapping | None = None
    pain: TableMapping | None = None
    outcomes: TableMapping | None = None

    def __post_init__(self) -> None:
        zones = {None, *available_timezones()}
        for name, layout in self.layouts():
            zone = layout.timezone or self.timezone
            if zone not in zones:
                raise ValueError(f"{zone!r} is not a time zone: name one such as Europe/London or UTC")
            _check_fields(name, layout)
            _check_units(name, layout)

    def layouts(self) -> Iterator[tuple[str, TableMapping]]:
        """Each table's name and section, the cases first. A table with no section gets the defaults."""
        return ((name, getattr(self, name) or TableMapping()) for name in FIELDS)


def _check_fields(table: str, layout: TableMapping) -> None:
    """Refuse a column or a translation for a field that the table does not have."""
    prefixes = OPEN_FIELDS.get(table, ())
    for field in (*layout.columns, *layout.values):
        if field not in FIELDS[table] and not field.startswith(prefixes):
            known = (*FIELDS[table], *(f"{prefix}NAME" for prefix in prefixes))
            raise ValueError(f"[{table}] has no field {field}, only {', '.join(known)}")


def _check_units(table: str, layout: TableMapping) -> None:
    """Refuse a unit under a mistyped name, which would leave the values unconverted.

    Analytes and drugs can have any name, so their tables cannot be checked.
    """
    if table not in ("cases", "vitals", "fluids"):
        return
    for field in layout.units:
        is_lab = table == "cases" and field.startswith("lab:")
        if field not in _CONVERTED and not is_lab:
            raise ValueError(f"[{table}.units] names {field}: only {', '.join(_CONVERTED)} or lab:NAME")
