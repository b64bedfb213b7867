"""How long matching holds samples, and how many."""

from typing import Annotated

from msgspec import Meta, Struct

from ...schemas.record import SECOND

Positive = Annotated[int, Meta(gt=0)]


class MatchingSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[matching]` settings, which bound the samples held in time and in memory."""

    hold_s: Annotated[int, Meta(gt=0, le=86_400)] = 4 * 3_600
    """How long after its arrival a sample can still be given to an operation, or moved to another."""
    max_place_bytes: Positive = 4 * 2**20
    """For one location, or one patient's samples without a location: about 70,000 samples."""
    max_bytes: Positive = 256 * 2**20
    """For all places together."""
    max_places: Positive = 10_000
    """Past it, a new place is refused unless a milestone puts a patient there."""

    @property
    def tick_ms(self) -> int:
        """How often to look for samples whose time is up."""
        return min(self.hold_s * SECOND // 2, 30 * SECOND)
