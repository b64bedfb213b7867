"""Which of a patient's operations an event that names none belongs to."""

from collections.abc import Mapping

from ...schemas import his
from ...schemas.record import DAY
from ..engine.chart import NEVER
from .outline import Outline

LOOK_BACK = 30 * DAY
"""How long before an operation's first event a result or an assessment still counts."""


def reached(event: his.HisEvent, outlines: Mapping[str, Outline]) -> list[str]:
    at = event.occurred_at
    in_order = sorted(outlines.items(), key=lambda pair: (_anchor(pair[1]), pair[0]))
    begun = [(name, o) for name, o in in_order if o.began_at <= at]
    ahead = [(name, o) for name, o in in_order if o.first_at - LOOK_BACK <= at <= o.ended_at]
    match event.body:
        case his.PatientMerge():
            found = in_order
        case his.PatientFacts():  # age and sex are no less true for being sent after the operation
            found = [(name, o) for name, o in in_order if at <= o.ended_at + DAY]
        case his.LabResult():
            found = ahead
        case his.Assessment():  # its urgency belongs to one operation
            found = [(name, o) for name, o in ahead if not o.cancelled][:1]
        case his.DrugDose() | his.Fluid():
            found = [(name, o) for name, o in begun[-1:] if at <= o.ended_at]
        case his.PainScore():
            found = [(name, o) for name, o in begun[-1:] if at <= o.ended_at + DAY]
        case his.IcuStay():
            found = begun[-1:]
        case his.Discharge() | his.Death() | his.FollowUp():  # never one that is only booked
            found = begun
        case his.Milestone():
            near = [(n, o) for n, o in in_order if not o.cancelled and abs(_anchor(o) - at) <= DAY]
            near = [(name, o) for name, o in near if at <= o.ended_at]
            found = near if len(near) == 1 else [(name, o) for name, o in near if o.began_at <= at][-1:]
            if len(near) > 1 and event.body.step is his.Step.IN_ROOM:
                found = []
        case _:
            found = []
    return [name for name, _ in found]


def _anchor(outline: Outline) -> int:
    return outline.planned_at if outline.began_at == NEVER else outline.began_at
