"""`periop evaluate` and `periop replay`, on a simulated archive and bundles trained on its first part."""

import json
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import chi2
from sklearn import metrics as sk
from typer.testing import CliRunner

from periop.app.cli import app
from periop.evaluation.drift import drift, spread_files
from periop.evaluation.report.burden import Budget
from periop.feeds.archiving import archive_recordings
from periop.feeds.simulator.suite import Suite
from periop.models.doseformer.figures import interval_shares
from periop.models.inputs import Factor, InputSpec
from periop.schemas.record import InvalidInput, as_datetime
from periop.storage.archive import Archive
from periop.streams.kafka.wall_clock import wall_clock
from support.theatre import KEY

TRAINED, UNSEEN = 140, 110
MARKUP = "<script>trees $x_{$"
"""A bundle's name, which reaches tables, sentences and charts."""


def periop(*words, status=0):
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in words else result.output


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    url = f"sqlite:///{folder}/archive.db"
    archive, now = Archive.open(url, create=True), wall_clock()
    suite = Suite(TRAINED + UNSEEN, seed=404, theatres=2, sample_period_s=60, minutes=60)
    archive_recordings(suite.finished(now), archive, "simulator", KEY, now)
    rows = archive.operations()
    cut = as_datetime(rows[TRAINED].began_at).isoformat()
    (folder / "train.toml").write_text(
        'min_events = 10\n[inputs]\nfacts = ["classes"]\nchannels = ["heart_rate", "dose:opioid"]'
    )
    database, trees = ("--database", url), folder / MARKUP
    method = "--outcome", "pain", "--method", "gbdt", "--config", folder / "train.toml"
    periop("train", *method, "--until", cut, "--out", trees, *database)
    return SimpleNamespace(folder=folder, database=database, trees=trees, cut=cut, rows=rows)


@pytest.fixture(scope="module")
def compared(site):
    out, scores = site.folder / "both.html", site.folder / "scores.jsonl"
    options = "--out", out, "--scores", scores, "--draws", 40, "--budget", "2/theatre-day", "--processes", 1
    report = periop(
        "evaluate", "--model", site.trees, "--model", "shipped:pain", *options, *site.database, "--json"
    )
    assert report == json.loads(out.with_suffix(".json").read_text())
    return SimpleNamespace(report=report, page=out.read_text(), scores=lines(scores))


def replayed(site, *more):
    out = site.folder / "replayed" / "events.jsonl"
    periop("replay", "--model", site.trees, "--since", site.cut, "--out", out, *site.database, *more)
    return lines(out)


def hosmer_lemeshow(labels, risks):
    group = (risks[:, None] > np.percentile(risks, range(10, 100, 10))).sum(axis=1)
    cells = [(labels[group == g], risks[group == g]) for g in set(group)]
    total = sum(
        (y.sum() - p.sum()) ** 2 / p.sum() + ((1 - y).sum() - (1 - p).sum()) ** 2 / (1 - p).sum()
        for y, p in cells
    )
    return total, chi2.sf(total, len(cells) - 2)


def test_figures_equal_scikit_learn(compared):
    labels, expected = np.array([row["label"] for row in compared.scores], int), []
    for bundle in compared.report["bundles"]:
        risks = np.array([row["scores"][bundle["name"]] for row in compared.scores])
        threshold = bundle["levels"]["threshold"]
        called = risks >= threshold
        _, false, _, true = sk.confusion_matrix(labels, called).ravel()
        expected.append(
            {
                "auroc": sk.roc_auc_score(labels, risks),
                "auprc": sk.average_precision_score(labels, risks),
                "brier": sk.brier_score_loss(labels, risks),
                "accuracy": sk.accuracy_score(labels, called),
                "sensitivity": sk.recall_score(labels, called),
                "specificity": sk.recall_score(labels, called, pos_label=0),
                "ppv": sk.precision_score(labels, called),
                "net_benefit": (true - false * threshold / (1 - threshold)) / len(labels),
            }
        )
        for name, value in expected[-1].items():
            found = bundle["figures"][name]
            assert found["value"] == pytest.approx(value, abs=1e-12), name
            assert found["low"] < value < found["high"]
        assert (bundle["hl"], bundle["hl_p"]) == pytest.approx(hosmer_lemeshow(labels, risks))
        assert f"{expected[-1]['auroc']:.3f}" in compared.page
    (difference,) = compared.report["differences"]
    for name in expected[0]:
        assert difference["figures"][name]["value"] == pytest.approx(expected[1][name] - expected[0][name])


