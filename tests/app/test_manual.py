"""The examples in the pages for those who wire feeds and operate periop, run as they are written."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import trustme

from periop.app.settings import Settings, read_toml
from periop.feeds.importers.hospital import Mapping
from periop.schemas import wire
from periop.schemas.checks import checked
from periop.schemas.his import HisEvent
from periop.schemas.vitals import VitalsSample
from periop.storage.archive import Archive
from periop.streams.kafka.wall_clock import wall_clock
from support.services.workers import command, environment, read_topic
from support.theatre import KEY

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)


def lines(page, starting):
    """The arguments of each command that starts so."""
    found = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in found if " ".join(words).startswith(f"periop {starting}")]


@pytest.fixture
def periop(cluster, tmp_path, monkeypatch):
    """In a folder like a checkout, with the example's tables imported."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def run(arguments):
        status, output = command(cluster, "sqlite:///archive.db", *arguments, typed="y\n")
        assert status == 0, output
        return output

    assert run(*lines("import-export", "import csv")).startswith("2 operations archived")
    return run


def test_an_export_is_made_and_imported_again(periop):
    assert periop(*lines("import-export", "export shared")).startswith("2 operations written to shared")
    (again,) = lines("import-export", "import export")
    assert periop([word.replace("FOLDER", "shared") for word in again]).startswith("2 operations archived")


def test_dead_letters_erasure_and_retention(periop):
    assert list(map(periop, lines("operating", "dead-letters"))) == [
        "no dead letters\n",
        "",
        "sent 0 again\n",
    ]
    ours = {"1234567": "004417", "OP-2291": "T-1002"}
    said = [periop([ours.get(word, word) for word in words]) for words in lines("privacy", "")]
    counts = [re.search(r"(would remove|removed) (\d) operations", text).groups() for text in said]
    assert counts == [("would remove", "1"), *[("removed", "1")] * 2, ("would remove", "0"), ("removed", "0")]
    assert Archive.open("sqlite:///archive.db").operations() == []


def test_the_simulator_s_commands(periop):
    sooner = "--operations", "1", "--speed", "max", "--sample-period", "60"
    said = [periop([*words, *sooner]) for words in lines("simulator", "simulate")]
    assert [text.split()[2] for text in said] == ["published", "published", "archived,"]


def test_the_simulator_s_true_risk(capsys):
    (example,) = blocks("simulator", "python")
    exec(example.replace("10_000", "200"), {})
    assert list(map(float, capsys.readouterr().out.split())) == pytest.approx([0.35, 0.887], abs=0.07)


def test_the_producer_sends_inputs_that_pass_the_checks(cluster, monkeypatch):
    monkeypatch.setattr("os.environ", environment(cluster))
    exec(*blocks("kafka", "python"), {})
    (fact,), (sample,) = (read_topic(cluster, topic) for topic in (cluster.topics.his, cluster.topics.vitals))
    entry = checked(wire.decode(fact.value, HisEvent), wall_clock(), KEY)
    assert entry.milestone.location == wire.decode(sample.value, VitalsSample).location == "OR-3"


def test_the_settings_files(tmp_path, monkeypatch):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")

    def load(text):
        (tmp_path / "periop.toml").write_text(text.replace("/etc/periop", str(tmp_path)))
        return Settings.load(tmp_path / "periop.toml")

    names, registry, security = blocks("kafka", "toml")
    topics = load(names).cluster().topics
    assert (topics.vitals, topics.his) == ("devices.or.vitals", "theatres.his")
    assert load(registry).registry.url == tomllib.loads(registry)["registry"]["url"]
    monkeypatch.setenv("PERIOP_KAFKA__PASSWORD", "secret")
    assert load(security).cluster().client_options()["security_protocol"] == "SASL_SSL"


def test_the_mapping(tmp_path):
    (tmp_path / "mapping.toml").write_text(*blocks("import-export", "toml"))
    assert read_toml(tmp_path / "mapping.toml", Mapping).cases.columns["in_room"] == ("Date", "Time in")
