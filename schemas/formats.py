"""The version of each thing that periop stores, and the one place where an older version is lifted.

A format starts at version 1, and each of its `upgrades` makes the next. An upgrade takes the content as plain
lists and dictionaries, and returns it as the next version would have held it. Add one whenever what is stored
changes, even if `unchanged` will do: an older periop must stop at what it would only half understand.

Two formats are lifted by their libraries instead. Avro resolves each contract's older `.avsc` files (see
`wire`), and Alembic runs the archive's migrations (see `storage.database`).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import msgpack

from .record import InvalidInput

T = TypeVar("T")
Upgrade = Callable[[Any], Any]


class UnknownFormat(InvalidInput):
    """Stored data that this periop cannot read. Going on would lose it, so the reader stops."""

    def __init__(self, message: str) -> None:
        super().__init__("unknown-schema", message)
        self.args = (message,)  # as pickle will pass them, from a replay's processes


@dataclass(frozen=True)
class StoredFormat:
    """One kind of stored thing, with the upgrades that lift each of its versions to the next."""

    title: str
    """What an error calls it."""
    upgrades: tuple[Upgrade, ...] = ()

    @property
    def version(self) -> int:
        """The version that this periop writes."""
        return len(self.upgrades) + 1

    def require(self, version: object, title: str | None = None) -> int:
        """Return the version, or raise `UnknownFormat` if it cannot be read. `title` names what has it."""
        if isinstance(version, int) and 1 <= version <= self.version:
            return version
        later = isinstance(version, int) and version > self.version
        cause = "from a later periop: upgrade this one" if later else "which no periop has written"
        raise UnknownFormat(f"{title or self.title} has format {version}, {cause}")

    def lifted(self, version: object, content: T, title: str | None = None) -> T:
        """Content of any known version, as the current one holds it."""
        for upgrade in self.upgrades[self.require(version, title) - 1 :]:
            content = upgrade(content)
        return content

    def pack(self, content: object) -> bytes:
        """The current version as one byte, then the content as MessagePack."""
        return bytes([self.version]) + msgpack.encode(content)

    def unpack(self, packed: bytes, decoder: "msgpack.Decoder[T]") -> T:
        """Read what `pack` wrote under any known version."""
        version = packed[0]
        body = packed[1:]
        if version != self.version:
            self.require(version)
            body = msgpack.encode(self.lifted(version, msgpack.decode(body)))
        return decoder.decode(body)


def unchanged(content: T) -> T:
    """The upgrade for a version that only adds fields with defaults, such as a new kind of HIS event."""
    return content


JOURNAL = StoredFormat("a journal entry")
UNMATCHED = StoredFormat("a record of the unmatched topic")
SNAPSHOT = StoredFormat("an operation's snapshot")
CHECKPOINT = StoredFormat("the matcher's checkpoint")
BUNDLE = StoredFormat("the bundle")
"""Its content is the manifest."""
EXPORT = StoredFormat("the export")
"""Its content is one operation's rows: an Arrow table for each of `journal`, `events` and `vitals`."""
