"""CONTRIBUTING.md's three recipes, followed on a copy of the source."""

import json
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.theatre import KEY

ROOT = Path(__file__).parents[1]
FROZEN = ROOT / "tests" / "released" / "24517a3"
PACKAGES = "app", "evaluation", "feeds", "models", "schemas", "storage", "streams"


class Copy:
    """The source in another folder, and commands that run it."""

    def __init__(self, folder):
        self.folder, self.source = folder, folder / "periop"
        for name in PACKAGES:
            shutil.copytree(ROOT / name, self.source / name)
        self.url = f"sqlite:///{folder}/archive.db"

    def insert(self, file, text, *, before):
        held = (self.source / file).read_text()
        assert held.count(before) == 1
        (self.source / file).write_text(held.replace(before, text + before))

    def python(self, *arguments):
        variables = {"PERIOP_PSEUDONYM_KEY": KEY.decode(), "PERIOP_DATABASE": self.url}
        variables["PYTHONPATH"] = os.pathsep.join([str(self.folder), str(ROOT / "tests")])
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.folder, env=os.environ | variables, text=True)

    def periop(self, *arguments):
        return json.loads(self.python("-m", "periop.app", *arguments, "--json"))

    def train_and_evaluate(self, outcome, method):
        sizes = "--operations", 80, "--minutes", 15, "--sample-period", 60
        other = f"sqlite:///{self.folder}/other.db"
        self.periop("simulate", *sizes, "--database", self.url)
        self.periop("simulate", *sizes, "--seed", 2, "--database", other)
        (self.folder / "quick.toml").write_text("min_events = 5\n[gbdt]\nmax_trees = 5\ngrid = []\n")
        self.periop(
            "train", "--outcome", outcome, "--method", method, "--config", "quick.toml", "--out", "made"
        )
        return self.periop("evaluate", "--model", "made", "--database", other, "--out", "report.html")


@pytest.fixture
def copy(tmp_path):
    return Copy(tmp_path)


USES_THE_KIND = """
from periop.schemas import his
from periop.streams.kafka.cluster import Cluster
from periop.streams.publisher import input_message
from support.ward import Ward, of_patient, step

ward = Ward().send(step("a", "IN_ROOM", 0), of_patient("a", his.Tourniquet(40), 50, "on"))
ward.send_messages([input_message(ward.cluster, of_patient("a", his.Tourniquet(-1), 60, "wrong"))])
print(ward.engine.operations["a"].chart("pain").facts, [letter.reason for letter in ward.letters])
"""


def test_a_kind_of_event_takes_three_files_and_its_contract(copy):
    body = 'class Tourniquet(Body, frozen=True):\n    """It was let down."""\n\n    minutes: float\n\n\n'
    copy.insert("schemas/his.py", body, before="class HisEvent(")
    copy.insert("schemas/his.py", "    tourniquet: Tourniquet | None = None\n", before="\n    @classmethod")
    row = """Kind(
        body=his.Tourniquet,
        check=lambda used: his.Tourniquet(within("minutes", used.minutes, 0, 600)),
        chart=lambda used: [Added("measure:tourniquet", used.minutes)],
        reach=Reach.UNDER_WAY,
    ),\n"""
    copy.insert("schemas/kinds.py", row, before=")\nKINDS")
    formats = copy.source / "schemas" / "formats.py"
    with formats.open("a") as file:
        for name in ("JOURNAL", "UNMATCHED", "SNAPSHOT", "CHECKPOINT", "EXPORT"):
            file.write(f"{name} = StoredFormat({name}.title, (*{name}.upgrades, unchanged))\n")
    assert copy.python("-m", "periop.schemas.avsc").startswith("wrote HisEvent.v")

    assert copy.python("-c", USES_THE_KIND) == "{'measure:tourniquet': 40.0} ['implausible']\n"

    # What was stored before the kind existed is lifted.
    (copy.folder / "archive.db").write_bytes(lzma.decompress((FROZEN / "archive.db.xz").read_bytes()))
    assert copy.periop("replay", "--verify")["verified"]
    assert (
        copy.periop("import", "csv", FROZEN / "csv", "--mapping", FROZEN / "csv" / "mapping.toml")[
            "unchanged"
        ]
        == 2
    )
    exports = sorted((FROZEN / "exports").iterdir())
    assert copy.periop("import", "export", *exports)["added"] == 8 * len(exports)


def test_an_outcome_takes_one_file(copy):
    row = """Outcome(
        name="near-bay",
        title="A near bay",
        definition=lambda _: "Recovery in one of the first bays",
        label=lambda history: history.timeline.location in ("PACU-1", "PACU-2", "PACU-3"),
        topic="surgical_risk",
        horizon=LEAVING_THEATRE,
        alerts=AT_ONCE,
    ),\n"""
    copy.insert("schemas/outcomes.py", row, before=")\nOUTCOMES")
    assert copy.train_and_evaluate("near-bay", "gbdt")["outcome"] == "near-bay"
    assert "Recovery in one of the first bays" in (copy.folder / "report.html").read_text()


BASE_RATE = """
import numpy as np
from ..cohort import Fitted, HeldOut
from ..model import Prediction

class load:
    def __init__(self, bundle):
        self.identity, self.spec = bundle.identity, bundle.manifest.inputs
        self.rate = bundle.manifest.parameters["rate"]

    def predict(self, batch):
        return [Prediction(self.rate) for _ in batch]

read_settings = dict

def fit(cohort, settings, *, seed, progress):
    rate = float(cohort.labels.mean())
    held_out = HeldOut("none", np.arange(len(cohort)), np.full(len(cohort), rate), 0.5)
    return Fitted({}, {"rate": rate}, {}, 0.5, held_out)
"""


def test_a_method_takes_one_file_besides_its_own_package(copy):
    package = copy.source / "models" / "base_rate"
    package.mkdir()
    (package / "__init__.py").write_text(BASE_RATE)
    (package / "figures.py").write_text("def charts(bundle, shown, shade):\n    return []\n")
    row = 'Method(name="base_rate", title="The base rate", reads_sequences=False),\n'
    copy.insert("models/methods.py", row, before=")\nMETHODS")
    report = copy.train_and_evaluate("pain", "base_rate")
    assert (report["bundles"][0]["method"], report["auroc"]) == ("base_rate", 0.5)
