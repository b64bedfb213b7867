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
"""The fewest steps to aim for in an epoch: a small cohort is taken in smaller batches."""
FORECAST_BINS = 6
"""How far ahead the second task foretells the channels."""


class Trainer:
    """Trains one member on a cohort.

    It is seeded: the same cohort, settings and seed give the same weights on the same machine.
    """

    def __init__(
        self,
        cohort: Cohort,
        settings: DoseFormerSettings,
        seed: int,
        start: Member | None = None,
        network: type[DoseFormer] = DoseFormer,
    ) -> None:
        """With `start`, training goes on from that member's weights and keeps its scales."""
        self.settings = settings
        self.random = np.random.default_rng(seed)
        torch.manual_seed(seed)
        self.scales = start.scales if start else fit_scales(cohort)
        self.data = Sequences(cohort, self.scales)
        self.patients = np.unique(self.data.patients, return_inverse=True)[1]
        width = widths(cohort.spec)
        self.network = network(settings.shape, width.dynamic, width.static, width.running, settings.dropout)
        if start:
            self.network.load_state_dict(start.network.state_dict())
        # The head begins at this cohort's rate, so that no weight is bent to make up for another.
        earlier = start.graph.outcomes[: start.graph.cohort_size] > 0 if start else np.empty(0)
        self.network.get_parameter("head.2.bias").data += _log_odds_of(cohort.labels) - _log_odds_of(earlier)
        self.running = torch.from_numpy(flagged(self.scales.running(self.data.running))).float()
        self.encoded = torch.zeros(len(self.running), settings.shape.hidden)
        """Each prefix's embedding when it was last trained on."""
        self.forecaster = torch.nn.Linear(settings.shape.hidden, width.channels)

    def train(self, epoch_done: Callable[[], None]) -> None:
        """Run every epoch, and leave the result in `member`."""
        settings = self.settings
        batch_size = min(settings.batch, ceil(len(self.data.lengths) / FEWEST_STEPS))
        parameters = [*self.network.parameters(), *self.forecaster.parameters()]
        optimiser = _optimiser(parameters, settings.weight_decay)
        steps = settings.epochs * ceil(len(self.data.lengths) / batch_size)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, settings.learning_rate, steps, pct_start=0.15, cycle_momentum=False
        )
        for _ in range(settings.epochs):
            for stretches in self._epoch(batch_size):
                with torch.autocast("cpu", torch.bfloat16, enabled=_fast_bfloat16()):
                    loss = self._loss(stretches)
                optimiser.zero_grad()
                torch.autograd.backward(loss)
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                optimiser.step()
                schedule.step()
            epoch_done()
        self.network.double().eval()
        self.member = Member(self.network, self.scales, self._graph())

    def log_odds(self, cohort: Cohort) -> list[Floats]:
        """The trained member's log-odds for other patients' operations, at every prefix of each."""
        return prefix_log_odds(self.member, cohort)

    def through_graph(self, h: Tensor, cases: Indices) -> Tensor:  # [B, T, F] -> [B, T, F]
        """Update the embeddings through the graph. Every prefix looks at other operations as they ended."""
        others = self.sampled_nodes()
        barred = self.patients[cases, None, None] == self.patients[others]
        return self.attend(h, self.encoded[self.data.lasts[others]], others, barred)

    def sampled_nodes(self) -> Indices:
        """Draw the cases that stand in for the whole graph during one step."""
        return self.random.permutation(len(self.patients))[:SAMPLED_NODES]

    def attend(self, h: Tensor, nodes: Tensor, others: Indices, barred: NDArray[np.bool_]) -> Tensor:
        """Update each embedding from its nearest `nodes`, which are those of the cases `others`.

        `barred` marks the pairs that may have no edge. Some of the nodes' outcomes are hidden at random.
        """
        known = self.random.random(len(others)) >= UNKNOWN_OUTCOMES
        outcomes = torch.from_numpy((2 * self.data.labels[others] - 1) * known).float()
        products = h.detach() @ functional.normalize(nodes, dim=-1).mT
        closeness = np.where(barred, -np.inf, products.float())
        rank = min(self.settings.shape.neighbours, len(others))
        nearest = (closeness >= np.partition(closeness, -rank)[..., -rank, None]) & ~barred
        near = Neighbours(nodes, outcomes, torch.from_numpy(nearest))
        _, weights = self.network.edges(h, near)
        return self.network.attend(h, near, weights)

    def _graph(self) -> Graph:
        """The graph for the bundle: up to `cohort_nodes` of the training cases, encoded as they ended."""
        data = self.data
        kept = np.sort(self.random.permutation(len(data.lasts))[: self.settings.cohort_nodes])
        embeddings, _ = encode_prefixes(self.network, data, [data.stretches[case][-1] for case in kept])
        return Graph.of_cohort(embeddings[data.lasts[kept]], data.patients[kept].tolist(), data.labels[kept])

    def _epoch(self, size: int) -> Iterator[list[Stretch]]:
        """One stretch of each case, drawn by its length, in batches of roughly equal length."""
        picks = self.random.integers(self.data.lengths)
        drawn = [
            next(stretch for stretch in of_case if pick < stretch.end)
            for of_case, pick in zip(self.data.stretches, picks, strict=True)
        ]
        ends = np.array([stretch.end for stretch in drawn])
        order = np.argsort(ends * self.random.uniform(1, 1.5, len(drawn)))
        for at in self.random.permutation(range(0, len(drawn), size)):
            yield [drawn[index] for index in order[at : at + size]]

    def _loss(self, stretches: list[Stretch]) -> Tensor:
        """Run one batch through the network and return its loss. Its embeddings are kept in `encoded`."""
        settings = self.settings
        cases, _, ends = np.array(stretches).T
        bins, static = (part.astype(np.float32) for part in self.data.scaled(stretches))
        batch = self._disturbed(stretches, bins, static)
        rows = torch.from_numpy(self.data.rows(stretches))
        h, _ = self.network(batch.bins, batch.static)  # [B, T, F]
        self.encoded[rows[batch.scored]] = h.detach()[batch.scored].float()
        updated = self.through_graph(h, cases) if settings.shape.neighbours else h
        log_odds = self.network.log_odds(updated, self.running[rows])  # [B, T]
        if settings.shape.shortcut:
            log_odds = log_odds + self.network.shortcut(batch.bins, batch.static)
        loss = self._outcome_loss(log_odds, stretches, batch.scored)
        if settings.forecast:
            loss = loss + settings.forecast * self._forecast_error(h, bins, ends)
        return loss

    def _outcome_loss(self, log_odds: Tensor, stretches: list[Stretch], scored: Tensor) -> Tensor:
        """The loss on the labels: a weighted sum over each case's scored prefixes, averaged over cases."""
        settings = self.settings
        cases, firsts, ends = np.array(stretches).T
        labels = torch.from_numpy(self.data.labels[cases, None]).float().expand_as(log_odds)
        if settings.loss == "mse":
            losses = (log_odds.sigmoid() - labels) ** 2  # (9)
        else:
            losses = functional.binary_cross_entropy_with_logits(log_odds, labels, reduction="none")
        # A stretch is drawn in proportion to its length, so each prefix's weight is divided by that chance.
        lengths = self.data.lengths[cases, None]
        is_last = np.arange(log_odds.shape[1]) == lengths - 1
        shares = (1 - settings.last_share) + settings.last_share * is_last * lengths
        weights = torch.from_numpy(shares / (ends - firsts)[:, None]).float() * scored
        return (losses * weights).sum() / len(stretches)

    def _disturbed(self, stretches: list[Stretch], bins: NDArray[Any], static: NDArray[Any]) -> SequenceBatch:
        """Each channel and factor shifted a little or hidden, the same way throughout an operation."""

        def disturbance(*shape: int) -> NDArray[np.float32]:
            hidden = self.random.random(shape) < self.settings.input_dropout
            offsets = self.random.normal(0, self.settings.noise, shape)
            return np.where(hidden, np.nan, offsets).astype(np.float32)

        bins = bins + disturbance(len(bins), 1, bins.shape[2])
        return batch_of(stretches, bins, static + disturbance(*static.shape))

    def _forecast_error(self, h: Tensor, bins: NDArray[Any], ends: Indices) -> Tensor:
        """The squared error in foretelling each channel `FORECAST_BINS` ahead.

        It is the mean over channels, so that a rare laboratory result counts as much as the heart rate.
        """
        future = torch.from_numpy(bins[:, FORECAST_BINS:])
        real = torch.from_numpy(np.arange(FORECAST_BINS, bins.shape[1]) < ends[:, None])
        measured = ~future.isnan() & real[..., None]
        errors: Tensor = (self.forecaster(h[:, :-FORECAST_BINS]) - future.nan_to_num()) ** 2 * measured
        return (errors.sum((0, 1)) / (measured.sum((0, 1)) + 20)).mean()


def _optimiser(parameters: list[torch.nn.Parameter], weight_decay: float) -> torch.optim.AdamW:
    """AdamW that decays the matrices, and leaves the biases and other vectors alone."""
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters if parameter.ndim == 1]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, fused=True)


def _log_odds_of(labels: NDArray[Any]) -> float:
    """The log-odds of the outcome's rate, with one more of each label, so that no labels give zero."""
    return log((labels.sum() + 1) / (len(labels) - labels.sum() + 1))


def _fast_bfloat16() -> bool:
    """Whether the processor has bfloat16, which trains three times as fast. Others would emulate it."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
