"""The `[doseformer]` table of a training configuration, and what a bundle keeps of it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ...schemas.record import InvalidInput
from ..model import MAX_GRAPH_NODES
from .network import Shape

Share = Annotated[float, Meta(ge=0, lt=1)]
Strength = Annotated[float, Meta(ge=0, le=100)]
PositiveCount = Annotated[int, Meta(ge=1)]


class DoseFormerSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The network's shape, and how it is trained and validated."""

    shape: Shape = Shape()
    folds: Annotated[int, Meta(ge=2, le=20)] = 5
    members: PositiveCount = 1
    """Networks to average. Each leaves out a fold of its own, which calibrates and validates."""
    loss: Literal["cross-entropy", "mse"] = "cross-entropy"
    last_share: Share = 0.2
    """The part of an operation's loss that its last prefix takes. The rest is spread over every prefix."""
    forecast: Strength = 0.3
    """The weight of a second task, foretelling the channels, which keeps the embedding from rote learning."""
    epochs: PositiveCount = 8
    batch: PositiveCount = 64
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 0.003
    weight_decay: Strength = 0.1
    dropout: Share = 0.1
    input_dropout: Share = 0.05
    """The chance that a channel or a factor is hidden from an operation in one epoch."""
    noise: Strength = 0.0
    """The spread of a random offset added to each channel and factor, in standard deviations."""
    cohort_nodes: Annotated[int, Meta(ge=1, le=MAX_GRAPH_NODES)] = MAX_GRAPH_NODES
    """The most training operations that the bundle keeps as nodes."""
    refit: Literal["recalibrate", "fine-tune"] = "recalibrate"
    """What `periop train --from` does."""

    def __post_init__(self) -> None:
        if self.members > self.folds:
            raise ValueError(f"{self.members} members need a fold each, but folds is {self.folds}")

    def updated(self, table: Mapping[str, Any]) -> "DoseFormerSettings":
        """These settings with the table's in their place. A wrong one raises `InvalidInput`."""
        try:
            return msgspec.convert({**msgspec.to_builtins(self), **table}, DoseFormerSettings)
        except msgspec.ValidationError as error:
            raise InvalidInput("bad-setting", f"[doseformer]: {error}") from error


def read_settings(table: Mapping[str, Any]) -> DoseFormerSettings:
    """The `[doseformer]` table over the defaults."""
    return DoseFormerSettings().updated(table)


class Stored(Struct, frozen=True, kw_only=True):
    """A manifest's `parameters`."""

    layout: Literal[1] = 1
    """The version of the features, the weight files and a node's embedding."""
    settings: DoseFormerSettings


def member_file(index: int) -> str:
    """The name, within a bundle, of the file with this member's weights, scales and graph."""
    return f"member-{index}.safetensors"
