"""A cohort's every prefix, scored by the whole-sequence pass. Streaming gives the same numbers."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..cohort import Cohort, Indices
from ..inputs import Floats
from .member import Member
from .network import DoseFormer
from .sequences import Sequences, Stretch, batch_of

BATCH = 64


@torch.inference_mode()
def encode_prefixes(
    network: DoseFormer, data: Sequences, stretches: Sequence[Stretch] = ()
) -> tuple[Floats, Floats]:
    """Embeddings [prefixes, F] and the shortcut's log-odds [prefixes], of `stretches` or else of all."""
    wanted = stretches or [stretch for of_case in data.stretches for stretch in of_case]
    ordered = sorted(wanted, key=lambda stretch: stretch.end)
    embeddings = np.zeros((len(data.running), network.shape.hidden))
    shortcut = np.zeros(len(data.running))
    for at in range(0, len(ordered), BATCH):
        batch = ordered[at : at + BATCH]
        scaled_bins, scaled_static = data.scaled(batch)
        bins, static, scored = batch_of(batch, scaled_bins, scaled_static)
        rows = data.rows(batch)[scored.numpy()]
        embeddings[rows] = network(bins, static)[0][scored].numpy()
        if network.shape.shortcut:
            shortcut[rows] = network.shortcut(bins, static)[scored].numpy()
    return embeddings, shortcut


def prefix_log_odds(
    member: Member, cohort: Cohort, member_at: Callable[[int], Member] | None = None
) -> list[Floats]:
    """Each case's log-odds at every prefix, before calibration and against the training cohort's graph.

    `member_at` may give the member another graph for each bin.
    """
    data = Sequences(cohort, member.scales)
    embeddings, log_odds = encode_prefixes(member.network, data)
    for index in range(data.lengths.max()):
        cases: Indices = np.flatnonzero(data.lengths > index)
        rows = data.starts[cases] + index
        patients = data.patients[cases].tolist()
        versions = np.zeros_like(rows)
        current = member_at(index) if member_at else member
        log_odds[rows] += current.score(embeddings[rows], data.running[rows], patients, versions).log_odds
    return np.split(log_odds, data.starts[1:])
