"""Trains one network on every prefix of a cohort's operations, encoder and graph attention together."""

from collections.abc import Callable, Iterator, Sequence
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..cohort import Cohort
from ..inputs import Floats
from .features import flagged
from .graph import EMBEDDING, Graph
from .member import Member, Scales, sizes
from .network import DoseFormer, Neighbours
from .sequences import Sequences, Stretch, batch_of, fit_scales
from .settings import Settings

SAMPLED_NODES = 128
"""Each step finds its neighbours among this many of the cohort, as they were last encoded."""
UNKNOWN_OUTCOMES = 0.3
"""The share of those whose outcome is hidden, as that of a newly finished operation is."""
FEWEST_STEPS = 8
"""In an epoch: a small cohort is taken in smaller batches."""


class Trainer:
    """Seeded: the same cohort, settings and seed give the same weights on the same machine."""

    network_type = DoseFormer

    def __init__(self, cohort: Cohort, settings: Settings, seed: int, start: Member | None = None) -> None:
        """With `start`, training goes on from that member's weights and keeps its scales."""
        self.settings, self.random = settings, np.random.default_rng(seed)
        torch.manual_seed(seed)
        self.scales: Scales = start.scales if start else fit_scales(cohort)
        self.data = Sequences(cohort, self.scales)
        self.network = self.network_type(settings.shape, *sizes(cohort.spec), settings.dropout)
        if start:
            self.network.load_state_dict(start.network.state_dict())
        else:
            rate = (cohort.labels.sum() + 1) / (len(cohort) + 2)
            torch.nn.init.constant_(self.network.get_parameter("head.2.bias"), np.log(rate / (1 - rate)))
        self.running = torch.from_numpy(flagged(self.scales.running(self.data.running))).float()
        self.encoded = torch.zeros(len(self.running), settings.shape.hidden)
        """Each prefix's embedding when it was last trained on."""
        self.forecaster = torch.nn.Linear(settings.shape.hidden, len(cohort.spec.channels))

    def train(self, epoch_done: Callable[[], None]) -> Member:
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
        network.double().eval()
        nodes = prefix_embeddings(network, self.data)[self.data.starts + self.data.lengths - 1]
        return Member(
            network, self.scales, Graph(nodes.astype(EMBEDDING), self.data.owners, 2 * self.data.labels - 1)
        )

    def neighbours(self, h: Tensor, stretches: Sequence[Stretch]) -> tuple[Tensor, Neighbours]:
        """The embeddings [B, T, F] in the graph's groups, with the nodes that each group looks at."""
        cases = self.sampled_cases()
        nodes = self.encoded[self.data.starts[cases] + self.data.lengths[cases] - 1]
        return h, self.among(h, stretches, cases, nodes[None])

    def sampled_cases(self) -> np.ndarray:
        return self.random.permutation(len(self.data.lengths))[:SAMPLED_NODES]

    def among(self, h: Tensor, stretches: Sequence[Stretch], cases: np.ndarray, nodes: Tensor) -> Neighbours:
        known = self.random.random(len(cases)) >= UNKNOWN_OUTCOMES
        outcomes = torch.from_numpy((2 * self.data.labels[cases] - 1) * known).float()
        other = torch.from_numpy(
            self.data.owners[[s.case for s in stretches], None] != self.data.owners[cases]
        )
        closeness = (h.detach() @ functional.normalize(nodes, dim=-1).mT).float()
        closeness = closeness.masked_fill_(~other[:, None], -torch.inf).numpy()
        rank = min(self.settings.shape.neighbours, len(cases))
        least = np.partition(closeness, -rank)[..., -rank, None]
        return Neighbours(nodes[0], outcomes, torch.from_numpy(closeness >= least) & other[:, None])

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
        bins, static = (part.astype(np.float32) for part in data.scaled(stretches))
        target = torch.from_numpy(bins.copy())
        bins += self.random.normal(0, settings.noise, (len(bins), 1, bins.shape[2])).astype(np.float32)
        static += self.random.normal(0, settings.noise, static.shape).astype(np.float32)
        bins.swapaxes(1, 2)[self.random.random(bins.shape[::2]) < settings.input_dropout] = np.nan
        static[self.random.random(static.shape) < settings.input_dropout] = np.nan
        batch, rows = batch_of(stretches, bins, static), torch.from_numpy(data.rows(stretches))
        h, _ = network(batch.bins, batch.static.float())
        self.encoded[rows[batch.scored]] = h.detach()[batch.scored]
        extra = 0
        if settings.forecast:
            k = 6
            future = target[:, k:]
            ok = ~future.isnan()
            error = ((self.forecaster(h[:, :-k]).float() - future.nan_to_num()) ** 2 * ok).sum((0, 1)) / (
                ok.sum((0, 1)) + 20
            )
            extra = settings.forecast * error.mean()
        if settings.shape.neighbours:
            h, near = self.neighbours(h, stretches)
            h = network.attend(h, near, network.edges(h, near)[1])
        log_odds = network.log_odds(h, self.running[rows])

        cases, first, end = np.array(stretches).T
        labels = torch.from_numpy(data.labels[cases, None]).float().expand_as(log_odds)
        if settings.loss == "mse":
            losses = (log_odds.sigmoid() - labels) ** 2  # (9)
        else:
            losses = functional.binary_cross_entropy_with_logits(log_odds, labels, reduction="none")
        # A stretch is drawn in proportion to its length, so each prefix's weight is divided by that chance.
        last = np.arange(h.shape[1]) == data.lengths[cases, None] - 1
        shares = (1 - settings.last_share) + settings.last_share * last * data.lengths[cases, None]
        weights = torch.from_numpy(shares / (end - first)[:, None]).float() * batch.scored
        return (losses * weights).sum() / len(stretches) + extra


@torch.inference_mode()
def prefix_embeddings(network: DoseFormer, data: Sequences) -> Floats:
    """[prefixes, F], case by case, from the whole-sequence pass."""
    stretches = sorted((s for own in data.stretches for s in own), key=lambda stretch: stretch.end)
    embeddings = np.empty((data.lengths.sum(), network.shape.hidden))
    for at in range(0, len(stretches), 64):
        some = stretches[at : at + 64]
        batch = batch_of(some, *data.scaled(some))
        embeddings[data.rows(some)[batch.scored.numpy()]] = network(batch.bins, batch.static)[0][batch.scored]
    return embeddings


def prefix_log_odds(member: Member, data: Sequences) -> Floats:
    """[prefixes], against the training cohort's graph: what streaming gives, before calibration."""
    embeddings, patients = prefix_embeddings(member.network, data), data.owners.repeat(data.lengths)
    parts = (slice(at, at + 1_024) for at in range(0, len(patients), 1_024))
    return np.concatenate(
        [
            member.judge(embeddings[part], data.running[part], patients[part], 0 * patients[part]).log_odds
            for part in parts
        ]
    )


def _fast_bfloat16() -> bool:
    """Where the processor has it, it trains three times as fast. Elsewhere it would be emulated."""
    return bool(torch.cpu._is_avx512_bf16_supported())
