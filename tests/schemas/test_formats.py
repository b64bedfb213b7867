"""Each stored format lifts its older versions, and stops at one that it does not know."""

import json
import pickle
import shutil
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest

from periop.feeds.export.reading import read_export
from periop.models.bundle import Bundle
from periop.schemas import formats, internal
from periop.schemas.formats import StoredFormat, UnknownFormat
from periop.schemas.journal import JournalEntry
from periop.schemas.record import NEVER, InvalidInput
from periop.schemas.unmatched import Unmatched
from periop.streams.engine.operation import Operation, Status
from periop.streams.matching import Matcher
from support.theatre import KEY

FROZEN = Path(__file__).parents[1] / "released" / "24517a3"
LATER = "has format 9, from a later periop: upgrade this one"


def test_each_older_version_goes_through_the_upgrades_after_it():
    upgrades = (lambda old: [*old, "from 1"]), formats.unchanged, (lambda old: [*old, "from 3"])
    decoder = msgspec.msgpack.Decoder(list[str])
    written = [StoredFormat("it", upgrades[:count]).pack([]) for count in range(4)]
    read = [StoredFormat("it", upgrades).unpack(packed, decoder) for packed in written]
    assert read == [["from 1", "from 3"], ["from 3"], ["from 3"], []]


@pytest.mark.parametrize("version", [0, 9])
@pytest.mark.parametrize(
    ("read", "written", "place"),
    [
        (lambda data: internal.decode(data, JournalEntry), internal.encode(JournalEntry("op", 1)), 3),
        (lambda data: internal.decode(data, Unmatched), internal.encode(Unmatched(1)), 3),
        (Operation.restore, Operation(Status("op")).snapshot(), 0),
        (Matcher.restore, Matcher().snapshot(), 0),
    ],
    ids=["journal", "unmatched", "snapshot", "checkpoint"],
)
def test_an_unknown_version_stops_the_reader(read, written, place, version):
    with pytest.raises(UnknownFormat, match=f"has format {version}, ") as stopped:
        read(written[:place] + bytes([version]) + written[place + 1 :])
    assert str(pickle.loads(pickle.dumps(stopped.value))) == str(stopped.value)


def with_manifest(source, folder, **changes):
    shutil.copytree(source, folder)
    manifest = json.dumps(json.loads((folder / "manifest.json").read_text()) | changes).encode()
    (folder / "manifest.json").write_bytes(manifest)
    (folder / "digest").write_text(sha256(manifest).hexdigest())
    return folder


def test_a_later_bundle_or_export_is_refused(tmp_path):
    with pytest.raises(UnknownFormat, match=LATER):
        Bundle.read(with_manifest(FROZEN / "bundles" / "gbdt", tmp_path / "bundle", format=9))
    with pytest.raises(UnknownFormat, match=LATER):
        next(
            read_export(with_manifest(FROZEN / "exports" / "csv", tmp_path / "export", format=9), KEY, NEVER)
        )


def test_an_unknown_method_is_not_taken_for_another(tmp_path):
    with pytest.raises(InvalidInput, match="no method 'blend', only doseformer, gbdt"):
        Bundle.read(with_manifest(FROZEN / "bundles" / "doseformer", tmp_path / "bundle", method="blend"))
