"""A bundle on disk: a JSON manifest, weight files and a digest of them all. Loading runs none of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..schemas.outputs import BundleCopy, Outcome, Provenance
from ..schemas.record import InvalidInput
from .inputs import InputSpec
from .model import Identity, Model

FORMAT = 1
SHIPPED = Path(__file__).parent / "shipped"

Method = Literal["doseformer", "gbdt"]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    outcome: Outcome
    method: Method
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
class Bundle:
    manifest: Manifest
    files: Mapping[str, bytes]
    manifest_json: bytes

    @classmethod
    def of(cls, manifest: Manifest, files: Mapping[str, bytes]) -> "Bundle":
        hashes = {name: sha256(content).hexdigest() for name, content in sorted(files.items())}
        manifest = msgspec.structs.replace(manifest, files=hashes)
        return cls(manifest, files, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")

    @classmethod
    def read(cls, path: Path | str) -> "Bundle":
        """Read a folder, or `shipped:NAME`, and check its version and digest."""
        shipped = {f"shipped:{file.parent.name}": file.parent for file in sorted(SHIPPED.glob("*/digest"))}
        if str(path).startswith("shipped:") and str(path) not in shipped:
            raise InvalidInput("bad-bundle", f"there is no {path}: choose {' or '.join(shipped)}")
        folder = shipped.get(str(path), Path(path))
        return cls._checked(folder, partial(_read, folder))

    @classmethod
    def from_copy(cls, copy: BundleCopy) -> "Bundle":
        return cls._checked(Path("archive", copy.digest), copy.files.__getitem__)

    @classmethod
    def _checked(cls, folder: Path, read: Callable[[str], bytes]) -> "Bundle":
        text = read("manifest.json")
        if sha256(text).hexdigest().encode() != read("digest").strip():
            raise InvalidInput("bad-bundle", f"{folder}/manifest.json does not match the bundle's digest")
        try:
            version = msgspec.json.decode(text, type=dict).get("format")
            if version != FORMAT:
                raise InvalidInput("bad-bundle", f"{folder} has format {version}; this periop reads {FORMAT}")
            manifest = msgspec.json.decode(text, type=Manifest)
        except msgspec.DecodeError as error:
            raise InvalidInput("bad-bundle", f"{folder}/manifest.json: {error}") from error
        files = {name: read(name) for name in manifest.files}
        for name, content in files.items():
            if sha256(content).hexdigest() != manifest.files[name]:
                raise InvalidInput("bad-bundle", f"{folder / name} does not match the bundle's digest")
        return cls(manifest, files, text)

    def copy(self) -> BundleCopy:
        digest = f"{self.digest}\n".encode()
        return BundleCopy(self.digest, {**self.files, "manifest.json": self.manifest_json, "digest": digest})

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.copy().files.items():
            (folder / name).write_bytes(content)

    @property
    def digest(self) -> str:
        return sha256(self.manifest_json).hexdigest()

    @property
    def identity(self) -> Identity:
        manifest = self.manifest
        return Identity(
            self.digest, manifest.outcome, manifest.method, manifest.provenance, manifest.threshold
        )

    def model(self) -> Model:
        # Imported here, so that a worker with only GBDT bundles never loads torch.
        if self.manifest.method == "gbdt":
            from .gbdt import GbdtModel

            return GbdtModel(self)
        from .doseformer import DoseFormerModel

        return DoseFormerModel(self)


def _read(folder: Path, name: str) -> bytes:
    file = folder / name
    if file.parent != folder or not file.is_file():
        raise InvalidInput("bad-bundle", f"{folder} is not a whole bundle: it has no file {name}")
    return file.read_bytes()
