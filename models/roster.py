"""Which patients a bundle has learnt from, so that an evaluation can leave them out.

It holds short salted digests of keyed hashes. Without the site's key it names nobody, and the salt keeps two
bundles' lists from being joined.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import blake2b

FILE = "patients.v1.bin"

_SALT, _DIGEST = 16, 6  # among a million patients, one stranger in 280 million is taken for one of them


@dataclass(frozen=True)
class Roster:
    salt: bytes = b""
    digests: frozenset[bytes] = frozenset()

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> "Roster":
        """From a bundle's files. Ask it about `patient_id or operation_id`."""
        stored = files.get(FILE, b"")
        return cls(
            stored[:_SALT], frozenset(stored[i : i + _DIGEST] for i in range(_SALT, len(stored), _DIGEST))
        )

    def plus(self, patients: Iterable[str]) -> "Roster":
        names = sorted(set(patients))
        # The salt comes from the whole list, which nobody can guess, so that training is repeatable.
        salted = Roster(self.salt or blake2b("\0".join(names).encode(), digest_size=_SALT).digest())
        return Roster(salted.salt, self.digests | {salted._digest(name) for name in names})

    def files(self) -> dict[str, bytes]:
        return {FILE: self.salt + b"".join(sorted(self.digests))} if self.digests else {}

    def __contains__(self, patient: str) -> bool:
        return self._digest(patient) in self.digests

    def _digest(self, patient: str) -> bytes:
        return blake2b(patient.encode(), digest_size=_DIGEST, salt=self.salt).digest()
