from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from periop.models import gbdt
from periop.models.bundle import Bundle
from periop.models.cohort import Case, Cohort
from periop.models.gbdt.boosting import log_odds, search
from periop.models.gbdt.features import SUMMARIES, summaries
from periop.models.gbdt.rows import TrainingRows
from periop.models.gbdt.settings import read_settings
from periop.models.gbdt.trees import Paths, interactions
from periop.models.inputs import Factor, Inputs, InputSpec
from periop.models.manifest import Manifest
from periop.models.metrics import auroc
from periop.schemas.outputs import Provenance
from periop.schemas.record import InvalidInput
from periop.schemas.timeline import Phase

SPEC = InputSpec(
    (Factor("asa"), Factor("has:stroke"), Factor("lab:albumin"), Factor("age_years"), Factor("measure:same")),
    ("heart_rate", "lab:albumin", "dose:opioid"),
)
QUICK = {"grid": [], "validation": "2-fold", "inner_folds": 2, "parameters": {"learning_rate": 0.2}}


def moment(facts, bins=(), spec=SPEC):
    bins = np.array(bins, float).reshape(len(bins), len(spec.channels))
    return Inputs("op", None, 0, Phase.IN_ROOM, facts, spec.static(facts), bins, len(bins), 0, 0, False, {})


def cohort(risk, size=1_500, spec=SPEC):
    """`risk` gives log-odds from the facts and the peak heart rate."""
    random, cases = np.random.default_rng(0), []
    for n in range(size):
        facts = {
            "asa": float(random.integers(1, 6)),
            "age_years": random.uniform(20, 90),
            "measure:same": 1.0,
        }
        if random.random() < 0.7:
            facts["has:stroke"] = float(random.integers(2))
        if random.random() < 0.7:
            facts["lab:albumin"] = random.uniform(20, 50)
        bins = np.full((4, len(spec.channels)), np.nan)
        bins[:, :1] = random.normal(80, 12, (4, 1))
        had = random.random() < expit(risk(facts, bins[:, :1].max(initial=0)))
        moments = moment(facts, bins[:1], spec), moment(facts, bins, spec)
        cases.append(Case(f"op{n}", f"patient{n // 2}", n, had, moments, np.empty((0, 0))))
    return Cohort("death-30d", spec, cases)


def bundled(fitted):
    manifest = Manifest(
        outcome="death-30d",
        method="gbdt",
        provenance=Provenance.SIMULATED,
        trained_on="a test",
        inputs=fitted.spec,
        threshold=fitted.threshold,
        calibration=fitted.calibration,
        parameters=fitted.parameters,
    )
    return Bundle.of(manifest, fitted.files)


def usual(facts, peak):
    return -4 + 0.8 * facts["asa"] + 0.12 * (peak - 92) + 2 * ("lab:albumin" not in facts)


@pytest.fixture(scope="module")
def data():
    return cohort(usual)


@pytest.fixture(scope="module")
def bundle(data):
    return bundled(gbdt.fit(data, QUICK, seed=0))


@given(st.lists(st.one_of(st.just(np.nan), st.floats(20, 200)), min_size=1, max_size=30))
def test_summaries_are_those_of_the_bins_that_were_measured(values):
    bins = np.array(values)
    found = dict(zip(SUMMARIES, summaries(bins[:, None])[:, 0], strict=True))
    at = np.flatnonzero(~np.isnan(bins))
    seen, expected = bins[at], dict.fromkeys(SUMMARIES, np.nan) | {"count": len(at)}
    if len(at):
        expected |= {"first": seen[0], "last": seen[-1], "min": seen.min(), "max": seen.max()}
        expected |= {"mean": seen.mean(), "recent": np.average(seen, weights=2 ** (at / 6))}
    if len(at) > 1:
        expected |= {"sd": seen.std(ddof=1), "trend": np.polyfit(at, seen, 1)[0]}
    assert found == pytest.approx(expected, abs=1e-5, nan_ok=True)


