"""An OBX row whose code is understood, with all that it inherits from the segments above it."""

from typing import NamedTuple

from .codes import Meaning
from .conversion import Conversion
from .message import ABSENT, Segment
from .values import number, unit_text

WITHDRAWN = ("D", "W")


class ObxSubject(NamedTuple):
    """What the rows are about."""

    patient_id: str | None
    operation_id: str | None = None
    order: Segment = ABSENT
    specimen: Segment = ABSENT
    default_at: int | None = None
    """For a row with no time, in place of the message's send time."""

    @property
    def time(self) -> str:
        """When the order's observations were made or its specimen was taken."""
        return self.order.text(7).lstrip("0") or self.specimen.text(17)


class ObxRow(NamedTuple):
    conversion: Conversion
    subject: ObxSubject
    obx: Segment
    meaning: Meaning
    value: str
    time: str

    @property
    def where(self) -> str:
        return self.obx.title(3)

    @property
    def status(self) -> str:
        """A row with none has its order's, if that says preliminary or corrected."""
        if status := self.obx.text(11).upper():
            return status
        return status if (status := self.subject.order.text(25).upper()) in ("P", "C") else ""

    @property
    def unit(self) -> str:
        unit = unit_text(self.obx, 6)
        return self.conversion.feed.units.get(unit, unit) or self.meaning.unit

    def at(self, *, date_will_do: bool = False) -> int:
        if self.time:
            return self.conversion.time(self.time, date_will_do=date_will_do)
        return self.subject.default_at or self.conversion.send_time()

    def number(self, text: str | None = None) -> float:
        """A value beyond what could be measured counts as that limit: it is the extremes that matter."""
        value, comparator = number(self.value if text is None else text.strip())
        if comparator:
            taken = f"{comparator}{value:g} is a limit, not a measurement: taken as {value:g}"
            self.conversion.caution(self.where, "comparator", taken)
        return value
