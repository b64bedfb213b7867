"""Medians of many groups and channels at once."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ...schemas.samples import Values

Times = NDArray[np.int64]


def grouped_medians(groups: Times, values: Values) -> tuple[Times, Values]:
    """Each distinct group, and its median in each column, ignoring NaN. `groups` is sorted."""
    edges = [0, *((groups[1:] != groups[:-1]).nonzero()[0] + 1).tolist(), len(groups)]
    if len(edges) > len(groups):
        return groups, values
    ordered, starts = values.T.copy(), np.array(edges[:-1])  # [channels, rows]
    for start, end in pairwise(edges):
        ordered[:, start:end].sort()  # NaN goes last, and so is the median of a group with nothing else
    counts = np.add.reduceat(ordered == ordered, starts, axis=1, dtype=np.intp)  # [channels, groups]
    doubled = counts + (starts + np.arange(0, ordered.size, len(groups))[:, None]) * 2
    return groups[starts], (ordered.take(doubled - 1 >> 1) + ordered.take(doubled >> 1)).T / 2