def test_missing_is_a_value_of_its_own_and_is_named_among_the_factors(bundle):
    facts, bins = {"asa": 2.0, "age_years": 50.0}, [[130, np.nan, np.nan]]
    model = bundle.model()
    absent, low, high = model.predict(
        [moment(facts | lab, bins, model.spec) for lab in ({}, {"lab:albumin": 20.0}, {"lab:albumin": 50.0})]
    )
    assert absent.probability > 0.1 + max(low.probability, high.probability)
    leading = {factor.factor: factor for factor in absent.factors}
    assert leading["lab:albumin"].value is None and leading["lab:albumin"].log_odds > 0.5
    assert leading["asa"].value == "2" and leading["asa"].log_odds < 0
    assert leading["heart_rate (max)"].value == "130" and leading["heart_rate (max)"].log_odds > 0


def test_a_fact_that_training_never_lacked_is_not_taken_for_zero(bundle):
    model = bundle.model()
    given = {"asa": 1.0}, {}, {"asa": 5.0}
    fit, unknown, moribund = model.predict(
        [moment({"age_years": 50.0} | asa, (), model.spec) for asa in given]
    )
    assert 1.5 * fit.probability < unknown.probability < moribund.probability / 1.5


def test_contributions_add_up_to_lightgbms_own_score_and_track_its_shapley_values(bundle, data):
    model = bundle.model()
    rows = TrainingRows.of(data).under(model.spec).values[:200]
    scores, parts = map(np.array, zip(*Paths(model.booster).explain(rows), strict=True))
    assert scores == pytest.approx(log_odds(model.booster, rows))
    assert np.ptp(scores - parts.sum(axis=1)) < 1e-9
    assert (
        np.corrcoef(parts.ravel(), model.booster.predict(rows, pred_contrib=True)[:, :-1].ravel())[0, 1]
        > 0.95
    )


def test_a_score_does_not_depend_on_its_batch(bundle, data):
    model = bundle.model()
    batch = [replace(i, static=model.spec.static(i.facts)) for case in data.cases[:30] for i in case.moments]
    assert model.predict(batch) == [model.predict([inputs])[0] for inputs in batch]


def test_risk_never_falls_with_asa_or_a_comorbidity_even_where_the_data_say_so():
    def perverse(facts, peak):
        return {1: 0, 2: 2, 3: -2, 4: 1, 5: -1}[facts["asa"]] + {None: 2, 0: 0, 1: -2}[
            facts.get("has:stroke")
        ]

    model = bundled(gbdt.fit(cohort(perverse), QUICK, seed=0)).model()
    for age in (25.0, 60.0, 85.0):
        strokes = {"has:stroke": 0.0}, {}, {"has:stroke": 1.0}
        grid = [{"asa": float(asa), "age_years": age} | stroke for asa in range(1, 7) for stroke in strokes]
        risks = np.reshape(
            [p.probability for p in model.predict([moment(f, (), model.spec) for f in grid])], (6, 3)
        )
        assert (np.diff(risks, axis=0) >= 0).all() and (np.diff(risks, axis=1) >= 0).all()


@pytest.mark.parametrize(
    ("scheme", "kept"),
    [
        ("grade", ["asa", "age_years"]),
        ("number", ["asa", "age_years"]),
        ("both", ["asa", "age_years", "age_years"]),
    ],
)
def test_preparation_drops_constants_and_follows_the_scheme(scheme, kept):
    spec = InputSpec(
        (Factor("asa"), Factor("age_years"), Factor("age_years", cuts=(65,)), Factor("measure:same"))
    )
    rows = TrainingRows.of(cohort(usual, 50, spec)).prepared(scheme)
    assert [factor.fact for factor in rows.spec.factors] == kept
    assert rows.values[:, -1].max() == (1 if scheme != "number" else pytest.approx(88, abs=2))


