"""The commands and configurations in the manual's pages on training, replay and evaluation, as written."""

import json
import re
import shlex
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

from periop.app.cli import app
from periop.app.commands.flags.training_data import read_config
from periop.feeds.archiving import archive_recordings
from periop.feeds.simulator.suite import Suite
from periop.models.bundle import Bundle
from periop.models.methods import METHODS
from periop.schemas.his import Death
from periop.schemas.outputs import GraphNode
from periop.storage.archive import Archive
from periop.streams.engine import Engine
from periop.streams.kafka.wall_clock import wall_clock
from support.archives import store
from support.theatre import KEY

ROOT = Path(__file__).parents[2]
ASA = ("I", "II", "III", "IV-V")


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text().replace("\\\n", "")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def block(page, language, holding):
    (found,) = (text for text in blocks(page, language) if holding in text)
    return found


def run(script, database=None):
    """What each `periop` line printed."""
    env, printed = {"PERIOP_PSEUDONYM_KEY": KEY.decode(), "PERIOP_DATABASE": database}, []
    for line in re.findall(r"^periop (.*)", script, re.MULTILINE):
        result = CliRunner().invoke(app, shlex.split(line, comments=True), env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        printed.append(result.stdout)
    return printed


def write_audit(name, seed):
    random, lines = np.random.default_rng(seed), ["MRN,Date,Age,Hb,CHF,Priority,ASA class,Dyspnoea,Died"]
    for n in range(150):
        asa = random.integers(4)
        cells = (
            f"{seed}-{n}", f"2024-03-{1 + n % 28:02}", 20 + n % 70, 9 + n % 7 if n % 9 else "Not recorded",
            "yes" if n % 5 == 0 else "no", "Elective" if n % 4 else "Emergency", ASA[asa],
            ("none", "mild", "at rest")[n % 3], "yes" if random.random() < 0.05 + 0.2 * asa else "no",
        )  # fmt: skip
        lines.append(",".join(map(str, cells)))
    Path(name).write_text("\n".join(lines))


def with_death(recording):
    """The simulator's own deaths are too few to learn from in a small archive."""
    last = next(event for event in recording.events if event.pain)
    died = msgspec.structs.replace(last, event_id=f"{last.event_id}-death", pain=None, death=Death())
    return replace(recording, events=[*recording.events, died])


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """What it printed and its report. The tests run in its folder, with the files that the examples name."""
    with chdir(tmp_path_factory.mktemp("manual")):
        printed = run(block("training.md", "sh", "periop simulate"))
        Bundle.read("shipped:pain").write(Path("bundles/current"))
        Bundle.read("bundles/first").write(Path("bundles/new"))
        write_audit("audit.csv", 1)
        write_audit("cases.csv", 2)
        for name in ("audit.toml", "columns.toml"):
            Path(name).write_text(block("training.md", "toml", "[table]"))
        yield *printed, Path("report.html").read_text()


def test_the_first_run_gives_a_bundle_and_a_report(first_run):
    *_, trained, judged, page = first_run
    assert "trained on simulated data: 100 operations" in trained
    assert "in 60 operations" in judged and "These operations are simulated" in judged
    assert "far from the training cohort" not in judged
    assert "Inside the models" in page


def test_each_way_to_train_gives_a_bundle(first_run):
    url, now = "sqlite:///site.db", wall_clock()
    suite = Suite(90, seed=7, sample_period_s=60, minutes=30).finished(now)
    recordings = (with_death(recording) if n % 3 == 0 else recording for n, recording in enumerate(suite))
    archive_recordings(recordings, Archive.open(url, create=True), "simulator", KEY, now)
    run(block("training.md", "sh", "--from"), url)
    pain, death, local = (Bundle.read(f"bundles/{n}").manifest for n in ("pain", "death", "death-local"))
    assert (pain.method, pain.validation["trained_operations"]) == ("doseformer", 90)
    assert next(iter(death.parameters["importance"])) == "asa"
    assert local.parameters["from"] == Bundle.read("shipped:death-30d").digest


def test_each_way_to_evaluate_gives_figures(first_run):
    archived, table = run(block("evaluate.md", "sh", "--table"), "sqlite:///test.db")
    assert "in 60 operations" in archived and "the budget of 2 per theatre-day" in archived
    assert "in 150 operations" in table
    assert json.loads(Path("report.json").read_text())["auroc"] > 0.6


def test_each_way_to_replay_scores_the_operations(first_run):
    """All but --publish, which takes its time from the wall clock."""
    url = "sqlite:///test.db"
    archive, engine = Archive.open(url), Engine([Bundle.read("shipped:pain").model()])
    for journal in archive.journals([row.operation_id for row in archive.operations()[:5]]):
        store(archive, [], [e for e in engine.fold(journal) if not isinstance(e, GraphNode)])
    Path("stricter.toml").write_text("[outcomes.pain]\nthreshold = 0.99")
    verified, tried, stricter = run(re.sub(".*--publish.*", "", block("replay.md", "sh", "--verify")), url)
    assert verified.startswith("5 operations replayed") and " 0 mismatched" in verified
    assert tried.startswith("60 operations replayed") and " 0 alerts" not in tried
    assert " 0 alerts" in stricter and '"type":"RiskEvent"' in Path("events.jsonl").read_text()


def test_every_training_configuration_is_accepted(tmp_path):
    examples = (ROOT / f"examples/{name}.toml" for name in ("cares", "pain", "physionet2012", "vitaldb"))
    texts = [*blocks("training.md", "toml"), *map(Path.read_text, examples)]
    for text in texts:
        (file := tmp_path / "config.toml").write_text(text)
        config = read_config(file)
        for name, method in METHODS.items():
            method.check_settings(config.settings(name))
    assert len(texts) == 8
