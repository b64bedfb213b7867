"""One trained network with its scales and its graph. A bundle averages the log-odds of one or more."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray

from ..cohort import Indices
from ..inputs import Floats, InputSpec
from .features import Scale, flagged, widths
from .graph import NONE, Graph, Integers
from .network import DoseFormer, Neighbours, Shape


class Scales(NamedTuple):
    """A member's scale for each kind of input, fitted on its own training cases."""

    channels: Scale
    static: Scale
    running: Scale


class MemberScores(NamedTuple):
    """One member's log-odds for a batch, with the neighbours that went into them."""

    log_odds: Floats
    rows: Indices
    """[operations, neighbours] in the graph, nearest first, and NONE where there is no edge."""
    similarity: Floats


@dataclass
class Member:
    """A network with what it needs to score: the scales of its inputs, and the graph of its embeddings."""

    network: DoseFormer
    """In float64, so that the size of a batch cannot show in a rounded result."""
    scales: Scales
    graph: Graph

    @torch.inference_mode()
    def score(
        self, embeddings: Floats, running: Floats, patients: Sequence[str], versions: Integers
    ) -> MemberScores:
        """Take the encoder's embeddings [operations, F] through the graph and the head."""
        network = self.network
        graph = self.graph
        h = torch.from_numpy(embeddings)
        if network.shape.neighbours:
            rows = graph.nearest(embeddings, graph.owners_of(patients), versions, network.shape.neighbours)
            near = Neighbours(
                torch.from_numpy(graph.embeddings[rows]).double(),
                torch.from_numpy(graph.outcomes[rows]).double(),
                torch.from_numpy(rows != NONE)[:, None],
            )
            cosines, weights = network.edges(h[:, None], near)
            h = network.attend(h[:, None], near, weights)[:, 0]
            rows = np.where(weights[:, 0].numpy() > 0, rows, NONE)
            similarity = cosines[:, 0].numpy()
        else:
            rows = np.empty((len(h), 0), np.intp)
            similarity = np.empty((len(h), 0))
        log_odds = network.log_odds(h, torch.from_numpy(flagged(self.scales.running(running))))
        return MemberScores(log_odds.numpy(), rows, similarity)

    def save(self) -> bytes:
        """The member as a safetensors file. Of the graph, it holds the training cohort alone."""
        graph = self.graph
        arrays = {
            f"network.{name}": value.float().numpy() for name, value in self.network.state_dict().items()
        }
        arrays |= {f"scale.{name}": np.stack(scale) for name, scale in self.scales._asdict().items()}
        arrays |= {f"graph.{name}": getattr(graph, name)[: graph.cohort_size] for name in _GRAPH}
        arrays["graph.salt"] = np.frombuffer(graph.salt, np.uint8)
        return safetensors.numpy.save(arrays)

    @classmethod
    def load(cls, content: bytes, spec: InputSpec, shape: Shape) -> "Member":
        """Read what `save` wrote, with the network frozen for scoring."""
        arrays = safetensors.numpy.load(content)
        width = widths(spec)
        network = DoseFormer(shape, width.dynamic, width.static, width.running).double()
        network.load_state_dict(
            {name: torch.tensor(value) for name, value in _part(arrays, "network").items()}
        )
        network.freeze()
        scales = Scales(**{name: Scale(*value) for name, value in _part(arrays, "scale").items()})
        embeddings, owners, outcomes = (arrays[f"graph.{name}"] for name in _GRAPH)
        return cls(network, scales, Graph(embeddings, owners, outcomes, arrays["graph.salt"].tobytes()))


_GRAPH = ("embeddings", "owners", "outcomes")


def _part(arrays: Mapping[str, NDArray[Any]], part: str) -> dict[str, NDArray[Any]]:
    """The arrays whose names begin with `part` and a dot, under the rest of their names."""
    return {name.partition(".")[2]: value for name, value in arrays.items() if name.startswith(f"{part}.")}
