"""A model, as the engine sees it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from ..schemas.outcomes import OutcomeName
from ..schemas.outputs import Contribution, GraphNode, Interval, Neighbour, Provenance
from .inputs import Inputs, InputSpec

MAX_GRAPH_NODES = 100_000
"""A graph version holds the training cohort and at most this many finished operations, the latest."""


class Identity(NamedTuple):
    """Which bundle a model came from, and what the engine needs of its manifest to publish a score."""

    digest: str
    outcome: OutcomeName
    method: str
    provenance: Provenance
    threshold: float


class Prediction(NamedTuple):
    """One score: a calibrated probability, and whatever the method can say to explain it."""

    probability: float
    factors: tuple[Contribution, ...] = ()
    attention: tuple[Interval, ...] = ()
    graph_version: int | None = None
    neighbours: int | None = None
    similar: tuple[Neighbour, ...] = ()
    embedding: bytes | None = None
    """For final inputs only: the operation as a node of the graph."""


class Model(Protocol):
    """What the engine needs of any method: its identity, the inputs that it wants, and its scores."""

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
        """Add this bundle's nodes, given in order with their offsets. Only an operation's first counts."""

    def remove_nodes(self, offsets: Collection[int]) -> None:
        """Take nodes out of every version: they were erased, or are too old for any open operation."""
