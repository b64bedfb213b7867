"""Medians of many groups and channels in one sort."""

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]
Values = NDArray[np.float32]

_LOW_BITS = 0xFFFF_FFFF
_SIGN = 0x8000_0000


def grouped_medians(groups: Times, values: Values) -> tuple[Times, Values]:
    """Each distinct group, and its median in each column, ignoring NaN. `groups` is sorted and not empty."""
    first = np.ones(len(groups), dtype=bool)
    np.not_equal(groups[1:], groups[:-1], out=first[1:])
    starts = np.flatnonzero(first)
    if len(starts) == len(groups):
        return groups, values
    columns = np.ascontiguousarray(values.T)  # [channels, rows]
    absent = np.isnan(columns)
    # A float's bits, flipped like this, sort as the float does. With the group above them, one integer sort
    # orders every group at once and leaves its NaNs last.
    bits = columns.view(np.int32).astype(np.int64)
    keys = np.where(absent, _LOW_BITS, (bits ^ (bits >> 31 | _SIGN)) & _LOW_BITS) | np.cumsum(first) << 32
    keys.sort(axis=1)
    counts = np.add.reduceat(~absent, starts, axis=1, dtype=np.intp)  # [channels, groups]
    channel = np.arange(len(columns))[:, None]
    middle = keys[channel, starts + np.stack([np.maximum(counts - 1, 0), counts]) // 2] & _LOW_BITS
    lower, upper = (middle ^ np.where(middle & _SIGN, _SIGN, _LOW_BITS)).astype(np.uint32).view(np.float32)
    return groups[starts], np.where(counts > 0, (lower + upper) / 2, np.float32("nan")).T
