"""An OBX row whose code is understood, with all that it inherits from the segments above it."""

from typing import NamedTuple

from .codes import Meaning
from .conversion import Conversion
from .message import ABSENT, Segment
from .values import number, unit_text

WITHDRAWN = ("D", "W")
"""The statuses (OBX-11) that take a result back: deleted, and sent in error."""


class ObxSubject(NamedTuple):
    """What a group of rows is about: the patient, and any operation, order and specimen."""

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
    """One observation, with its meaning and its context. `value` and `time` are still text."""

    conversion: Conversion
    subject: ObxSubject
    obx: Segment
    meaning: Meaning
    value: str
    time: str

    @property
    def where(self) -> str:
        """The row as a remark names it."""
        return self.obx.title(3)

    @property
    def status(self) -> str:
        """The result status. A row with none has its order's, if that says preliminary or corrected."""
        status = self.obx.text(11).upper()
        if status:
            return status
        order_status = self.subject.order.text(25).upper()
        return order_status if order_status in ("P", "C") else ""

    @property
    def unit(self) -> str:
        """The row's unit as the site file respells it, or else the one that goes with its code."""
        unit = unit_text(self.obx, 6)
        return self.conversion.feed.units.get(unit, unit) or self.meaning.unit

    def at(self, *, date_will_do: bool = False) -> int:
        """When it was observed. A row with no time takes its subject's default, or else the send time."""
        if self.time:
            return self.conversion.time(self.time, date_will_do=date_will_do)
        return self.subject.default_at or self.conversion.send_time()

    def number(self, text: str | None = None) -> float:
        """The row's value as a number, or `text` if only a part of the value is wanted.

        A value beyond what could be measured counts as that limit: it is the extremes that matter.
        """
        value, comparator = number(self.value if text is None else text.strip())
        if comparator:
            taken = f"{comparator}{value:g} is a limit, not a measurement: taken as {value:g}"
            self.conversion.caution(self.where, "comparator", taken)
        return value
