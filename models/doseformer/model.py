"""A DoseFormer bundle, as the engine runs it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError

from ...schemas.outputs import GraphNode, Interval, Neighbour
from ...schemas.record import InvalidInput
from ..calibration import Calibration
from ..inputs import Floats, Inputs
from ..manifest import BundleContents
from ..model import Prediction
from .features import flagged, running_factors, sequence_features, whole_channels
from .graph import EMBEDDING, NONE
from .member import Member, MemberScores
from .network import WINDOW
from .settings import Stored, member_file
from .stepping import Steps

BATCH = 1_024
"""Inputs scored at once. More only takes more memory."""
LISTED_NEIGHBOURS = 3
DIGITS = 4


class ScoreInternals(NamedTuple):
    """The inside of one score, from the whole-sequence pass of the bundle's first network."""

    embedding: Floats
    """[hidden]"""
    attention: Floats
    """[bins], summing to 1."""


class DoseFormerModel:
    """Scores operations with a bundle's members, and keeps their graphs up to date.

    The probability comes from the members' mean log-odds. Attention and neighbours are the first member's.
    """

    def __init__(self, bundle: BundleContents) -> None:
        manifest = bundle.manifest
        self.identity = bundle.identity
        self.spec = manifest.inputs
        try:
            stored = msgspec.convert(manifest.parameters, Stored)
            self.calibration = Calibration.of(manifest.calibration)
            files = [bundle.files[member_file(index)] for index in range(stored.settings.members)]
            self.members = [Member.load(content, self.spec, stored.settings.shape) for content in files]
        except (msgspec.ValidationError, SafetensorError, KeyError, RuntimeError) as error:
            raise InvalidInput(
                "bad-bundle", f"this is not a DoseFormer that periop can run: {error}"
            ) from error
        self.settings = stored.settings
        self._running = np.array(running_factors(self.spec), bool)
        self._operation_at: dict[int, str] = {}
        self._operations: set[str] = set()
        self._next_offset = 0

    def predict(self, batch: Sequence[Inputs]) -> list[Prediction]:
        """Each input's calibrated probability, with the intervals and the neighbours that it attended to."""
        predictions: list[Prediction] = []
        for at in range(0, len(batch), BATCH):
            predictions += self._predict(batch[at : at + BATCH])
        return predictions

    def similar(self, inputs: Inputs) -> tuple[Neighbour, ...]:
        """Every neighbour that the score attends to, nearest first. An event lists only the first few."""
        encoded = Steps([inputs], self.spec).run(self.members)
        scores = self._member_scores([inputs], encoded.embeddings)
        return self._neighbours(scores[0], self.settings.shape.neighbours)[0]

    @torch.inference_mode()
    def read(self, inputs: Inputs) -> ScoreInternals:
        """The embedding and the attention behind a score, which the paper's figures are drawn from.

        Two operations' similarity is their embeddings' cosine.
        """
        network = self.members[0].network
        scales = self.members[0].scales
        bins = sequence_features(scales.channels(whole_channels(inputs.bins, self.spec)[None]))
        static = flagged(scales.static(inputs.static[None, ~self._running]))
        embeddings, mass = network(torch.from_numpy(bins), torch.from_numpy(static))
        attention = (mass[0] / mass.sum()).numpy()[: len(inputs.bins)]
        return ScoreInternals(embeddings[0, -1].numpy().copy(), attention)

    def add_nodes(self, nodes: Sequence[tuple[int, GraphNode]]) -> None:
        """Add finished operations to every member's graph, each operation once.

        A node that this bundle cannot have written is passed over, by every worker alike.
        """
        members = len(self.members)
        hidden = self.settings.shape.hidden
        embedding_bytes = members * hidden * EMBEDDING.itemsize
        new: dict[int, GraphNode] = {}
        for offset, node in nodes:
            already_seen = offset < self._next_offset or node.operation_id in self._operations
            if already_seen or len(node.embedding) != embedding_bytes:
                continue
            if not np.isfinite(np.frombuffer(node.embedding, EMBEDDING)).all():
                continue
            new[offset] = node
            self._operation_at[offset] = node.operation_id
            self._next_offset = offset + 1
            self._operations.add(node.operation_id)
        if not new:
            return
        joined = b"".join(node.embedding for node in new.values())
        embeddings = np.frombuffer(joined, EMBEDDING).reshape(-1, members, hidden)
        patients = [node.patient_id or node.operation_id for node in new.values()]
        for index, member in enumerate(self.members):
            member.graph.add(np.array(list(new)), embeddings[:, index], member.graph.owners_of(patients))

    def remove_nodes(self, offsets: Collection[int]) -> None:
        """Take the nodes at these offsets out of every member's graph, passing over any that it lacks."""
        held = self._operation_at.keys() & set(offsets)
        if held:
            self._operations -= {self._operation_at.pop(offset) for offset in held}
            for member in self.members:
                member.graph.remove(held)

    def _predict(self, batch: Sequence[Inputs]) -> list[Prediction]:
        embeddings, shortcut, attention = Steps(batch, self.spec).run(self.members)
        scores = self._member_scores(batch, embeddings)
        log_odds = sum(of_member.log_odds for of_member in scores) / len(scores) + shortcut
        stages = [max(len(inputs.bins), 1) for inputs in batch]
        probabilities = self.calibration(log_odds, stages).tolist()
        counts = (scores[0].rows != NONE).sum(1).tolist()
        similar = self._neighbours(scores[0], LISTED_NEIGHBOURS)
        has_graph = self.settings.shape.neighbours > 0
        return [
            Prediction(
                probabilities[index],
                attention=self._intervals(inputs, attention[index]),
                graph_version=inputs.graph_version,
                neighbours=counts[index],
                similar=similar[index],
                embedding=_node_embedding(embeddings, index) if inputs.final and has_graph else None,
            )
            for index, inputs in enumerate(batch)
        ]

    def _member_scores(self, batch: Sequence[Inputs], embeddings: list[Floats]) -> list[MemberScores]:
        running = np.array([inputs.static for inputs in batch])[:, self._running]
        patients = [inputs.patient_id or inputs.operation_id for inputs in batch]
        versions = np.array([inputs.graph_version for inputs in batch])
        return [
            member.score(part, running, patients, versions)
            for member, part in zip(self.members, embeddings, strict=True)
        ]

    def _neighbours(self, scores: MemberScores, most: int) -> list[tuple[Neighbour, ...]]:
        """For each input, up to `most` of the first member's neighbours, as an event lists them."""
        graph = self.members[0].graph
        rows = scores.rows[:, :most]
        by_input = zip(
            rows.tolist(),
            scores.similarity[:, :most].round(DIGITS).tolist(),
            graph.offsets[rows].tolist(),
            graph.outcomes[rows].tolist(),
            strict=True,
        )
        return [
            tuple(
                Neighbour(similarity, self._operation_at.get(offset), outcome > 0 if outcome else None)
                for row, similarity, offset, outcome in zip(*columns, strict=True)
                if row != NONE
            )
            for columns in by_input
        ]

    def _intervals(self, inputs: Inputs, shares: list[tuple[int, float]]) -> tuple[Interval, ...]:
        """The leading intervals as spans of time. There are none before the first bin."""
        if not len(inputs.bins):
            return ()
        width = WINDOW * self.spec.bin_ms
        intervals = []
        for index, share in shares:
            begin = inputs.start + index * width
            intervals.append(Interval(begin, min(begin + width, inputs.at), round(share, DIGITS)))
        return tuple(intervals)


def _node_embedding(embeddings: list[Floats], index: int) -> bytes:
    """One input's embedding from each member, joined as a `GraphNode` carries them."""
    return b"".join(part[index].astype(EMBEDDING).tobytes() for part in embeddings)


def load(bundle: BundleContents) -> DoseFormerModel:
    """The bundle's model, ready to score. Weights that do not fit its manifest raise `InvalidInput`."""
    return DoseFormerModel(bundle)
