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
    channels: Scale
    static: Scale
    running: Scale


class MemberScores(NamedTuple):
    log_odds: Floats
    rows: Indices
    """[operations, neighbours] in the graph, nearest first, and NONE where there is no edge."""
    similarity: Floats


@dataclass
class Member:
    network: DoseFormer
    """In float64, so that the size of a batch cannot show in a rounded result."""
    scales: Scales
    graph: Graph

    @torch.inference_mode()
    def judge(
        self, embeddings: Floats, running: Floats, patients: Sequence[str], versions: Integers
    ) -> MemberScores:
        """From the encoder's embeddings [operations, F], through the graph, to the head."""
        network, graph, h = self.network, self.graph, torch.from_numpy(embeddings)
        rows, similarity = np.empty((len(h), 0), np.intp), np.empty((len(h), 0))
        if network.shape.neighbours:
            rows = graph.nearest(embeddings, graph.owners_of(patients), versions, network.shape.neighbours)
            nodes, outcomes = (
                torch.from_numpy(part[rows]).double() for part in (graph.embeddings, graph.outcomes)
            )
            near = Neighbours(nodes, outcomes, torch.from_numpy(rows != NONE)[:, None])
            cosines, weights = network.edges(h[:, None], near)
            h = network.attend(h[:, None], near, weights)[:, 0]
            rows, similarity = np.where(weights[:, 0].numpy() > 0, rows, NONE), cosines[:, 0].numpy()
        log_odds = network.log_odds(h, torch.from_numpy(flagged(self.scales.running(running))))
        return MemberScores(log_odds.numpy(), rows, similarity)

    def save(self) -> bytes:
        graph, cohort = self.graph, slice(self.graph.cohort_size)
        arrays = {
            f"network.{name}": value.float().numpy() for name, value in self.network.state_dict().items()
        }
        arrays |= {f"scale.{name}": np.stack(scale) for name, scale in self.scales._asdict().items()}
        arrays |= {f"graph.{name}": getattr(graph, name)[cohort] for name in _GRAPH}
        return safetensors.numpy.save(arrays | {"graph.salt": np.frombuffer(graph.salt, np.uint8)})

    @classmethod
    def load(cls, content: bytes, spec: InputSpec, shape: Shape) -> "Member":
        arrays = safetensors.numpy.load(content)
        network = DoseFormer(shape, *widths(spec)[1:]).double()
        network.load_state_dict(
            {name: torch.tensor(value) for name, value in _part(arrays, "network").items()}
        )
        network.freeze()
        scales = Scales(**{name: Scale(*value) for name, value in _part(arrays, "scale").items()})
        embeddings, owners, outcomes = (arrays[f"graph.{name}"] for name in _GRAPH)
        return cls(network, scales, Graph(embeddings, owners, outcomes, arrays["graph.salt"].tobytes()))


_GRAPH = ("embeddings", "owners", "outcomes")


def _part(arrays: Mapping[str, NDArray[Any]], part: str) -> dict[str, NDArray[Any]]:
    return {name.partition(".")[2]: value for name, value in arrays.items() if name.startswith(f"{part}.")}
