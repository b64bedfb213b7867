"""Trains one network on every prefix of a cohort's operations, encoder and graph attention together."""

from collections.abc import Callable, Iterator
from math import ceil, log
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..cohort import Cohort, Indices
from ..inputs import Floats
from .features import flagged, widths
from .graph import Graph
from .member import Member
from .network import DoseFormer, Neighbours
from .sequences import SequenceBatch, Sequences, Stretch, batch_of, fit_scales
from .settings import DoseFormerSettings
from .whole import encode_prefixes, prefix_log_odds

SAMPLED_NODES = 128
"""Each step finds its neighbours among this many of the cohort, as they were last encoded."""
UNKNOWN_OUTCOMES = 0.3
"""The share of those whose outcome is hidden, as that of a newly finished operation is."""
FEWEST_STEPS = 8
"""In an epoch: a small cohort is taken in smaller batches."""
FORECAST_BINS = 6


class Trainer:
    """Seeded: the same cohort, settings and seed give the same weights on the same machine."""

    def __init__(
        self,
        cohort: Cohort,
        settings: DoseFormerSettings,
        seed: int,
        start: Member | None = None,
        network: type[DoseFormer] = DoseFormer,
    ) -> None:
        """With `start`, training goes on from that member's weights and keeps its scales."""
        self.settings, self.random = settings, np.random.default_rng(seed)
        torch.manual_seed(seed)
        self.scales = start.scales if start else fit_scales(cohort)
        self.data = Sequences(cohort, self.scales)
        self.patients = np.unique(self.data.patients, return_inverse=True)[1]
        self.network = network(settings.shape, *widths(cohort.spec)[1:], settings.dropout)
        if start:
            self.network.load_state_dict(start.network.state_dict())
        # The head begins at this cohort's rate, so that no weight is bent to make up for another.
        earlier = start.graph.outcomes[: start.graph.cohort_size] > 0 if start else np.empty(0)
        self.network.get_parameter("head.2.bias").data += _log_odds_of(cohort.labels) - _log_odds_of(earlier)
        self.running = torch.from_numpy(flagged(self.scales.running(self.data.running))).float()
        self.encoded = torch.zeros(len(self.running), settings.shape.hidden)
        """Each prefix's embedding when it was last trained on."""
        self.forecaster = torch.nn.Linear(settings.shape.hidden, widths(cohort.spec).channels)

    def train(self, epoch_done: Callable[[], None]) -> None:
        """Leaves the result in `member`."""
        settings, network = self.settings, self.network
        size = min(settings.batch, ceil(len(self.data.lengths) / FEWEST_STEPS))
        parameters = [*network.parameters(), *self.forecaster.parameters()]
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0},
        ]
        optimiser = torch.optim.AdamW(groups, fused=True)
        steps = settings.epochs * ceil(len(self.data.lengths) / size)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, settings.learning_rate, steps, pct_start=0.15, cycle_momentum=False
        )
        for _ in range(settings.epochs):
            for stretches in self._epoch(size):
                with torch.autocast("cpu", torch.bfloat16, enabled=_fast_bfloat16()):
                    loss = self._loss(stretches)
                optimiser.zero_grad()
                torch.autograd.backward(loss)
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                optimiser.step()
                schedule.step()
            epoch_done()
        self.member = Member(network.double().eval(), self.scales, self._graph())

    def log_odds(self, cohort: Cohort) -> list[Floats]:
        """For each of other patients' operations, at every prefix."""
        return prefix_log_odds(self.member, cohort)

    def through_graph(self, h: Tensor, cases: Indices) -> Tensor:  # [B, T, F] -> [B, T, F]
        """Every prefix looks at other operations as they ended."""
        others = self.sampled_nodes()
        barred = self.patients[cases, None, None] == self.patients[others]
        return self.attend(h, self.encoded[self.data.lasts[others]], others, barred)

    def sampled_nodes(self) -> Indices:
        return self.random.permutation(len(self.patients))[:SAMPLED_NODES]

    def attend(self, h: Tensor, nodes: Tensor, others: Indices, barred: NDArray[np.bool_]) -> Tensor:
        known = self.random.random(len(others)) >= UNKNOWN_OUTCOMES
        outcomes = torch.from_numpy((2 * self.data.labels[others] - 1) * known).float()
        closeness = np.where(barred, -np.inf, (h.detach() @ functional.normalize(nodes, dim=-1).mT).float())
        rank = min(self.settings.shape.neighbours, len(others))
        nearest = (closeness >= np.partition(closeness, -rank)[..., -rank, None]) & ~barred
        near = Neighbours(nodes, outcomes, torch.from_numpy(nearest))
        return self.network.attend(h, near, self.network.edges(h, near)[1])

    def _graph(self) -> Graph:
        data = self.data
        kept = np.sort(self.random.permutation(len(data.lasts))[: self.settings.cohort_nodes])
        embeddings, _ = encode_prefixes(self.network, data, [data.stretches[case][-1] for case in kept])
        return Graph.of_cohort(embeddings[data.lasts[kept]], data.patients[kept].tolist(), data.labels[kept])

    def _epoch(self, size: int) -> Iterator[list[Stretch]]:
        """One stretch of each case, drawn by its length, in batches of roughly equal length."""
        picks = self.random.integers(self.data.lengths)
        drawn = [
            next(s for s in own if pick < s.end) for own, pick in zip(self.data.stretches, picks, strict=True)
        ]
        order = np.argsort(np.array([s.end for s in drawn]) * self.random.uniform(1, 1.5, len(drawn)))
        for at in self.random.permutation(range(0, len(drawn), size)):
            yield [drawn[index] for index in order[at : at + size]]

    def _loss(self, stretches: list[Stretch]) -> Tensor:
        settings, network, data = self.settings, self.network, self.data
        cases, first, end = np.array(stretches).T
        bins, static = (part.astype(np.float32) for part in data.scaled(stretches))
        batch, rows = self._disturbed(stretches, bins, static), torch.from_numpy(data.rows(stretches))
        h, _ = network(batch.bins, batch.static)
        self.encoded[rows[batch.scored]] = h.detach()[batch.scored].float()
        updated = self.through_graph(h, cases) if settings.shape.neighbours else h
        log_odds = network.log_odds(updated, self.running[rows])
        if settings.shape.shortcut:
            log_odds = log_odds + network.shortcut(batch.bins, batch.static)

        labels = torch.from_numpy(data.labels[cases, None]).float().expand_as(log_odds)
        if settings.loss == "mse":
            losses = (log_odds.sigmoid() - labels) ** 2  # (9)
        else:
            losses = functional.binary_cross_entropy_with_logits(log_odds, labels, reduction="none")
        # A stretch is drawn in proportion to its length, so each prefix's weight is divided by that chance.
        last = np.arange(h.shape[1]) == data.lengths[cases, None] - 1
        shares = (1 - settings.last_share) + settings.last_share * last * data.lengths[cases, None]
        weights = torch.from_numpy(shares / (end - first)[:, None]).float() * batch.scored
        loss = (losses * weights).sum() / len(stretches)
        return loss + settings.forecast * self._forecast_error(h, bins, end) if settings.forecast else loss

    def _disturbed(self, stretches: list[Stretch], bins: NDArray[Any], static: NDArray[Any]) -> SequenceBatch:
        """Each channel and factor shifted a little or hidden, the same way throughout an operation."""

        def disturbance(*shape: int) -> NDArray[np.float32]:
            hidden = self.random.random(shape) < self.settings.input_dropout
            offsets = self.random.normal(0, self.settings.noise, shape)
            return np.where(hidden, np.nan, offsets).astype(np.float32)

        bins = bins + disturbance(len(bins), 1, bins.shape[2])
        return batch_of(stretches, bins, static + disturbance(*static.shape))

    def _forecast_error(self, h: Tensor, bins: NDArray[Any], ends: Indices) -> Tensor:
        """The mean over channels, so that a rare laboratory result counts as much as the heart rate."""
        future = torch.from_numpy(bins[:, FORECAST_BINS:])
        real = torch.from_numpy(np.arange(FORECAST_BINS, bins.shape[1]) < ends[:, None])
        measured = ~future.isnan() & real[..., None]
        errors: Tensor = (self.forecaster(h[:, :-FORECAST_BINS]) - future.nan_to_num()) ** 2 * measured
        return (errors.sum((0, 1)) / (measured.sum((0, 1)) + 20)).mean()


def _log_odds_of(labels: NDArray[Any]) -> float:
    return log((labels.sum() + 1) / (len(labels) - labels.sum() + 1))


def _fast_bfloat16() -> bool:
    """Where the processor has it, it trains three times as fast. Elsewhere it would be emulated."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
