"""Which operation goes where on the wall. No open operation is left out, so no alert can be hidden."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...schemas.timeline import Phase
from ..display.suite import IN_THEATRE, OperationStatus, natural_order


class Tile(NamedTuple):
    """A theatre and the operation in it. A theatre with two operations has two tiles."""

    location: str | None
    status: OperationStatus | None
    """None between operations."""


@dataclass
class Wall:
    """The board's front page: a tile for each theatre, and lists of those in recovery and those booked."""

    tiles: list[Tile]
    recovery: list[OperationStatus]
    booked: list[OperationStatus]
    occupied: int
    """How many patients are in theatre."""
    alerts: int
    simulated: bool
    """Whether any score is from a model that was trained on simulated data."""

    @classmethod
    def of(
        cls,
        statuses: Sequence[OperationStatus],
        theatres: Collection[str],
        only: Collection[str],
        alerts_only: bool,
    ) -> "Wall":
        """Lay out the open operations, with an empty tile for each of `theatres` that has none.

        If `only` names any theatres, the wall shows those and no others.
        """
        wanted = {name.casefold() for name in only}
        if wanted:
            statuses = [status for status in statuses if (status.location or "").casefold() in wanted]
            theatres = only
        shown = [status for status in statuses if status.alerts or not alerts_only]
        tiles = [Tile(status.location, status) for status in shown if status.phase in IN_THEATRE]
        if not alerts_only:
            in_use = {(tile.location or "").casefold() for tile in tiles}
            tiles += (Tile(name, None) for name in theatres if name.casefold() not in in_use)
        elsewhere = [status for status in shown if status.phase not in IN_THEATRE]
        elsewhere.sort(key=lambda status: not status.alerts)
        return cls(
            tiles=sorted(tiles, key=lambda tile: natural_order(tile.location)),
            recovery=[status for status in elsewhere if status.phase is not Phase.BOOKED],
            booked=[status for status in elsewhere if status.phase is Phase.BOOKED],
            occupied=sum(status.phase in IN_THEATRE for status in statuses),
            alerts=sum(len(status.alerts) for status in statuses),
            simulated=any(status.simulated for status in statuses),
        )
