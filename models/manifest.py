"""What a bundle holds, as a method sees it: a manifest and the files that it vouches for."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Self

import msgspec

from ..schemas import formats
from ..schemas.outcomes import OutcomeName
from ..schemas.outputs import Provenance
from .inputs import InputSpec
from .model import Identity


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """A bundle's `manifest.json`: what the model predicts, from which inputs, and how it was trained."""

    format: int = formats.BUNDLE.version
    outcome: OutcomeName
    method: str
    provenance: Provenance
    trained_on: str
    """The data, with the credit that its publisher asks for."""
    inputs: InputSpec
    threshold: float
    calibration: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    label: dict[str, Any] = {}
    """How the outcome was defined, where that is settable."""
    validation: dict[str, Any] = {}
    files: dict[str, str] = {}
    """Each other file's SHA-256, so that the manifest's own covers the bundle."""


@dataclass(frozen=True)
class BundleContents:
    """A manifest and its files, in memory. `manifest_json` is the exact text that the digest is taken of."""

    manifest: Manifest
    files: Mapping[str, bytes]
    manifest_json: bytes

    @classmethod
    def of(cls, manifest: Manifest, files: Mapping[str, bytes]) -> Self:
        """Put the files' hashes into the manifest, which fixes the digest."""
        hashes = {name: sha256(content).hexdigest() for name, content in sorted(files.items())}
        manifest = msgspec.structs.replace(manifest, files=hashes)
        return cls(manifest, files, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")

    @property
    def digest(self) -> str:
        return sha256(self.manifest_json).hexdigest()

    @property
    def identity(self) -> Identity:
        manifest = self.manifest
        return Identity(
            self.digest, manifest.outcome, manifest.method, manifest.provenance, manifest.threshold
        )
