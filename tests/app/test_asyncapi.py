import json
from pathlib import Path

from typer.testing import CliRunner

from periop.app.cli import app
from periop.app.display.asyncapi import document
from periop.streams.kafka.cluster import Cluster
from support.validators import faults

DEFAULT = Cluster("localhost:9092")


def test_the_asyncapi_parser_accepts_it(missing):
    broken = document(DEFAULT)
    broken["components"]["schemas"]["AlertEvent"]["schema"]["fields"][0]["type"] = "no such type"
    valid, invalid = faults("asyncapi", [document(DEFAULT), broken], missing)
    assert valid == []
    assert invalid, "the parser did not look at the Avro schemas"


def test_the_copy_in_the_docs_is_current():
    kept = json.loads((Path(__file__).parents[2] / "docs/asyncapi.json").read_text())
    assert kept == document(DEFAULT), "run: periop asyncapi > docs/asyncapi.json"


def test_it_names_this_installations_brokers_and_topics():
    env = {"PERIOP_PREFIX": "north", "PERIOP_TOPICS__HIS": "adt"}
    found = json.loads(CliRunner().invoke(app, ["asyncapi", "--broker", "a:1,b:2"], env=env).stdout)
    assert [server["host"] for server in found["servers"].values()] == ["a:1", "b:2"]
    assert [found["channels"][name]["address"] for name in ("his", "alerts")] == ["adt", "north.alerts"]
