"""Which operation goes where on the wall. No open operation is left out, so no alert can be hidden."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...schemas.timeline import Phase
from ..display.suite import IN_THEATRE, OperationStatus, natural_order


class Tile(NamedTuple):
    location: str | None
    case: OperationStatus | None
    """None between operations."""


@dataclass
class Wall:
    tiles: list[Tile]
    recovery: list[OperationStatus]
    booked: list[OperationStatus]
    occupied: int
    alerts: int
    simulated: bool

    @classmethod
    def of(
        cls,
        cases: Sequence[OperationStatus],
        theatres: Collection[str],
        only: Collection[str],
        alerts_only: bool,
    ) -> "Wall":
        if wanted := {name.casefold() for name in only}:
            cases = [case for case in cases if (case.location or "").casefold() in wanted]
            theatres = only
        shown = [case for case in cases if case.alerts or not alerts_only]
        tiles = [Tile(case.location, case) for case in shown if case.phase in IN_THEATRE]
        if not alerts_only:
            used = {(tile.location or "").casefold() for tile in tiles}
            tiles += (Tile(name, None) for name in theatres if name.casefold() not in used)
        others = sorted((c for c in shown if c.phase not in IN_THEATRE), key=lambda case: not case.alerts)
        return cls(
            sorted(tiles, key=lambda tile: natural_order(tile.location)),
            [case for case in others if case.phase is not Phase.BOOKED],
            [case for case in others if case.phase is Phase.BOOKED],
            occupied=sum(case.phase in IN_THEATRE for case in cases),
            alerts=sum(len(case.alerts) for case in cases),
            simulated=any(case.simulated for case in cases),
        )
