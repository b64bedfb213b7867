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
    def __init__(self, bundle: BundleContents) -> None:
        manifest = bundle.manifest
        self.identity, self.spec = bundle.identity, manifest.inputs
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
        return [
            found for at in range(0, len(batch), BATCH) for found in self._predict(batch[at : at + BATCH])
        ]

    def similar(self, inputs: Inputs) -> tuple[Neighbour, ...]:
        """Every neighbour that the score attends to, nearest first. An event lists only the first few."""
        verdict = self._verdicts([inputs], Steps([inputs], self.spec).run(self.members).embeddings)[0]
        return self._listed(verdict, self.settings.shape.neighbours)[0]

    @torch.inference_mode()
    def read(self, inputs: Inputs) -> ScoreInternals:
        """What the paper's figures are drawn from. Two operations' similarity is their embeddings' cosine."""
        network, scales = self.members[0].network, self.members[0].scales
        bins = sequence_features(scales.channels(whole_channels(inputs.bins, self.spec)[None]))
        static = flagged(scales.static(inputs.static[None, ~self._running]))
        embeddings, mass = network(torch.from_numpy(bins), torch.from_numpy(static))
        return ScoreInternals(
            embeddings[0, -1].numpy().copy(), (mass[0] / mass.sum()).numpy()[: len(inputs.bins)]
        )

    def add_nodes(self, nodes: Sequence[tuple[int, GraphNode]]) -> None:
        """A node that this bundle cannot have written is passed over, by every worker alike."""
        shape = len(self.members), self.settings.shape.hidden
        new: dict[int, GraphNode] = {}
        for offset, node in nodes:
            if (
                offset >= self._next_offset
                and node.operation_id not in self._operations
                and len(node.embedding) == shape[0] * shape[1] * EMBEDDING.itemsize
                and np.isfinite(np.frombuffer(node.embedding, EMBEDDING)).all()
            ):
                new[offset], self._operation_at[offset], self._next_offset = (
                    node,
                    node.operation_id,
                    offset + 1,
                )
                self._operations.add(node.operation_id)
        if new:
            embeddings = np.frombuffer(b"".join(node.embedding for node in new.values()), EMBEDDING)
            patients = [node.patient_id or node.operation_id for node in new.values()]
            for index, member in enumerate(self.members):
                own = embeddings.reshape(-1, *shape)[:, index]
                member.graph.add(np.array(list(new)), own, member.graph.owners_of(patients))

    def remove_nodes(self, offsets: Collection[int]) -> None:
        if held := self._operation_at.keys() & set(offsets):
            self._operations -= {self._operation_at.pop(offset) for offset in held}
            for member in self.members:
                member.graph.remove(held)

    def _predict(self, batch: Sequence[Inputs]) -> list[Prediction]:
        embeddings, shortcut, attention = Steps(batch, self.spec).run(self.members)
        verdicts = self._verdicts(batch, embeddings)
        log_odds = sum(verdict.log_odds for verdict in verdicts) / len(verdicts) + shortcut
        probabilities = self.calibration(log_odds, [max(len(inputs.bins), 1) for inputs in batch]).tolist()
        counts = (verdicts[0].rows != NONE).sum(1).tolist()
        similar = self._listed(verdicts[0], LISTED_NEIGHBOURS)
        return [
            Prediction(
                probabilities[index],
                attention=self._intervals(inputs, attention[index]),
                graph_version=inputs.graph_version,
                neighbours=counts[index],
                similar=similar[index],
                embedding=b"".join(part[index].astype(EMBEDDING).tobytes() for part in embeddings)
                if inputs.final and self.settings.shape.neighbours
                else None,
            )
            for index, inputs in enumerate(batch)
        ]

    def _verdicts(self, batch: Sequence[Inputs], embeddings: list[Floats]) -> list[MemberScores]:
        running = np.array([inputs.static for inputs in batch])[:, self._running]
        patients = [inputs.patient_id or inputs.operation_id for inputs in batch]
        versions = np.array([inputs.graph_version for inputs in batch])
        return [
            member.judge(part, running, patients, versions)
            for member, part in zip(self.members, embeddings, strict=True)
        ]

    def _listed(self, verdict: MemberScores, most: int) -> list[tuple[Neighbour, ...]]:
        graph, rows = self.members[0].graph, verdict.rows[:, :most]
        columns = rows, verdict.similarity[:, :most].round(DIGITS), graph.offsets[rows], graph.outcomes[rows]
        return [
            tuple(
                Neighbour(similarity, self._operation_at.get(offset), outcome > 0 if outcome else None)
                for row, similarity, offset, outcome in zip(*found, strict=True)
                if row != NONE
            )
            for found in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def _intervals(self, inputs: Inputs, shares: list[tuple[int, float]]) -> tuple[Interval, ...]:
        start, width = inputs.start, WINDOW * self.spec.bin_ms
        return tuple(
            Interval(begin := start + index * width, min(begin + width, inputs.at), round(share, DIGITS))
            for index, share in (shares if len(inputs.bins) else ())
        )


def load(bundle: BundleContents) -> DoseFormerModel:
    return DoseFormerModel(bundle)