def test_training_patients_are_left_out_and_counted(site, compared):
    coverage = compared.report["coverage"]
    assert coverage["trained_on_by_bundle"] == {MARKUP: TRAINED, "pain": 0}
    assert (coverage["trained_on_patients"], coverage["evaluated"]) == (TRAINED, UNSEEN)
    assert [row["operation_id"] for row in compared.scores] == [r.operation_id for r in site.rows[TRAINED:]]
    with pytest.raises(InvalidInput, match=f"{TRAINED} are of patients that a bundle was trained on"):
        periop("evaluate", "--model", site.trees, "--until", site.cut, *site.database, "--json")


def test_one_bundle_gives_its_last_scores_figures_at_the_top(site, compared):
    last = {
        e["operation_id"]: e["probability"]
        for e in replayed(site)
        if e["type"] == "RiskEvent" and e["probability"] is not None
    }
    labels, risks = zip(*((row["label"], last[row["operation_id"]]) for row in compared.scores), strict=True)
    found = periop("evaluate", "--model", site.trees, "--draws", 20, *site.database, "--json")
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(labels, risks))
    assert found["auprc"] == pytest.approx(sk.average_precision_score(labels, risks))
    assert found["brier"] == pytest.approx(sk.brier_score_loss(labels, risks))
    assert (found["hl"], found["hl_p"]) == pytest.approx(
        hosmer_lemeshow(np.array(labels, int), np.array(risks))
    )


@pytest.mark.parametrize("threshold", [None, 0.15, 0.3])
def test_the_sweep_counts_what_the_engine_raises(site, compared, threshold):
    policy = site.folder / "policy.toml"
    policy.write_text(f"[outcomes.pain]\nthreshold = {threshold}" if threshold else "")
    events = replayed(site, "--policy", policy)
    raised = [e for e in events if e.get("state") == "RAISED" and e["subject"] == "pain"]
    alerts = compared.report["bundles"][0]["alerts"]
    (load,) = [s for s in alerts["sweep"] if s["threshold"] == threshold] or [alerts["as_set"]]
    had = {row["operation_id"] for row in compared.scores if row["label"]}
    caught = had & {alert["operation_id"] for alert in raised}
    days = {(row.location, as_datetime(row.began_at).date()) for row in site.rows}
    assert load["alerts"] == len(raised) > 0
    assert load["caught"] == pytest.approx(len(caught) / len(had))
    assert load["alerts_per_true_case"] == pytest.approx(len(raised) / len(caught))
    assert load["per_theatre_day"] == pytest.approx(len(raised) / UNSEEN * len(site.rows) / len(days))
    woke = {e["operation_id"]: e["event_time"] for e in events if e["type"] == "RiskEvent"}
    first = {alert["operation_id"]: alert["event_time"] for alert in reversed(raised)}
    assert load["lead_min"][1] == pytest.approx(
        np.median([woke[k] - first[k] for k in caught]) / 60_000, abs=2
    )


def test_the_budget_gets_the_lowest_threshold_that_keeps_to_it(compared):
    for bundle in compared.report["bundles"]:
        alerts = bundle["alerts"]
        loads = sorted([alerts["as_set"], *alerts["sweep"]], key=lambda load: load["threshold"])
        place = loads.index(alerts["within_budget"])
        assert (
            loads[place - 1]["per_theatre_day"] > 2 >= max(load["per_theatre_day"] for load in loads[place:])
        )


def test_no_small_count_is_shown_or_can_be_worked_out(compared):
    coverage, suppressed = compared.report["coverage"], 0
    for cells in compared.report["subgroups"].values():
        shown = [cell for cell in cells if cell["figures"]]
        suppressed += sum(cell["events"] is None or " + " in cell["name"] for cell in cells)
        parts = [(cell["events"], cell["operations"] - cell["events"]) for cell in shown]
        events, others = np.sum([(0, 0), *parts], axis=0)
        parts.append((coverage["events"] - events, coverage["evaluated"] - coverage["events"] - others))
        assert not any(0 < count < 10 for part in parts for count in part)
    assert suppressed


