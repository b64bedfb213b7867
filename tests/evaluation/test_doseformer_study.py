import numpy as np
import pytest
from scipy.stats import t, ttest_1samp

from periop.evaluation.studies import doseformer as paper
from support.made_up_cohort import QUICK, cohort


def by_model(table):
    return {row["Model"]: row for row in table.plain()["rows"]}


def test_a_test_set_gives_every_baseline_ablation_and_figure(tmp_path):
    tables = paper.study(cohort(200), QUICK, test=cohort(200, seed=1), figures=tmp_path)
    rivals, ablations = map(by_model, tables)
    assert len(rivals) == 10 and {"DoseGuide", "XGBoost", "kNN"} < rivals.keys()
    assert {"no static state", "no attention over time", "neither", "no graph"} < ablations.keys()
    areas = [row["AUROC"] for row in ablations.values()]
    assert all(area["value"] > 0.75 and area["low"] < area["value"] < area["high"] for area in areas)
    assert len({str(row["AUPRC"]) for row in ablations.values()}) == len(ablations)
    assert len(list(tmp_path.glob("*.svg"))) == 5


def test_cross_validation_gives_the_spread_and_paired_tests(monkeypatch):
    monkeypatch.setattr(paper, "FOLDS", 3)
    rivals, _ = paper.study(
        cohort(150), {"epochs": 1, "loss": "mse", "shape": {"hidden": 8, "neighbours": 0}}
    )
    row = by_model(rivals)["logistic regression"]
    assert "±" in row["SS1 %"] and 0 < row["p, AUROC"] < 1
    assert "150 operations" in rivals.note


def test_the_paired_test_is_students_widened_for_overlapping_folds():
    differences = np.random.default_rng(0).normal(0.02, 0.02, 10)
    widened = ttest_1samp(differences, 0).statistic / np.sqrt(1 + 10 / 9)
    assert paper.paired_p(differences) == pytest.approx(2 * t.sf(widened, 9))
