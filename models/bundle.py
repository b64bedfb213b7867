"""A bundle on disk: a JSON manifest, weight files and a digest of them all. Loading runs none of it."""

from collections.abc import Callable
from functools import partial
from hashlib import sha256
from pathlib import Path

import msgspec

from ..schemas import formats
from ..schemas.outputs import BundleCopy
from ..schemas.record import InvalidInput
from .manifest import BundleContents, Manifest
from .methods import method_named
from .model import Model

SHIPPED = Path(__file__).parent / "shipped"


class Bundle(BundleContents):
    """A trained model as it is stored and shipped. `model` makes it ready to score."""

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
        """Read the archive's copy of a bundle, with the same checks as for a folder."""
        return cls._checked(Path("archive", copy.digest), copy.files.__getitem__)

    @classmethod
    def _checked(cls, folder: Path, read: Callable[[str], bytes]) -> "Bundle":
        """Read the files with `read`, and refuse any that fails its hash. Messages name `folder`."""
        text = read("manifest.json")
        if sha256(text).hexdigest().encode() != read("digest").strip():
            raise InvalidInput("bad-bundle", f"{folder}/manifest.json does not match the bundle's digest")
        try:
            stored = msgspec.json.decode(text, type=dict)
            lifted = formats.BUNDLE.lifted(stored.get("format"), stored, str(folder))
            manifest = msgspec.convert(lifted, Manifest)
        except msgspec.DecodeError as error:
            raise InvalidInput("bad-bundle", f"{folder}/manifest.json: {error}") from error
        method_named(manifest.method)  # refuses a method that this periop lacks
        files = {name: read(name) for name in manifest.files}
        for name, content in files.items():
            if sha256(content).hexdigest() != manifest.files[name]:
                raise InvalidInput("bad-bundle", f"{folder / name} does not match the bundle's digest")
        return cls(manifest, files, text)

    def copy(self) -> BundleCopy:
        """Every file, the manifest and the digest among them, as one record for the archive."""
        digest = f"{self.digest}\n".encode()
        return BundleCopy(self.digest, {**self.files, "manifest.json": self.manifest_json, "digest": digest})

    def write(self, folder: Path) -> None:
        """Store the bundle as a folder that `read` accepts."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.copy().files.items():
            (folder / name).write_bytes(content)

    def model(self) -> Model:
        """Load the weights with the bundle's method."""
        return method_named(self.manifest.method).load(self)


def _read(folder: Path, name: str) -> bytes:
    """One file of a bundle. A name that leads out of the folder counts as missing."""
    file = folder / name
    if file.parent != folder or not file.is_file():
        raise InvalidInput("bad-bundle", f"{folder} is not a whole bundle: it has no file {name}")
    return file.read_bytes()
