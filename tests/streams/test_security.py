"""TLS, client certificates and SASL, on an Apache Kafka that demands all three."""

import asyncio
import json
import subprocess

import pytest
import trustme
from aiokafka.errors import KafkaError

from periop.app.settings import Settings
from periop.schemas.record import InvalidInput
from periop.streams.kafka.admin import admin_client
from support.services import Unavailable
from support.services.kafka import SecureKafka
from support.services.workers import PERIOP, WorkerProcess, environment, read_topic


@pytest.fixture(scope="module")
def kafka(tmp_path_factory, missing):
    try:
        with SecureKafka(tmp_path_factory.mktemp("secure")) as running:
            yield running
    except Unavailable as why:
        missing(str(why))


def cluster_of(kafka, **changes):
    return Settings(broker=kafka.address, kafka=kafka.settings | changes).cluster()


def variables(settings):
    return {f"kafka__{name}": value for name, value in settings.items()}


async def connect(cluster):
    async with admin_client(cluster) as admin:
        return await admin.list_topics()


def test_a_whole_run_passes_over_scram_and_mutual_tls_with_topics_of_the_sites_naming(
    kafka, database, tmp_path
):
    names = {"vitals": "site.monitors", "pain_risk": "site.pain"}
    cluster = Settings(broker=kafka.address, kafka=kafka.settings, topics=names).cluster()
    given = variables(kafka.settings) | {"topics": json.dumps(names)}

    def periop(*arguments):
        env = environment(cluster, database, **given)
        return subprocess.run(
            [*PERIOP, *arguments], env=env, check=True, capture_output=True, text=True
        ).stdout

    assert "site.monitors" in periop("topics", "create", "--partitions", "2")
    periop("simulate", "--operations", "2", "--speed", "max", "--by-location")
    with (
        (tmp_path / "log").open("w") as log,
        WorkerProcess(cluster, database, "--model", "shipped:pain", output=log, **given) as worker,
    ):
        worker.drain()
    assert len(read_topic(cluster, "site.pain")) > 10
    assert json.loads(periop("replay", "--verify", "--json"))["mismatched"] == 0
    assert kafka.PASSWORD not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-256", "PLAIN"])
def test_the_other_mechanisms_log_in(kafka, mechanism):
    assert isinstance(asyncio.run(connect(cluster_of(kafka, sasl=mechanism))), list)


def test_a_stranger_on_either_side_gets_no_connection(kafka, tmp_path):
    trustme.CA().cert_pem.write_to_path(stranger := tmp_path / "ca.pem")
    misnamed = Settings(
        broker=kafka.address.replace("127.0.0.1", "localhost"), kafka=kafka.settings
    ).cluster()
    for cluster in (cluster_of(kafka, ca_file=stranger), cluster_of(kafka, cert_file=None), misnamed):
        with pytest.raises(KafkaError):
            asyncio.run(connect(cluster))


def test_a_wrong_password_is_one_clear_line(kafka):
    env = environment(cluster_of(kafka), **variables(kafka.settings | {"password": "not-this-one"}))
    failed = subprocess.run([*PERIOP, "topics", "create"], env=env, capture_output=True, text=True)
    assert failed.returncode and "authentication" in failed.stderr.lower()
    assert "not-this-one" not in failed.stderr and "Traceback" not in failed.stderr


def test_a_login_turns_tls_on_and_is_never_shown():
    login = {"username": "u", "password": "marker"}
    settings = Settings(kafka=login, registry={"url": "https://registry.invalid", **login})
    assert settings.cluster().client_options()["security_protocol"] == "SASL_SSL"
    assert "marker" not in repr(settings) + repr(settings.cluster()) + settings.model_dump_json()
    assert (
        Settings(kafka={**login, "tls": False}).cluster().client_options()["security_protocol"]
        == "SASL_PLAINTEXT"
    )
    assert Settings().cluster().client_options()["security_protocol"] == "PLAINTEXT"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[kafka]\npassword = "marker"', "username and password go together"),
        ('[kafka]\npasword = "marker"', "kafka.pasword"),
        ('[kafka]\nca_file = "FILE"', "cannot load the authorities"),
        ('[kafka]\ncert_file = "FILE"\nkey_password = "marker"', "with its key"),
        ('[registry]\nurl = "https://u:marker@registry.invalid"', "as username and password"),
        ('[registry]\ntoken = "marker"', "url is missing"),
        ('[topics]\nvitals = "periop.his"', "each needs its own"),
        ('[topics]\nvitals = "a b"', "no topic name"),
    ],
)
def test_a_mistaken_setting_is_named_without_its_secret(tmp_path, text, cause):
    (file := tmp_path / "settings.toml").write_text(text.replace("FILE", str(tmp_path / "settings.toml")))
    with pytest.raises(InvalidInput, match=cause) as raised:
        Settings.load(file).cluster()
    assert "marker" not in str(raised.value)