def test_the_reduced_model_keeps_the_factors_that_matter_and_scores_live(data):
    fitted = gbdt.fit(data, QUICK | {"top": 3}, seed=0)
    assert (fitted.spec.facts, fitted.spec.channels) == (
        ("asa", "lab:albumin"),
        ("heart_rate", "lab:albumin"),
    )
    calm, racing = (
        bundled(fitted)
        .model()
        .predict([moment({"asa": 3.0}, [[rate, np.nan]] * 4, fitted.spec) for rate in (70, 115)])
    )
    assert racing.probability > 2 * calm.probability


def test_the_search_finds_the_depth_that_an_interaction_needs():
    spec = InputSpec((Factor("age_years"), Factor("lab:albumin"), Factor("measure:same")))
    data = cohort(
        lambda facts, _: 5 * ((facts["age_years"] > 45) == ("lab:albumin" in facts)) - 2.5, 600, spec
    )
    fixed = {"feature_fraction": 1.0}
    settings = {"grid": [{"max_depth": [1, 2], "feature_fraction": [0.5]}], "parameters": fixed}
    found = search(TrainingRows.of(data), read_settings(settings), 0)
    assert found["max_depth"] > 1 and found["feature_fraction"] == 1
    model = bundled(gbdt.fit(data, QUICK | {"parameters": fixed}, seed=0)).model()
    assert next(iter(interactions(model.booster, model.spec.facts))) == "age_years and lab:albumin"


def test_test_labels_cannot_reach_a_held_out_score(data):
    settings = QUICK | {"validation": "2:1", "top": 3, "grid": [{"max_depth": [2, 4]}]}
    first = gbdt.fit(data, settings, seed=0).held_out
    flipped = [replace(c, label=c.label != (n >= first.cases.min())) for n, c in enumerate(data.cases)]
    second = gbdt.fit(replace(data, cases=flipped), settings, seed=0).held_out
    assert (first.probabilities == second.probabilities).all() and (
        first.thresholds == second.thresholds
    ).all()
    assert auroc(data.labels[first.cases], first.probabilities) > 0.8


def test_splits_keep_a_patient_on_one_side(data):
    returning = replace(data, cases=[replace(c, patient=f"p{n % 1_100}") for n, c in enumerate(data.cases)])
    folds, in_time = returning.folds(6, 0), returning.by_date(1 / 3)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(1_500))
    assert in_time.train.tolist() == list(range(500)) and in_time.test.tolist() == list(range(500, 1_100))
    for train, test in folds:
        assert not set(returning.take(train).patients) & set(returning.take(test).patients)


@pytest.mark.parametrize("local_fit", ["recalibrate", "fine-tune"])
def test_a_local_fit_corrects_the_rate_and_only_fine_tuning_learns_anything_new(bundle, local_fit):
    site = cohort(
        lambda facts, peak: usual(facts, peak) - 2 + 0.08 * (facts["age_years"] - 55),
        spec=bundle.manifest.inputs,
    )
    fitted = gbdt.refit(bundle, site, QUICK | {"local_fit": local_fit}, seed=0)
    assert fitted.held_out.probabilities.mean() == pytest.approx(site.labels.mean(), abs=0.02)
    model = bundled(fitted).model()
    young, old = model.predict(
        [moment({"asa": 3.0, "age_years": age}, (), model.spec) for age in (30.0, 80.0)]
    )
    assert (old.probability > 4 * young.probability) == (local_fit == "fine-tune")


def test_trees_that_do_not_fit_the_manifest_are_refused(bundle):
    other = msgspec.structs.replace(bundle.manifest, inputs=SPEC)
    with pytest.raises(InvalidInput, match="not trained on its manifest's inputs"):
        Bundle.of(other, bundle.files).model()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"validation": "10fold"}, "must be 2-fold to 20-fold"),
        ({"depth": 3}, "depth"),
        ({"parameters": {"objective": 1}}, "no parameter objective"),
        ({"parameters": {"learning_rate": 0}}, "> 0.*learning_rate"),
        ({"parameters": {"max_depth": -1}}, ">= 1.*max_depth"),
        ({"grid": [{"feature_fraction": [0.3, 30]}]}, "<= 1.*feature_fraction"),
    ],
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(InvalidInput, match=rf"\[gbdt\].*{cause}"):
        read_settings(settings)
