"""The limit on one scorer's open operations."""

from collections.abc import Mapping, Sequence

from ...schemas.journal import Journalled
from ..engine.operation import Operation

MAX_OPEN_OPERATIONS = 50_000
"""Bookings count, from the day that they are made."""


def refused_operations(
    operations: Mapping[str, Operation], entries: Sequence[Journalled], limit: int
) -> set[str]:
    """The new operations among `entries` that do not fit.

    Those that the HIS has never spoken of may fill only half the room, so that a device that makes up
    operation ids cannot keep real operations out.
    """
    new: dict[str, bool] = {}  # whether the HIS has announced each
    for _, entry in entries:
        if entry.operation_id not in operations and not entry.is_clock:
            new[entry.operation_id] = new.get(entry.operation_id) or bool(entry.facts)
    if not new or len(operations) + len(new) <= limit // 2:
        return set()
    held_announced = [
        bool(operation.status.events)
        for operation in operations.values()
        if operation.status.cancelled or not operation.status.freed
    ]
    room = limit - len(held_announced)
    unannounced_room = limit // 2 - held_announced.count(False)
    refused = set()
    announced_first = sorted(new, key=new.__getitem__, reverse=True)
    for operation_id in announced_first:
        announced = new[operation_id]
        if room > 0 and (announced or unannounced_room > 0):
            room -= 1
            if not announced:
                unannounced_room -= 1
        else:
            refused.add(operation_id)
    return refused
