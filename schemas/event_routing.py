"""Which of a patient's operations take an event that names none. Live matching and imports both ask here."""

from collections.abc import Mapping

from .his import HisEvent, Step
from .kinds import Reach, kind_of
from .record import DAY
from .timeline import Timeline

LOOK_BACK = 30 * DAY
"""How long before an operation's first event a result or an assessment still counts."""


def operations_reached(event: HisEvent, timelines: Mapping[str, Timeline]) -> list[str]:
    """The ids of the operations that take the event. `timelines` holds all of its patient's, by id."""
    entering = event.milestone is not None and event.milestone.step is Step.IN_ROOM
    return reached_at(kind_of(event).reach, event.occurred_at, timelines, entering=entering)


def reached_at(
    reach: Reach, at: int, timelines: Mapping[str, Timeline], *, entering: bool = False
) -> list[str]:
    """The ids of the operations that take an event of this reach at this time, earliest due first.

    `entering` says that the event is an entry to the room.
    """
    in_order = sorted(timelines, key=lambda name: (timelines[name].due_at, name))
    begun = [name for name in in_order if timelines[name].began_at <= at]

    def not_over(names: list[str], grace: int = 0) -> list[str]:
        return [name for name in names if at <= timelines[name].ends_at + grace]

    def going_ahead(names: list[str]) -> list[str]:
        return [name for name in names if not timelines[name].cancelled]

    def ahead() -> list[str]:
        return [name for name in not_over(in_order) if at >= timelines[name].first_at - LOOK_BACK]

    match reach:
        case Reach.NONE:
            return []
        case Reach.ALL:
            return in_order
        case Reach.NOT_LONG_OVER:
            return not_over(in_order, DAY)
        case Reach.AHEAD:
            return ahead()
        case Reach.NEXT:
            return (going_ahead(ahead()) or ahead())[:1]
        case Reach.UNDER_WAY:
            return not_over(begun[-1:])
        case Reach.UNDER_WAY_OR_JUST_OVER:
            return not_over(begun[-1:], DAY)
        case Reach.LATEST_BEGUN:
            return begun[-1:]
        case Reach.ALL_BEGUN:
            return begun
        case Reach.DUE_THAT_DAY:
            still_open = going_ahead(not_over(in_order))
            due = [name for name in still_open if abs(timelines[name].due_at - at) <= DAY]
            if len(due) == 1:
                return due
            if entering:  # it may begin any of them, so it is given to none
                return []
            return [name for name in due if name in begun][-1:]
