"""An operation whose samples come both under its id and through matching.

Matching restates whole minutes of what it gave, so the two are kept apart and read as one.
"""

import numpy as np

from ...schemas.samples import ExtraChannels, Values, aligned_values, all_extra_channels
from ...schemas.vitals import CHANNELS
from .medians import Times
from .monitor import Dropped, Monitor


class BothSources:
    """Two monitors that read like one `Monitor`.

    Where both have a channel in one minute, the samples that named the operation win.
    """

    def __init__(self, named: Monitor, matched: Monitor) -> None:
        self.named = named
        self.matched = matched
        self.dropped: list[Dropped] = named.dropped + matched.dropped
        # All three share one list, so that the engine finds here whatever either monitor drops.
        named.dropped = self.dropped
        matched.dropped = self.dropped

    @property
    def latest_sample_at(self) -> int:
        return max(self.named.latest_sample_at, self.matched.latest_sample_at)

    @property
    def first_at(self) -> int:
        return min(self.named.first_at, self.matched.first_at)

    @property
    def extra_channels(self) -> ExtraChannels:
        return all_extra_channels([self.named.extra_channels, self.matched.extra_channels])

    @property
    def channels(self) -> tuple[str, ...]:
        return CHANNELS + self.extra_channels

    @property
    def minutes(self) -> Times:
        return np.union1d(self.named.minutes, self.matched.minutes)

    @property
    def medians(self) -> Values:
        minutes = self.minutes
        medians = np.full((len(minutes), len(self.channels)), np.nan, np.float32)
        for source in (self.matched, self.named):  # the second overwrites the first
            rows = minutes.searchsorted(source.minutes)
            own = aligned_values(source.medians, source.extra_channels, self.extra_channels)
            medians[rows] = np.where(np.isnan(own), medians[rows], own)
        return medians

    def update_medians(self) -> None:
        self.named.update_medians()
        self.matched.update_medians()
