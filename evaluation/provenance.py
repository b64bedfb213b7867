"""What a bundle was trained on. Any simulated data makes it simulated, whatever else is said or added."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..schemas.journal import Journalled
from ..schemas.outputs import Provenance

_SIMULATED_ID = re.compile(r"(?<![a-z])sim-?\d+-(patient-)?\d{4}")
_PUBLIC = {
    "vitaldb": "VitalDB (Lee et al., Scientific Data 9, 279, 2022; doi:10.13026/czw8-9p62; CC BY 4.0)",
    "physionet": "PhysioNet/Computing in Cardiology Challenge 2012 (Silva et al., Computing in "
    "Cardiology 39:245-248; ODC-By 1.0)",
}
_DESCRIPTIONS = {"simulator": "periop's simulator", "site": "the site's own records", **_PUBLIC}
_CAUTION = (Provenance.SIMULATED, Provenance.UNKNOWN, Provenance.SITE, Provenance.PUBLIC)
"""A mixture takes the first of these that it holds."""


class Origin(NamedTuple):
    """Where some data came from: its kind, and a description for people to read."""

    provenance: Provenance
    description: str

    def stated(self, provenance: str | None, description: str | None) -> "Origin":
        """This origin as a configuration describes it. Simulated data stays simulated."""
        if self.provenance is Provenance.SIMULATED:
            return self
        kind = Provenance(provenance.upper()) if provenance else self.provenance
        return Origin(kind, description or self.description)

    def after(self, earlier: "Origin") -> "Origin":
        """The origin of a bundle that was trained on `earlier`, and then fitted to this data."""
        provenance = min(self.provenance, earlier.provenance, key=_CAUTION.index)
        return Origin(provenance, f"{earlier.description}; then fitted to {self.description}")


def source_named(name: str) -> str:
    """The source that an id or a topic points to: the simulator, a public data set or the site.

    Ids count too, because what came through Kafka has only the input topic.
    """
    if name == "simulator" or _SIMULATED_ID.search(name):
        return "simulator"
    return next((source for source in _PUBLIC if name.startswith(source)), "site")


def source_of(journal: Sequence[Journalled]) -> str:
    """The source of one operation, from its id and its topics. Any sign of the simulator decides it."""
    topics = {part.topic for _, entry in journal for part in (entry.samples, *entry.facts) if part}
    sources = set(map(source_named, {journal[0].entry.operation_id, *topics}))
    return next((source for source in ("simulator", *_PUBLIC) if source in sources), "site")


def origin_of(sources: Counter[str]) -> Origin:
    """The origin of a cohort, from how many of its operations came from each source."""
    description = "; ".join(
        f"{count:,} operations from {_DESCRIPTIONS[source]}" for source, count in sorted(sources.items())
    )
    if "simulator" in sources:
        return Origin(Provenance.SIMULATED, description)
    return Origin(Provenance.SITE if "site" in sources else Provenance.PUBLIC, description)
