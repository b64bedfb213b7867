"""Medians of many groups and channels at once."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ...schemas.samples import Values

Times = NDArray[np.int64]


def grouped_medians(groups: Times, values: Values) -> tuple[Times, Values]:
    """Each distinct group, and its median in each column, ignoring NaN. `groups` is sorted."""
    changes = (groups[1:] != groups[:-1]).nonzero()[0] + 1
    edges = [0, *changes.tolist(), len(groups)]
    if len(edges) > len(groups):  # no group has more than one row
        return groups, values
    ordered = values.T.copy()  # [channels, rows]
    starts = np.array(edges[:-1])
    for start, end in pairwise(edges):
        ordered[:, start:end].sort()  # NaN goes last, and so is the median of a group with nothing else
    counts = np.add.reduceat(ordered == ordered, starts, axis=1, dtype=np.intp)  # [channels, groups]

    # The median is the mean of the two middle values, which are one and the same if the count is odd.
    flat_starts = starts + np.arange(0, ordered.size, len(groups))[:, None]  # in `ordered`, flattened
    twice_middle = counts + flat_starts * 2
    lower = ordered.take((twice_middle - 1) >> 1)
    upper = ordered.take(twice_middle >> 1)
    return groups[starts], (lower + upper).T / 2
