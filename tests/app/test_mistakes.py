"""What people type by mistake, or in another habit, is understood or named."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.testing import CliRunner

from periop.app.cli import app
from periop.app.commands.flags.selection import select
from periop.app.settings import Settings
from periop.feeds.hl7.message import split_messages
from periop.models.bundle import Bundle
from periop.schemas.dead_letters import DeadLetter
from periop.schemas.record import InvalidInput, as_datetime
from periop.storage import tables
from periop.storage.archive import Archive
from support.archives import store
from support.hospital import heart_rate, listener, oru
from support.services.workers import command
from support.theatre import KEY, T0, facts, numbered, step


def periop(*arguments):
    return CliRunner().invoke(app, list(arguments), env={"PERIOP_PSEUDONYM_KEY": KEY.decode()})


def test_the_version_and_short_help():
    assert periop("--version").stdout == f"periop {version('periop')}\n"
    assert periop("hl7", "parse", "-h").stdout == periop("hl7", "parse", "--help").stdout


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("PLAINTEXT://a.example:9092, kafka://b_1:9093", "a.example:9092,b_1:9093"),
        ("[::1]:9092",) * 2,
        ("a",) * 2,
    ],
)
def test_a_broker_as_other_tools_write_it(typed, meant):
    assert Settings.load(broker=typed).cluster().broker == meant


@pytest.mark.parametrize(
    "typed", ["a:abc", "a:90920", "SASL_SSL://a:9093", "me:secret@a:9092", "a:1 b:2", "a..b", ""]
)
def test_a_broker_that_is_no_address(typed):
    with pytest.raises(InvalidInput, match="host:port") as refusal:
        Settings.load(broker=typed).cluster()
    assert "secret" not in str(refusal.value)


def test_an_empty_variable_is_not_set(monkeypatch, tmp_path):
    for name in ("BROKER", "PREFIX", "KAFKA__USERNAME", "REGISTRY__URL"):
        monkeypatch.setenv(f"PERIOP_{name}", "")
    (tmp_path / "s.toml").write_text('broker = "a:1"')
    cluster = Settings.load(tmp_path / "s.toml").cluster()
    assert (cluster.broker, cluster.prefix, cluster.tls) == ("a:1", "periop", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('brokers = "a:1"', "there is no brokers$"),
        ('[kafka]\nbroker = "a:1"', "broker goes above the file's first"),
        ('[kafka]\nusername = "me"', "kafka: username and password go together"),
        ('prefix = ""', "prefix: .* at least 1 character"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        Settings.load(tmp_path / "s.toml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("watch", "--group", "", "--from-start"), "it needs a name"),
        (("simulate", "--start", "2999-01-01"), "in the future"),
        (("export", "out", "--since", "02/03/2026"), "as 2026-03-02"),
        (("hl7", "listen", "--metrics-port", "94640"), "65535"),
        (("hl7", "listen", "--host", "a..b"), "--host 'a..b' is no address"),
    ],
)
def test_a_wrong_flag_is_named(monkeypatch, arguments, message):
    monkeypatch.setattr(
        "periop.app.service.logs.log_as_json", lambda: None
    )  # it would take over pytest's logging
    result = periop(*arguments)
    assert result.exit_code
    assert message in f"{result.stderr} {result.exception}"


@pytest.mark.parametrize("start", ["2024-06-03T07:00", "2024-06-03 08:00+01:00", "2024-06-03T07:00:00Z"])
def test_the_simulator_s_start_keeps_its_offset(tmp_path, start):
    url = f"sqlite:///{tmp_path}/a.db"
    assert periop("simulate", "--operations", "1", "--start", start, "--database", url).exit_code == 0
    (row,) = Archive.open(url).operations()
    assert f"{as_datetime(row.began_at):%F %R}" == "2024-06-03 07:00"


def holding(folder, *letters):
    with Archive.open(url := f"sqlite:///{folder}/a.db", create=True).engine.begin() as connection:
        connection.execute(tables.dead_letters.insert(), [letter._asdict() for letter in letters])
    return url


def test_a_mistyped_filter_does_not_pass_for_no_dead_letters(tmp_path):
    url = holding(tmp_path, DeadLetter("periop.his", 0, 7, T0, "not-avro", "", b"", b"x"))
    missed, found = (
        periop("dead-letters", "list", "--json", "--topic", topic, "--database", url)
        for topic in ("his", "periop.his")
    )
    assert (json.loads(missed.stdout)["total"], json.loads(found.stdout)["total"]) == (0, 1)
    assert (missed.stderr, found.stderr) == (
        "periop: none fits these flags, of 1 dead letters: 1 not-avro\n",
        "",
    )


def test_refused_hl7_comes_out_as_the_messages_that_went_in(tmp_path):
    sent = [oru(heart_rate(), patient=f"PID|||P{n}").rstrip() for n in range(2)] + [heart_rate().encode()]
    letters = [DeadLetter("mllp", 0, n, T0 + n, "any", "", b"", value) for n, value in enumerate(sent)]
    raw = periop(
        "dead-letters", "list", "--topic", "mllp", "--raw", "--database", holding(tmp_path, *letters)
    )
    assert list(split_messages(raw.stdout_bytes)) == sent


def test_sending_an_empty_file_fails(cluster, tmp_path):
    (tmp_path / "empty.hl7").touch()
    with listener(cluster) as served:
        result = periop("hl7", "send", str(tmp_path / "empty.hl7"), "--port", str(served.port))
    assert (result.exit_code, result.stdout) == (1, f"{tmp_path}/empty.hl7 holds no message\n")


@pytest.mark.parametrize(
    ("rule", "level", "detail"),
    [
        ("[outcomes.death-30d]\nthreshold = 0.05", "ok", "death-30d: raised at 0.05, escalated at 0.173913"),
        ("[outcomes.death-30d]\nclear_below = 0.6", "fault", "clear_below <= threshold"),
        ("[death-30d]\nthreshold = 0.05", "fault", "unknown field `death-30d`"),
    ],
)
def test_doctor_tries_a_policy_before_any_worker_does(cluster, tmp_path, rule, level, detail):
    (tmp_path / "policy.toml").write_text(rule)
    flags = "--json", "--model", "shipped:death-30d", "--policy", tmp_path / "policy.toml"
    findings = json.loads(command(cluster, None, "doctor", *flags)[1])["findings"]
    (found,) = (found for found in findings if found["check"] == "policy")
    assert found["level"] == level
    assert detail in found["detail"]


def test_a_shipped_bundle_that_is_not_one():
    with pytest.raises(InvalidInput, match="no shipped:death: choose shipped:death-30d or shipped:pain"):
        Bundle.read("shipped:death")


def test_a_database_url_that_names_another_driver(database):
    engine = Archive.open(database.replace("postgresql:", "postgresql+psycopg2:")).engine
    engine.dispose()
    assert engine.driver == "psycopg"


def test_a_selection_that_is_partly_mistyped_or_finds_nothing(tmp_path):
    archive = Archive.open(f"sqlite:///{tmp_path}/a.db", create=True)
    store(archive, numbered([facts(step("IN_ROOM", 0, "OR 1"))]))
    assert len(select(archive, None, None, ["or 1"], None, None)) == 1
    with pytest.raises(InvalidInput, match="has the theatre 'OR2'"):
        select(archive, None, None, ["OR 1", "OR2"], None, None)
    with pytest.raises(InvalidInput, match=f"began from {as_datetime(T0):%Y-%m-%d}"):
        select(archive, as_datetime(T0 + 1), None, None, None, None)


def test_a_study_of_a_table_that_is_not_named():
    result = periop("study", "nl-src", "--config", str(Path(__file__).parents[2] / "examples" / "cares.toml"))
    assert result.exit_code == 2 and "--table" in result.stderr