def test_the_page_stands_alone_keeps_text_as_text_and_names_nobody(site, compared):
    page = compared.page
    titles = set(re.findall(r"<h4>(.*?)</h4>", page))
    assert titles >= {
        "ROC", "Precision and recall", "Calibration", "Net benefit", "AUROC", "Alerts by threshold",
        "Embeddings (t-SNE)", "Attention by interval", "Attention heat map", "Similarity graph",
        "Two patients side by side",
    }  # fmt: skip
    assert "most important factors" in page and "The first of" in page
    assert "These operations are simulated" in page
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:href|src)="([^"]*)"', page))
    both = page + json.dumps(compared.report)
    assert not any(row.operation_id in both or row.patient_id in both for row in site.rows)


@pytest.mark.parametrize("operations", [1, 3])
def test_a_handful_of_operations_still_gives_a_page(site, tmp_path, operations):
    chosen = [word for row in site.rows[-operations:] for word in ("--operation", row.operation_id)]
    said = periop("evaluate", "--model", site.trees, *chosen, "--out", tmp_path / "r.html", *site.database)
    assert "read the intervals" in said and "about right" not in said
    assert not re.search(r"\bnan\b", said + (tmp_path / "r.html").read_text())


def test_a_table_is_judged_without_the_archive(tmp_path):
    def table(name, seed):
        rng = np.random.default_rng(seed)
        ages = rng.integers(20, 90, 600)
        rows = (f"{age},{int(rng.random() < age / 200)}" for age in ages)
        (tmp_path / name).write_text("\n".join(["age,died", *rows]))
        return tmp_path / name

    config, bundle, scores = tmp_path / "table.toml", tmp_path / "bundle", tmp_path / "scores.jsonl"
    config.write_text('[table]\nlabel = "died"\nfactors = [{ column = "age", fact = "age_years" }]')
    method = "--outcome", "death-30d", "--method", "gbdt", "--config", config
    periop("train", *method, "--table", table("a.csv", 1), "--out", bundle)
    outputs = "--scores", scores, "--out", tmp_path / "r.html", "--draws", 20, "--json"
    found = periop("evaluate", "--model", bundle, "--table", table("b.csv", 2), *outputs)
    labels, risks = zip(*((row["label"], row["scores"]["bundle"]) for row in lines(scores)), strict=True)
    assert len(labels) == 600
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(labels, risks))
    assert found["subgroups"].keys() == {"Age"}
    with pytest.raises(InvalidInput, match="600 are of patients that a bundle was trained on"):
        periop("evaluate", "--model", bundle, "--table", tmp_path / "a.csv", "--json")


@pytest.fixture
def own_table(tmp_path, monkeypatch):
    """Flags that judge the shipped death bundle on a table with three of its facts."""
    monkeypatch.chdir(tmp_path)
    rows = (f"{20 + n},{'FM'[n % 2]},{1 + n % 4},{int(n % 5 == 0)}" for n in range(60))
    Path("cases.csv").write_text("\n".join(["age,sex,asa,died", *rows]))
    Path("columns.toml").write_text('[table]\nlabel = "died"')
    return "evaluate", "--model", "shipped:death-30d", "--table", "cases.csv", "--draws", 20


def test_inputs_that_the_data_lack_and_a_policy_for_another_outcome_are_pointed_out(own_table):
    Path("policy.toml").write_text("[outcomes.pain]\nthreshold = 0.5")
    said = periop(*own_table, "--config", "columns.toml", "--policy", "policy.toml")
    absent = re.search(r"none of these operations has: (.*)\.", said)[1].split(", ")
    assert "emergency" in absent and "asa" not in absent
    assert "The policy has no rule for death-30d" in said


def test_a_table_that_is_not_described_or_is_empty_is_refused_with_the_fix(own_table):
    with pytest.raises(InvalidInput, match="describe your own with --config"):
        periop(*own_table)
    Path("cases.csv").write_text("age,sex,asa,died\n")
    with pytest.raises(InvalidInput, match="no rows"):
        periop(*own_table, "--config", "columns.toml")
    Path("columns.toml").write_text("[gbdt]")
    assert "has no [table]" in periop(*own_table, "--config", "columns.toml", status=2)


