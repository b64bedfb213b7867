"""DoseFormer with one thing changed at a time: the paper's ablations, DoseGuide, and other graphs."""

from dataclasses import replace as replace_field
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ...models.cohort import Cohort, Indices
from ...models.doseformer.graph import Graph
from ...models.doseformer.member import Member
from ...models.doseformer.network import DoseFormer, Memory
from ...models.doseformer.settings import DoseFormerSettings
from ...models.doseformer.training import Trainer
from ...models.doseformer.whole import encode_prefixes, prefix_log_odds
from ...models.inputs import Floats

DOSEFORMER = "DoseFormer"
DOSEGUIDE = "DoseGuide"


class NoStaticState(DoseFormer):
    """The LSTM starts from zero, and the static factors go unused."""

    def begin(self, static: Tensor) -> Memory:
        return Memory(*map(torch.zeros_like, super().begin(static)))

    def shortcut(self, bins: Tensor, static: Tensor) -> Tensor:
        return super().shortcut(bins, torch.zeros_like(static))


class NoAttention(DoseFormer):
    """The embedding is the LSTM's latest output."""

    def pool(self, outputs: Tensor, memory: Memory) -> tuple[Tensor, Tensor, Memory]:
        return outputs.to(memory.cell.dtype), torch.ones_like(outputs[..., 0]), memory


class Neither(NoStaticState, NoAttention):
    """Both ablations at once: no static state, and no attention over time."""


class DoseGuide(Neither):
    """Static and dynamic features are encoded apart, and meet only in the graph's nodes.

    This follows the DoseFormer paper's account of it. The CNN-LSTM and the graph layer are DoseFormer's own.
    """

    def forward(self, bins: Tensor, static: Tensor) -> tuple[Tensor, Tensor]:
        dynamic, mass = super().forward(bins, static)
        return dynamic + DoseFormer.begin(self, static).hidden[:, None], mass


class SameTime(Trainer):
    """A prefix looks at other operations as they were after as many bins, or as they ended if sooner."""

    def through_graph(self, h: Tensor, cases: Indices) -> Tensor:
        others = self.sampled_nodes()
        rows = np.minimum(self.data.starts[others] + np.arange(h.shape[1])[:, None], self.data.lasts[others])
        barred = self.patients[cases, None] == self.patients[others]
        return self.attend(h.transpose(0, 1), self.encoded[rows], others, barred).transpose(0, 1)

    def log_odds(self, cohort: Cohort) -> list[Floats]:
        data = self.data
        embeddings, _ = encode_prefixes(self.network, data)

        def member_at(index: int) -> Member:
            nodes = embeddings[np.minimum(data.starts + index, data.lasts)]
            graph = Graph.of_cohort(nodes, data.patients.tolist(), data.labels)
            return replace_field(self.member, graph=graph)

        return prefix_log_odds(self.member, cohort, member_at)


class Variant(NamedTuple):
    """What it takes to train one of the study's networks."""

    settings: DoseFormerSettings
    network: type[DoseFormer] = DoseFormer
    trainer: type[Trainer] = Trainer


def variants(settings: DoseFormerSettings) -> dict[str, Variant]:
    """DoseFormer as `settings` give it, and each variant that would differ from it, by name."""
    shape = settings.shape

    def reshaped(**changes: Any) -> DoseFormerSettings:
        return replace(settings, shape=replace(shape, **changes))

    found = {
        DOSEFORMER: Variant(settings),
        DOSEGUIDE: Variant(reshaped(shortcut=False), DoseGuide),
        "no static state": Variant(settings, NoStaticState),
        "no attention over time": Variant(settings, NoAttention),
        "neither": Variant(settings, Neither),
    }
    if shape.neighbours:
        outcomes = f"neighbours {'without' if shape.neighbour_outcomes else 'with'} their outcomes"
        found["no graph"] = Variant(reshaped(neighbours=0))
        found[outcomes] = Variant(reshaped(neighbour_outcomes=not shape.neighbour_outcomes))
        found["neighbours at the same elapsed time"] = Variant(settings, trainer=SameTime)
    if shape.shortcut:
        found["no shortcut"] = Variant(reshaped(shortcut=False))
    if settings.loss != "mse":
        found["MSE loss, as in the paper"] = Variant(replace(settings, loss="mse"))
    return found
