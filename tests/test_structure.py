"""Each concept has its row, imports have no cycle, and the names in released docs stay where they are."""

import pkgutil
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path
from typing import get_args

import grimp
import pytest

import periop.models
from periop.feeds.simulator import Suite
from periop.models.methods import METHODS
from periop.schemas import his
from periop.schemas.kinds import KINDS, Reach
from periop.schemas.outcomes import OUTCOMES, History, LabelRule, OutcomeName
from periop.schemas.timeline import TRANSITIONS, Timeline
from periop.storage import tables
from periop.streams.kafka.cluster import Topics

ROOT = Path(__file__).parents[1]
PACKAGES = "app", "evaluation", "feeds", "models", "schemas", "storage", "streams"
RELEASED_NAMES = (
    "periop.app.settings:Settings.load",
    "periop.app.settings:Settings.cluster",
    "periop.evaluation.labels:label",
    "periop.feeds.simulator:Suite",
    "periop.models.bundle:Bundle.read",
    "periop.models.bundle:Bundle.model",
    "periop.models.doseformer:DoseFormerModel.read",
    "periop.models.doseformer:DoseFormerModel.similar",
    "periop.models.metrics:auroc",
    "periop.schemas.his:HisEvent",
    "periop.schemas.his:Milestone",
    "periop.schemas.his:Step",
    "periop.schemas.internal:decode",
    "periop.schemas.journal:JournalEntry",
    "periop.schemas.outputs:AlertEvent",
    "periop.schemas.outputs:RiskEvent",
    "periop.schemas.record:InvalidInput",
    "periop.schemas.vitals:VitalsSample",
    "periop.streams.client:subscribe",
    "periop.streams.engine.chart:standing",
    "periop.streams.publisher:Publisher.open",
    "periop.streams.publisher:input_message",
)


def test_every_kind_of_event_has_its_field_and_its_row():
    fields = his.HisEvent.__struct_fields__
    assert tuple(his.BODY_FIELDS.values()) == fields[fields.index("patient") :]
    assert set(his.Body.__subclasses__()) == set(his.BODY_FIELDS) == set(KINDS)
    assert {kind.reach for kind in KINDS.values()} == set(Reach)


def test_every_step_has_its_transition():
    assert set(his.Step) - set(TRANSITIONS) == {his.Step.UNKNOWN}


def test_every_outcome_that_is_named_anywhere_has_its_row():
    simulated = next(iter(Suite(1, sample_period_s=60))).true_risk
    examples = (ROOT / "docs" / "training.md").read_text().partition("\n| `pain`")[2].partition("\n\n")[0]
    documented = {"pain"} | {line.split("`")[1] for line in examples.splitlines()[1:]}
    assert set(simulated) <= documented == set(OUTCOMES) == set(get_args(OutcomeName))


@pytest.mark.parametrize("outcome", OUTCOMES.values(), ids=list(OUTCOMES))
def test_an_outcomes_row_is_whole(outcome):
    assert getattr(Topics.named(), outcome.topic) and outcome.topic in tables.metadata.tables
    assert outcome.definition(LabelRule())
    assert outcome.label(History(Timeline(), 0, [], [], LabelRule())) is None, "no follow-up, so no label"


def test_every_method_has_its_row_and_all_that_a_row_needs():
    packages = {module.name for module in pkgutil.iter_modules(periop.models.__path__) if module.ispkg}
    assert packages == set(METHODS)
    for name in METHODS:
        assert {"load", "read_settings", "fit", "refit"} <= set(dir(import_module(f"periop.models.{name}")))
        assert callable(import_module(f"periop.models.{name}.figures").charts)


def test_no_module_imports_itself_by_any_path():
    """Imports inside functions and those only for typing count, and so do the methods' by name."""
    graph = grimp.build_graph(*(f"periop.{name}" for name in PACKAGES), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    for name in METHODS:
        imports["periop.models.methods"] |= {f"periop.models.{name}", f"periop.models.{name}.figures"}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules) > 200


def test_each_class_has_a_name_of_its_own():
    files = [file for name in PACKAGES for file in (ROOT / name).rglob("*.py")]
    names = Counter(name for file in files for name in re.findall(r"(?m)^class _?(\w+)", file.read_text()))
    assert [name for name, count in names.items() if count > 1] == []


def test_streams_has_only_what_users_import_at_its_top():
    files = {file.name for file in (ROOT / "streams").iterdir() if file.is_file()}
    assert files == {"__init__.py", "client.py", "publisher.py", "py.typed", "worker.py"}


@pytest.mark.parametrize("name", RELEASED_NAMES)
def test_a_released_name_is_where_the_docs_showed_it(name):
    assert callable(pkgutil.resolve_name(name))


def test_importing_the_worker_changes_nothing_in_aiokafka():
    program = (
        "from aiokafka.consumer import fetcher; before = dict(vars(fetcher));"
        "import periop.streams.worker; assert vars(fetcher) == before"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
