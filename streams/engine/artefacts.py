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
CUFF_CHANNELS = 3  # the first ones

_PRESSURES, _SYSTOLIC, _DIASTOLIC = slice(6), slice(0, 6, 3), slice(1, 6, 3)  # cuff, then line


def plausible(values: Values, extra_channels: tuple[str, ...]) -> NDArray[np.bool_]:
    low, high = _limits(extra_channels)
    usable: NDArray[np.bool_] = (values >= low) & (values <= high)
    # A pressure is one measurement: an aborted cuff cycle or a flushed line spoils all three numbers.
    positive = values[_PRESSURES] > 0
    wrong = positive & ~usable[_PRESSURES]
    reversed_ = (values[_SYSTOLIC] <= values[_DIASTOLIC]) & positive[_SYSTOLIC]
    if np.count_nonzero(wrong) or np.count_nonzero(reversed_):
        usable[_PRESSURES] &= ~(wrong[_SYSTOLIC] | wrong[_DIASTOLIC] | reversed_).repeat(3, axis=0)
    return usable


@lru_cache(maxsize=256)
def _limits(extra_channels: tuple[str, ...]) -> tuple[Values, Values]:
    limits = [CHANNEL_LIMITS.get(name, OTHER_CHANNEL_LIMITS) for name in CHANNELS + extra_channels]
    low, high = np.array(limits, np.float32).T[..., None].copy()
    return low, high


def distinct_in_order(times: Times, values: Values) -> NDArray[np.intp]:
    """The first of each set of identical samples, by time and then by content."""
    keys = np.hstack([times.astype(">i8")[:, None].view(np.uint8), values.T.copy().view(np.uint8)])
    return np.unique(keys.view(f"V{keys.shape[1]}").ravel(), return_index=True)[1]


def resent_cuffs(times: Times, values: Values) -> NDArray[np.intp]:
    """The samples whose every cuff value is the one that its channel last had, moments ago."""
    cuffs = values[:CUFF_CHANNELS]
    fresh = cuffs == cuffs
    with_cuff: NDArray[np.intp] = np.logical_or.reduce(fresh).nonzero()[0]
    if len(with_cuff) < 2:
        return with_cuff[:0]
    for cuff, unseen in zip(cuffs, fresh, strict=True):
        index = unseen.nonzero()[0]
        later, earlier = index[1:], index[:-1]
        unseen[later] = (cuff[later] != cuff[earlier]) | (times[later] - times[earlier] >= CUFF_RESEND)
    return with_cuff.compress(~np.logical_or.reduce(fresh)[with_cuff])
