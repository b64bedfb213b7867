from dataclasses import replace

import numpy as np
import pytest

from periop.models.doseformer import fit, refit
from periop.models.doseformer.features import Scale
from periop.models.metrics import auroc, observed_to_expected
from periop.schemas.record import InvalidInput
from support.made_up_cohort import QUICK, bundle_of, cohort

TRAIN, TEST = cohort(400), cohort(400, seed=1)


@pytest.fixture(scope="module")
def fitted():
    return fit(TRAIN, QUICK)


def scores(fitted, cases, moment=-1):
    batch = [replace(case.moments[moment], memo={}) for case in cases.cases]
    return [found.probability for found in bundle_of(fitted).model().predict(batch)]


def test_it_learns_from_the_vitals_and_the_facts_at_every_stage(fitted):
    assert auroc(TEST.labels, scores(fitted, TEST)) > 0.8
    assert auroc(TEST.labels, scores(fitted, TEST, moment=1)) > 0.75
    assert auroc(TRAIN.labels[fitted.held_out.cases], fitted.held_out.probabilities) > 0.75


def test_the_papers_loss_learns_too(fitted):
    squared = fit(TRAIN, QUICK | {"loss": "mse"})
    assert squared.files != fitted.files
    assert auroc(TEST.labels, scores(squared, TEST)) > 0.8


def test_shuffled_labels_teach_it_nothing_even_through_its_neighbours_outcomes():
    labels = np.random.default_rng(0).permutation(TRAIN.labels)
    shuffled = replace(
        TRAIN, cases=[replace(c, label=bool(y)) for c, y in zip(TRAIN.cases, labels, strict=True)]
    )
    shape = QUICK["shape"] | {"neighbour_outcomes": True}
    held_out = fit(shuffled, QUICK | {"folds": 2, "members": 2, "shape": shape}).held_out
    assert auroc(labels[held_out.cases], held_out.probabilities) == pytest.approx(0.5, abs=0.09)


def test_held_out_patients_shape_neither_weights_nor_scales_nor_graph(fitted):
    held_out = set(fitted.held_out.cases.tolist())
    altered = [
        replace(case, moments=(replace(case.last, bins=2 * case.last.bins),)) if index in held_out else case
        for index, case in enumerate(TRAIN.cases)
    ]
    assert fit(replace(TRAIN, cases=altered), QUICK).files == fitted.files
    graph = bundle_of(fitted).model().members[0].graph
    assert set(graph.owners) == set(
        graph.owners_of([p for i, p in enumerate(TRAIN.patients) if i not in held_out])
    )


@pytest.mark.parametrize("how", ["recalibrate", "fine-tune"])
def test_a_site_with_more_pain_is_fitted_locally(fitted, how):
    site, later = cohort(500, seed=2, shift=2.5), cohort(400, seed=3, shift=2.5)
    local = refit(bundle_of(fitted), site, {"refit": how, "epochs": 2})
    assert observed_to_expected(later.labels, scores(fitted, later)) > 1.3
    assert observed_to_expected(later.labels, scores(local, later)) == pytest.approx(1, abs=0.12)
    assert auroc(later.labels, scores(local, later)) > auroc(later.labels, scores(fitted, later)) - 0.03
    assert (local.files == fitted.files) == (how == "recalibrate")


def test_without_a_graph_there_are_no_neighbours_and_no_nodes():
    model = bundle_of(fit(cohort(60), {"epochs": 1, "shape": {"hidden": 8, "neighbours": 0}})).model()
    [found] = model.predict([replace(TEST.cases[0].last, final=True, memo={})])
    assert (found.neighbours, found.similar, found.embedding) == (0, (), None)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"epoch": 3}, "unknown field `epoch`"),
        ({"members": 6}, "a fold each"),
        ({"shape": {"theta": 1}}, "theta"),
    ],
)
def test_a_bad_setting_is_named(table, cause):
    with pytest.raises(InvalidInput, match=cause):
        fit(TRAIN, table)


def test_local_fitting_cannot_change_the_shape(fitted):
    with pytest.raises(InvalidInput, match="the bundle's"):
        refit(bundle_of(fitted), TRAIN, {"shape": {"hidden": 32}})


def test_a_scale_keeps_order_and_gaps_and_ignores_a_column_it_never_saw():
    random = np.random.default_rng(0)
    scale = Scale.fit(
        np.column_stack([random.lognormal(size=999), np.arange(999) % 9 == 0, np.full(999, np.nan)])
    )
    low, middle, wild, gap = scale(np.array([[0.2, 0, 5], [1, 1, 5], [1e9, 1, 5], [np.nan] * 3]))
    assert low[0] < middle[0] == pytest.approx(0, abs=0.15) and wild[0] < 3
    assert low[1] < 0 < middle[1]
    assert np.isnan([*gap, low[2]]).all()
