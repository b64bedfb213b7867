"""Telling a monitor's readings from its artefacts and repeats. Values are [channels, samples]."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ...schemas.record import MINUTE
from ...schemas.samples import Values
from ...schemas.units import CHANNEL_LIMITS, OTHER_CHANNEL_LIMITS
from ...schemas.vitals import CHANNELS
from .medians import Times

CUFF_RESEND = 2 * MINUTE
"""The same cuff values again within this time are the old reading, sent again."""
CUFF_CHANNELS = 3
"""How many of the channels, from the first on, are the cuff's."""

# The first six channels are systolic, diastolic and mean pressure: the cuff's, then the arterial line's.
_PRESSURES = slice(6)
_SYSTOLIC = slice(0, 6, 3)
_DIASTOLIC = slice(1, 6, 3)


def plausible(values: Values, extra_channels: tuple[str, ...]) -> NDArray[np.bool_]:
    """Which values could be a patient's. One that is missing could not."""
    low, high = _limits(extra_channels)
    usable: NDArray[np.bool_] = (values >= low) & (values <= high)
    # A pressure is one measurement: an aborted cuff cycle or a flushed line spoils all three numbers.
    positive = values[_PRESSURES] > 0
    out_of_range = positive & ~usable[_PRESSURES]
    inverted = (values[_SYSTOLIC] <= values[_DIASTOLIC]) & positive[_SYSTOLIC]
    if np.count_nonzero(out_of_range) or np.count_nonzero(inverted):
        spoilt = out_of_range[_SYSTOLIC] | out_of_range[_DIASTOLIC] | inverted  # [cuff and line, samples]
        usable[_PRESSURES] &= ~spoilt.repeat(3, axis=0)
    return usable


@lru_cache(maxsize=256)
def _limits(extra_channels: tuple[str, ...]) -> tuple[Values, Values]:
    """The lowest and the highest plausible value of each channel, both as [channels, 1]."""
    limits = [CHANNEL_LIMITS.get(name, OTHER_CHANNEL_LIMITS) for name in CHANNELS + extra_channels]
    low, high = np.array(limits, np.float32).T[..., None].copy()
    return low, high


def distinct_in_order(times: Times, values: Values) -> NDArray[np.intp]:
    """The index of the first of each set of identical samples, ordered by time and then by content."""
    time_bytes = times.astype(">i8")[:, None].view(np.uint8)  # big-endian, so that bytes sort as times do
    value_bytes = values.T.copy().view(np.uint8)
    keys = np.hstack([time_bytes, value_bytes])
    return np.unique(keys.view(f"V{keys.shape[1]}").ravel(), return_index=True)[1]


def resent_cuffs(times: Times, values: Values) -> NDArray[np.intp]:
    """The indices of the samples whose every cuff value is the one that its channel last had, moments ago."""
    cuffs = values[:CUFF_CHANNELS]
    fresh = cuffs == cuffs  # at first, every value that is not NaN
    with_cuff: NDArray[np.intp] = np.logical_or.reduce(fresh).nonzero()[0]
    if len(with_cuff) < 2:
        return with_cuff[:0]
    for channel, is_fresh in zip(cuffs, fresh, strict=True):
        given = is_fresh.nonzero()[0]
        later = given[1:]
        earlier = given[:-1]
        changed = channel[later] != channel[earlier]
        long_after = times[later] - times[earlier] >= CUFF_RESEND
        is_fresh[later] = changed | long_after  # writes through to `fresh`
    return with_cuff.compress(~np.logical_or.reduce(fresh)[with_cuff])
