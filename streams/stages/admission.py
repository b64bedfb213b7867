"""The limit on one scorer's open operations."""

from collections.abc import Mapping, Sequence

from ...schemas.journal import Journalled
from ..engine.operation import Operation

MAX_OPEN_OPERATIONS = 50_000
"""Bookings count, from the day that they are made."""


def without_room(operations: Mapping[str, Operation], entries: Sequence[Journalled], limit: int) -> set[str]:
    """The new operations among `entries` that do not fit.

    Those that the HIS has never spoken of may fill only half the room, so that a device that makes up
    operation ids cannot keep real operations out.
    """
    new: dict[str, bool] = {}
    for _, entry in entries:
        if entry.operation_id not in operations and not entry.is_clock:
            new[entry.operation_id] = new.get(entry.operation_id) or bool(entry.facts)
    if not new or len(operations) + len(new) <= limit // 2:
        return set()
    announced = [
        bool(op.status.events) for op in operations.values() if op.status.cancelled or not op.status.freed
    ]
    room, unannounced_room = limit - len(announced), limit // 2 - announced.count(False)
    refused = set()
    for name in sorted(new, key=new.__getitem__, reverse=True):
        if room > 0 and (new[name] or unannounced_room > 0):
            room, unannounced_room = room - 1, unannounced_room - (not new[name])
        else:
            refused.add(name)
    return refused
