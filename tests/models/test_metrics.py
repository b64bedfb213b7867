"""Each metric against an implementation that shares no code with it."""

import json
from math import isnan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression

from periop.models import metrics
from periop.models.calibration import Calibration


def drawn(seed, size=600, digits=6):
    random = np.random.default_rng(seed)
    risks = random.beta(1, 4, size).round(digits).clip(0.001, 0.999)
    return (random.random(size) < risks**0.8).astype(float), risks


@given(st.integers(0, 10_000), st.sampled_from([1, 2, 6]))
def test_ranking_and_error_match_scikit_learn_with_and_without_ties(seed, digits):
    labels, risks = drawn(seed, digits=digits)
    assert metrics.auroc(labels, risks) == pytest.approx(reference.roc_auc_score(labels, risks))
    assert metrics.auprc(labels, risks) == pytest.approx(reference.average_precision_score(labels, risks))
    assert metrics.brier(labels, risks) == pytest.approx(reference.brier_score_loss(labels, risks))


def test_threshold_figures_match_scikit_learn():
    labels, risks = drawn(1, digits=1)
    found, called = metrics.at_threshold(labels, risks, 0.3), risks >= 0.3
    specificity, sensitivity = reference.recall_score(labels, called, average=None)
    expected = reference.accuracy_score(labels, called), sensitivity, specificity
    assert found[:3] == pytest.approx(expected)
    assert found.ss1 == pytest.approx(stats.hmean([sensitivity, specificity]))
    assert found.ppv == pytest.approx(reference.precision_score(labels, called))


def test_hosmer_lemeshow_is_pearsons_chi_square_over_the_deciles():
    labels, risks = drawn(2)
    deciles = np.argsort(risks).reshape(10, -1)
    observed, expected = labels[deciles].sum(axis=1), risks[deciles].sum(axis=1)
    pearson = stats.chisquare([*observed, *(60 - observed)], [*expected, *(60 - expected)], ddof=11)
    assert metrics.hosmer_lemeshow(labels, risks) == pytest.approx((pearson.statistic, pearson.pvalue))


def test_tied_risks_give_the_same_test_in_any_row_order():
    labels, risks = drawn(3, digits=1)
    by_label = labels.argsort()
    assert metrics.hosmer_lemeshow(labels, risks) == pytest.approx(
        metrics.hosmer_lemeshow(labels[by_label], risks[by_label])
    )


def test_calibration_slope_matches_an_unpenalised_logistic_regression():
    labels, risks = drawn(4)
    fitted = LogisticRegression(C=1e12, tol=1e-10).fit(special.logit(risks)[:, None], labels)
    assert metrics.calibration_slope(labels, risks) == pytest.approx(fitted.coef_[0, 0], abs=1e-4)


def test_the_threshold_has_the_best_ss1_of_any():
    labels, risks = drawn(5)
    best = max(metrics.at_threshold(labels, risks, level).ss1 for level in risks)
    assert metrics.at_threshold(labels, risks, metrics.best_threshold(labels, risks)).ss1 == best


def test_what_the_data_cannot_support_is_undefined_and_still_json():
    assert isnan(metrics.auroc([0, 0], [0.1, 0.2]))
    for labels, risks in (([], []), ([0, 0, 0], [0.1, 0.2, 0.2])):
        found = json.loads(json.dumps(metrics.figures(labels, risks, 0.5), allow_nan=False))
        assert (found["auroc"], found["auprc"], found["hl_p"], found["sensitivity"]) == (None,) * 4


def test_a_patients_repeated_operations_do_not_narrow_the_interval():
    labels, risks = drawn(6, 300)
    once = metrics.intervals(labels, risks, range(300))["auroc"]
    again = metrics.intervals(labels.repeat(5), risks.repeat(5), np.arange(300).repeat(5))["auroc"]
    assert again == pytest.approx(once)
    peer = stats.bootstrap(
        (labels, risks), metrics.auroc, paired=True, method="percentile", n_resamples=999, rng=0
    )
    assert once == pytest.approx(peer.confidence_interval, abs=0.015)


def test_calibration_corrects_each_stage_separately():
    random = np.random.default_rng(0)
    true, stages = random.normal(-1, 1.5, 30_000), random.integers(0, 40, 30_000)
    labels = random.random(30_000) < special.expit(true)
    scores = true * (3 - stages / 20) + 1
    risks = Calibration.of(Calibration.fit(scores, labels, stages).stored())(scores, stages)
    for stage in (stages < 8, (stages > 15) & (stages < 25), stages > 32):
        assert metrics.calibration_slope(labels[stage], risks[stage]) == pytest.approx(1, abs=0.07)
        assert metrics.observed_to_expected(labels[stage], risks[stage]) == pytest.approx(1, abs=0.05)


def test_calibration_never_reverses_the_order_of_risks():
    labels, risks = drawn(7)
    calibrated = Calibration.fit(-special.logit(risks), labels)([-3, 0, 3])
    assert (np.diff(calibrated) > 0).all()
    assert calibrated == pytest.approx(labels.mean(), abs=0.02)


@pytest.mark.parametrize("scale", [1, 30, 1_000])
def test_calibration_survives_scores_that_separate_perfectly(scale):
    labels = np.arange(200) >= 190
    low, high = Calibration.fit(scale * (labels - 0.9), labels)([-0.9 * scale, 0.1 * scale])
    assert 0 <= low < 0.1 and low < high <= 1