@pytest.mark.parametrize(
    "flags", [("--scores", "report.json"), ("--scores", "cases.csv"), ("--out", "cases.csv")]
)
def test_an_output_never_overwrites_an_input_or_another_output(own_table, flags):
    before = Path("cases.csv").read_text()
    assert flags[0] in periop(*own_table, "--config", "columns.toml", *flags, status=2)
    assert Path("cases.csv").read_text() == before


def test_bundles_for_different_outcomes_are_refused(site):
    with pytest.raises(InvalidInput, match="one report needs one outcome"):
        periop("evaluate", "--model", site.trees, "--model", "shipped:death-30d", *site.database, "--json")


def test_replay_selects_and_gives_the_same_events_on_any_number_of_processes(site):
    events = replayed(site, "--theatre", "or-2", "--processes", 1)
    wanted = {row.operation_id for row in site.rows[TRAINED:] if row.location == "OR-2"}
    assert {e["operation_id"] for e in events} == wanted
    assert replayed(site, "--theatre", "or-2", "--processes", 2) == events
    with pytest.raises(InvalidInput, match="has the theatre 'or-9"):
        replayed(site, "--theatre", "or-9")


def test_replay_runs_two_bundles_for_one_outcome_each_with_its_own_alerts(site, compared):
    models = "--model", site.trees, "--model", "shipped:pain"
    found = periop("replay", *models, "--since", site.cut, *site.database, "--json")
    assert Counter({b["digest"]: b["alerts"] for b in found["bundles"]}) == {
        b["digest"]: b["alerts"]["as_set"]["alerts"] for b in compared.report["bundles"]
    }


def test_a_replay_of_nothing_is_not_a_success(site, tmp_path):
    found = periop("replay", "--verify", "--since", site.cut, *site.database, "--json", status=1)
    assert (found["verified"], found["compared"], found["never_scored"]) == (False, 0, UNSEEN)
    assert "not verified" in periop("replay", "--verify", *site.database, status=1)
    earlier = tmp_path / "events.jsonl"
    earlier.write_text("kept")
    with pytest.raises(InvalidInput, match="name one with --model"):
        periop("replay", "--out", earlier, *site.database)
    assert earlier.read_text() == "kept"
    assert "add --publish" in periop("replay", "--speed", 60, *site.database, status=2)


def test_drift_sees_a_shift_and_a_gap_but_not_a_fresh_sample():
    rng, spec = np.random.default_rng(0), InputSpec((Factor("age_years"),))
    lasts = [SimpleNamespace(static=[age], bins=np.empty((0, 0))) for age in rng.normal(60, 10, 2_000)]
    files = spread_files(spec, lasts, [0.5])

    def psi(ages):
        return drift(files, {"age_years": ages}, len(lasts))[0].psi

    assert psi(rng.normal(60, 10, 2_000)) < 0.03
    assert psi(rng.normal(70, 10, 2_000)) == pytest.approx(
        1, abs=0.2
    )  # the square of the shift in deviations
    assert psi(np.where(rng.random(2_000) < 0.3, np.nan, rng.normal(60, 10, 2_000))) > 0.25


def test_drift_is_not_called_large_for_the_noise_of_a_small_sample():
    rng, spec = np.random.default_rng(0), InputSpec((Factor("age_years"),))
    lasts = [SimpleNamespace(static=[age], bins=np.empty((0, 0))) for age in rng.normal(60, 10, 100)]
    files = spread_files(spec, lasts, [0.5])
    same, older = (
        [drift(files, {"age_years": rng.normal(mean, 10, 40)}, 100)[0] for _ in range(50)]
        for mean in (60, 75)
    )
    assert sum(row.psi >= 0.25 for row in same) > 25
    assert sum(row.large for row in same) <= 2 and all(row.large for row in older)


def test_attention_is_shared_out_among_intervals():
    assert interval_shares(np.array([0.5, 0, 0, 0.5])) == pytest.approx(
        [0.2, 0.2, 0.1, 0, 0, 0, 0, 0.1, 0.2, 0.2]
    )


@pytest.mark.parametrize("text", ["2", "-1/operation", "2/day", "nan/operation", ""])
def test_a_budget_needs_a_number_and_a_unit(text):
    with pytest.raises(InvalidInput, match="2/theatre-day"):
        Budget.parse(text)
