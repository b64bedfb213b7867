"""Which patients a bundle has learnt from, so that an evaluation can leave them out.

It holds short salted digests of keyed hashes. Without the site's key it names nobody, and the salt keeps two
bundles' lists from being joined.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import blake2b

FILE = "patients.v1.bin"

_SALT_BYTES = 16
_DIGEST_BYTES = 6  # among a million patients, one stranger in 280 million is taken for one of them


@dataclass(frozen=True)
class Roster:
    """A set of patients that answers `in`, but cannot list them. Ask about `patient_id or operation_id`."""

    salt: bytes = b""
    digests: frozenset[bytes] = frozenset()

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> "Roster":
        """Read the roster among a bundle's files. It is empty if the bundle has none."""
        stored = files.get(FILE, b"")
        starts = range(_SALT_BYTES, len(stored), _DIGEST_BYTES)
        return cls(stored[:_SALT_BYTES], frozenset(stored[at : at + _DIGEST_BYTES] for at in starts))

    def plus(self, patients: Iterable[str]) -> "Roster":
        """The roster with these patients added. It keeps its salt, if it has one."""
        names = sorted(set(patients))
        # The salt comes from the whole list, which nobody can guess, so that training is repeatable.
        salted = Roster(self.salt or blake2b("\0".join(names).encode(), digest_size=_SALT_BYTES).digest())
        return Roster(salted.salt, self.digests | {salted._digest(name) for name in names})

    def files(self) -> dict[str, bytes]:
        """The file to put in a bundle, by name. An empty roster has none."""
        return {FILE: self.salt + b"".join(sorted(self.digests))} if self.digests else {}

    def __contains__(self, patient: str) -> bool:
        return self._digest(patient) in self.digests

    def _digest(self, patient: str) -> bytes:
        return blake2b(patient.encode(), digest_size=_DIGEST_BYTES, salt=self.salt).digest()
