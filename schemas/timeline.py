"""An operation's life. It is in the furthest phase that has been charted, whatever the order of arrival."""

from enum import auto

from .his import Step
from .record import Symbols


class Phase(Symbols):
    UNKNOWN = auto()
    BOOKED = auto()
    IN_ROOM = auto()
    INCISION = auto()
    CLOSURE = auto()
    AWAKE = auto()
    RECOVERY = auto()
    CLOSED = auto()
    CANCELLED = auto()


PHASE_AFTER = {
    Step.IN_ROOM: Phase.IN_ROOM,
    Step.INDUCTION: Phase.IN_ROOM,
    Step.INCISION: Phase.INCISION,
    Step.CLOSURE: Phase.CLOSURE,
    Step.AWAKE: Phase.AWAKE,
    Step.OUT_OF_ROOM: Phase.RECOVERY,
    Step.IN_RECOVERY: Phase.RECOVERY,
    Step.OUT_OF_RECOVERY: Phase.CLOSED,
}
"""Discharge and death also close an operation. Vitals alone put it in the room."""

RANK = {phase: rank for rank, phase in enumerate(Phase)}
MONITORED = frozenset({Phase.IN_ROOM, Phase.INCISION, Phase.CLOSURE})
"""The phases in which a silent monitor is a fault."""
ENDED = frozenset({Phase.CLOSED, Phase.CANCELLED})
