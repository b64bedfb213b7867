"""A model, as the engine sees it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from ..schemas.outcomes import OutcomeName
from ..schemas.outputs import Contribution, GraphNode, Interval, Neighbour, Provenance
from .inputs import Inputs, InputSpec

MAX_GRAPH_NODES = 100_000
"""A graph version holds the training cohort and at most this many finished operations, the latest."""


class Identity(NamedTuple):
    digest: str
    outcome: OutcomeName
    method: str
    provenance: Provenance
    threshold: float


class Prediction(NamedTuple):
    probability: float
    factors: tuple[Contribution, ...] = ()
    attention: tuple[Interval, ...] = ()
    graph_version: int | None = None
    neighbours: int | None = None
    similar: tuple[Neighbour, ...] = ()
    embedding: bytes | None = None
    """For final inputs only: the operation as a node of the graph."""


class Model(Protocol):
    @property
    def identity(self) -> Identity: ...

    @property
    def spec(self) -> InputSpec: ...

    def predict(self, batch: Sequence[Inputs]) -> list[Prediction]:
        """Score a batch, in which one operation may appear several times, in order.

        Each result depends on its own inputs alone. Compute in float64 and round what is reported, so that
        the company an operation keeps in a batch cannot show in its events.
        """


@runtime_checkable
class GraphModel(Model, Protocol):
    """A model whose graph grows. It scores each input against that input's `graph_version`."""

    def add_nodes(self, nodes: Sequence[tuple[int, GraphNode]]) -> None:
        """This bundle's nodes with their offsets, in order. Only an operation's first node counts."""

    def remove_nodes(self, offsets: Collection[int]) -> None:
        """Take nodes out of every version: they were erased, or are too old for any open operation."""
