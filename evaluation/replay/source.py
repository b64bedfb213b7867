"""What a replay reads: the archive, and each bundle by its digest."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ...models.bundle import SHIPPED, Bundle
from ...models.model import GraphModel, Model
from ...storage.archive import Archive
from ...streams.engine import Engine, Setup


class MissingBundle(LookupError):
    """A bundle is neither given, shipped nor archived. The one argument is its digest."""


class ReplaySource:
    """The archive, and the models that a replay runs.

    It opens nothing until asked, and a copy sent to another process opens its own.
    """

    def __init__(self, url: str, bundles: Sequence[Bundle] = ()) -> None:
        self._url = url
        self._given = tuple(bundles)
        self._models: dict[str, Model] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplaySource, (self._url, self._given)

    def reopened(self) -> "ReplaySource":
        """A fresh source, whose models will have the graph as it is now."""
        return ReplaySource(self._url, self._given)

    @cached_property
    def archive(self) -> Archive:
        return Archive.open(self._url)

    def model(self, digest: str) -> Model:
        """A bundle's model, loaded once. A model with a graph gets the nodes that are archived for it."""
        if digest not in self._models:
            model = self._bundle(digest).model()
            if isinstance(model, GraphModel):
                model.add_nodes(self.archive.nodes(digest))
            self._models[digest] = model
        return self._models[digest]

    def engine(self, setup: Setup) -> Engine:
        """A new engine, with no operations yet, that scores as `setup` says."""
        live = [self.model(digest) for digest in setup.models]
        shadows = [self.model(digest) for digest in setup.shadows]
        return Engine(live, shadows, settings=setup.settings, policy=setup.policy, revision=setup.revision)

    def _bundle(self, digest: str) -> Bundle:
        """Find a bundle among those given, then those shipped, and then in the archive."""
        for bundle in self._given:
            if bundle.digest == digest:
                return bundle
        for file in SHIPPED.glob("*/digest"):
            if file.read_text().strip() == digest:
                return Bundle.read(file.parent)
        archived = self.archive.bundle(digest)
        if archived:
            return archived
        raise MissingBundle(digest)
