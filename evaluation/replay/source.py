"""What a replay reads: the archive, and each bundle by its digest."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ...models.bundle import SHIPPED, Bundle
from ...models.model import GraphModel, Model
from ...storage.archive import Archive
from ...streams.engine import Engine, Setup


class MissingBundle(LookupError):
    """Its one argument is the digest."""


class ReplaySource:
    """It opens nothing until asked, and a copy sent to another process opens its own."""

    def __init__(self, url: str, bundles: Sequence[Bundle] = ()) -> None:
        self._url, self._given = url, tuple(bundles)
        self._models: dict[str, Model] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplaySource, (self._url, self._given)

    def reopened(self) -> "ReplaySource":
        """With the graph as it is now."""
        return ReplaySource(self._url, self._given)

    @cached_property
    def archive(self) -> Archive:
        return Archive.open(self._url)

    def model(self, digest: str) -> Model:
        if digest not in self._models:
            model = self._bundle(digest).model()
            if isinstance(model, GraphModel):
                model.add_nodes(self.archive.nodes(digest))
            self._models[digest] = model
        return self._models[digest]

    def engine(self, setup: Setup) -> Engine:
        live, shadows = ([self.model(digest) for digest in group] for group in (setup.models, setup.shadows))
        return Engine(live, shadows, setup.settings, setup.policy, setup.revision)

    def _bundle(self, digest: str) -> Bundle:
        for bundle in self._given:
            if bundle.digest == digest:
                return bundle
        for file in SHIPPED.glob("*/digest"):
            if file.read_text().strip() == digest:
                return Bundle.read(file.parent)
        if archived := self.archive.bundle(digest):
            return archived
        raise MissingBundle(digest)
