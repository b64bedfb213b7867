"""`periop train` and `periop study`, from files and archives to bundles."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from scipy.special import expit
from typer.testing import CliRunner

from periop.app.cli import app
from periop.app.commands.flags.training_data import read_config
from periop.evaluation.studies.reference_scores import CARES, SORT
from periop.evaluation.table_set import score_table
from periop.evaluation.training_config import TrainingConfig
from periop.evaluation.training_set import training_set
from periop.feeds.archiving import archive_recordings
from periop.feeds.simulator.suite import Suite
from periop.models.bundle import Bundle
from periop.models.gbdt.rows import TrainingRows
from periop.models.metrics import auroc
from periop.models.roster import Roster
from periop.schemas import his
from periop.schemas.checks import checked
from periop.schemas.patients import pseudonym
from periop.schemas.record import InvalidInput
from periop.storage.archive import Archive
from periop.storage.pins import key_pin
from periop.streams.engine import Engine
from support.theatre import KEY, event, facts, numbered, risks

EXAMPLES = Path(__file__).parents[2] / "examples"
NOW = 2**41
QUICK = """
[gbdt]
validation = "3-fold"
inner_folds = 2
parameters = { learning_rate = 0.2 }
grid = [{ max_depth = [2] }]
"""
LAYOUT = """
[table]
label = "Died"
patient = "MRN"
date = "Day"
factors = [
    "Age",
    { column = "ASA class", fact = "asa", cuts = [2, 3, 4], grades = ["I", "II", "III", "IV-V"] },
    { column = "Hb", fact = "lab:haemoglobin", unit = "g/dL" },
    { column = "CHF", fact = "has:heart_failure" },
    { column = "Ward", fact = "team" },
]
"""
EVERY_COLUMN = '[table]\nlabel = "Died"\npatient = "MRN"\ndate = "Day"\nwithout = ["ASA class"]\n'


def periop(*words, key=None):
    env = {"PERIOP_PSEUDONYM_KEY": key, "PERIOP_SETTINGS": None}
    result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False, env=env)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def records(count=1_200, seed=0, shift=0):
    random = np.random.default_rng(seed)
    for n in range(count):
        age, asa, hb, chf = (
            random.integers(20, 90),
            random.integers(4),
            random.uniform(7, 16),
            random.random() < 0.2,
        )
        died = random.random() < expit(shift - 3.5 + 0.8 * asa + 0.04 * (age - 55) - 0.3 * (hb - 12) + chf)
        yield {
            "MRN": f"{seed}-{n // 2}",
            "Day": f"{2020 + n * 3 // count}-03-{1 + n % 28:02}",
            "Age": age,
            "ASA class": ("I", "II", "III", "IV-V")[asa],
            "Hb": f"{hb:.1f}" if n % 9 else "",
            "CHF": "yes" if chf else "no",
            "Ward": "ABC"[n % 3],
            "Died": "Yes" if died else "No",
        }


@pytest.fixture
def table(tmp_path):
    def write(rows, layout=LAYOUT, name="t.csv", above="", **dialect):
        rows = list(rows)
        with (tmp_path / name).open("w", newline="") as file:
            file.write(above)
            writer = csv.DictWriter(file, rows[0], **dialect)
            writer.writeheader()
            writer.writerows(rows)
        (tmp_path / "t.toml").write_text(layout + QUICK)
        return "--table", tmp_path / name, "--config", tmp_path / "t.toml"

    return write


@pytest.fixture
def train(tmp_path):
    def run(*source, outcome="death-30d", out="bundle", key=None):
        report = periop(
            "train", "--outcome", outcome, "--method", "gbdt", *source, "--out", tmp_path / out, key=key
        )
        return report, Bundle.read(tmp_path / out)

    return run


def live(bundle, *bodies):
    entry = facts(*(checked(event(body, 0, str(n)), NOW, KEY) for n, body in enumerate(bodies)))
    return risks(Engine([bundle.model()]).fold(numbered([entry])))[-1]


def test_a_bundle_from_a_table_gives_the_same_score_live(table, train):
    report, bundle = train(*table(records()))
    assert report["auroc"] > 0.78 and report["hl_p"] > 0.01 and report["provenance"] == "site"
    row = {
        "MRN": "new",
        "Day": "",
        "Age": 71,
        "ASA class": "iv-v",
        "Hb": 9.5,
        "CHF": "Y",
        "Ward": "B",
        "Died": "",
    }
    [scored] = score_table(bundle, table([row], name="one.csv")[1])
    score = live(
        bundle,
        his.PatientFacts(71),
        his.Assessment(5, comorbidities={"Heart failure": True}),
        his.LabResult("haemoglobin", 95, "g/L"),
        his.Booking(team="b"),
    )
    assert (scored.label, scored.trained_on, score.missing) == (None, False, ())
    assert score.probability == pytest.approx(scored.probability, abs=1e-6) and score.probability > 0.5


def test_the_same_table_however_saved_gives_the_same_bundle_and_another_seed_does_not(table, train):
    _, clean = train(*table(records()))
    european = ({k.upper(): str(v).replace(".", ",").upper() for k, v in row.items()} for row in records())
    source = table(european, above="Audit of operations\n\n", delimiter=";")
    assert train(*source)[1].digest == clean.digest
    assert train(*source, "--seed", 1)[1].files["trees.txt"] != clean.files["trees.txt"]


def test_a_blank_label_is_left_out_not_counted_as_survival(table, train):
    report, _ = train(*table(row | {"Died": row["Died"] if n % 4 else ""} for n, row in enumerate(records())))
    assert (report["operations"], report["left_out"]["no label"]) == (900, 300)


def test_a_row_of_units_does_not_disguise_the_training_table(table, train):
    _, bundle = train(*table(records()))
    units = dict.fromkeys(next(records()), "")
    again = table([units | {"MRN": "id"}, *records()], name="again.csv")[1]
    assert all(row.trained_on for row in score_table(bundle, again))


def test_the_summary_names_the_values_and_columns_that_were_not_used(table, tmp_path):
    rows = (row | {"CHF": "", "Age": 999 if n < 3 else row["Age"]} for n, row in enumerate(records()))
    words = "train", "--outcome", "death-30d", "--method", "gbdt", *table(rows), "--out", tmp_path / "b"
    said = CliRunner().invoke(app, [*map(str, words)]).output
    assert "took 3 implausible values of Age as missing" in said
    assert said.endswith(": has:heart_failure\n")


def test_a_sites_patients_are_remembered_only_under_its_key(table, train, tmp_path):
    source = table(records())
    _, bundle = train(*source, key=KEY.decode())
    assert not Roster.of(train(*source)[1].files).digests and not list(tmp_path.glob("bundle/patients*"))
    roster = Roster.of(bundle.files)
    assert pseudonym("0-7", KEY) in roster and "0-7" not in roster
    mixed = table([*records(4), *records(4, seed=1)], name="mixed.csv")[1]
    assert [row.trained_on for row in score_table(bundle, mixed, key=KEY)] == [True] * 4 + [False] * 4


@pytest.mark.parametrize(
    "leak",
    [
        lambda n, died: "dead" if died else "home",
        lambda n, died: n % 30 if died else "",
        lambda n, died: n % 900 + 5_000 * died,
        lambda n, died: 2 * n + 601 * died,
        lambda n, died: 5 if died else (1, 9)[n % 2],
        lambda n, died: "sepsis" if died and n % 2 else "",
    ],
)
def test_a_column_that_gives_the_outcome_away_stops_the_run(table, train, leak):
    rows = [row | {"Later": leak(n, row["Died"] == "Yes")} for n, row in enumerate(records(shift=-0.5))]
    with pytest.raises(InvalidInput, match="Later gives the outcome away"):
        train(*table(rows, EVERY_COLUMN))
    assert train(*table(rows, 'not_leaks = ["Later"]\n' + EVERY_COLUMN))[0]["auroc"] > 0.8


def test_race_is_never_an_input(table, train):
    rows = [row | {"RaceCategory": row["Ward"], "Tracheostomy": row["CHF"]} for row in records()]
    assert train(*table(rows, EVERY_COLUMN))[1].manifest.inputs.facts == (
        "age_years", "measure:hb", "measure:chf", "grade:ward", "measure:tracheostomy",
    )  # fmt: skip
    with pytest.raises(InvalidInput, match="never scores by race"):
        train(*table(rows, LAYOUT.replace('"Ward"', '"RaceCategory"')))


@pytest.mark.parametrize(
    ("change", "layout", "message"),
    [
        ({"Died": "maybe"}, LAYOUT, r"'maybe' is neither yes nor no .*row 7\)"),
        ({"ASA class": "VII"}, LAYOUT, r"ASA class 'VII' .*row 7\)"),
        ({"ASA class": "1"}, LAYOUT, r"ASA class '1' .*row 7\)"),
        ({"Hb": "low"}, LAYOUT, r"Hb 'low' is not a number .*row 7\)"),
        ({}, LAYOUT.replace(', unit = "g/dL"', ""), "is Hb in another unit"),
        ({}, LAYOUT.replace("g/dL", "stone"), "it is accepted in"),
        ({}, LAYOUT.replace('"team"', '"teem"'), "no fact teem"),
        ({}, LAYOUT.replace('"Age"', '"Weight"'), "no column 'Weight'"),
        ({}, LAYOUT.replace('"Age"', '"Died"'), "cannot be a factor"),
        ({}, "min_events = 500\n" + LAYOUT, "too few events"),
        ({}, "", r"\[table\]"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused_with_the_cause(table, train, change, layout, message):
    with pytest.raises(InvalidInput, match=message):
        train(*table((row | change if n == 5 else row for n, row in enumerate(records())), layout))


def test_another_folder_is_not_written_into(table, train, tmp_path):
    with pytest.raises(InvalidInput, match="is not a bundle"):
        train(*table(records()), out=".")


def test_a_path_that_cannot_hold_a_bundle_is_refused_before_the_data_is_read():
    for out, fault in (("shipped:mine", InvalidInput), (f"{__file__}/bundle", OSError)):
        with pytest.raises(fault, match=r"shipped:mine|test_train\.py"):
            periop("train", "--outcome", "pain", "--method", "gbdt", "--out", out)


def test_under_another_key_an_evaluation_says_that_it_cannot_tell_training_patients(table, train, tmp_path):
    train(*table(records()), key=KEY.decode())
    mixed = table([*records(40), *records(40, seed=1)], name="mixed.csv")[1]
    words = "evaluate", "--model", tmp_path / "bundle", "--table", mixed, "--draws", 20
    for key, left_out in ((KEY.decode(), 40), (None, 0), ("another key, as long as the first", 0)):
        env = {"PERIOP_PSEUDONYM_KEY": key}
        said = CliRunner().invoke(app, [*map(str, words), "--out", f"{tmp_path}/r.html"], env=env).output
        assert f"Left out: {left_out} of training patients" in said
        assert ("cannot recognise its training patients" in said) == (not left_out)


def test_recalibration_follows_the_sites_rate_and_keeps_the_trees(table, train, tmp_path):
    _, first = train(*table(records(), 'provenance = "public"\n' + LAYOUT))
    healthier = table(records(seed=1, shift=-1.5), name="site.csv")[1]
    report = periop("train", "--from", tmp_path / "bundle", "--table", healthier, "--out", tmp_path / "local")
    assert report["observed_to_expected"] == pytest.approx(1, abs=0.1) and report["provenance"] == "site"
    local = Bundle.read(tmp_path / "local")
    before, after = ([row.probability for row in score_table(b, healthier)] for b in (first, local))
    assert np.mean(after) < 0.6 * np.mean(before) and (np.argsort(before) == np.argsort(after)).all()


def test_a_bundle_is_not_recalibrated_on_its_own_patients(table, train, tmp_path):
    train(*table(records()), key=KEY.decode())
    source = table([*records(), *records(400, seed=1)], name="later.csv")
    report, _ = train(*source, "--from", tmp_path / "bundle", out="local", key=KEY.decode())
    assert report["trained_operations"] == 400
    with pytest.raises(InvalidInput, match="1,200 left out: the bundle was trained on the patient"):
        train(*table(records()), "--from", tmp_path / "bundle", out="local")


def test_asa_class_is_known_by_its_column_and_read_in_roman_numerals(table, train):
    rows = [row | {"ASA class": row["ASA class"].removesuffix("-V")} for row in records()]
    source = table(rows, '[table]\nlabel = "Died"\nfactors = ["ASA class"]\n')
    scored = score_table(train(*source)[1], source[1])
    assert {(row["ASA class"], found.facts["asa"]) for row, found in zip(rows, scored, strict=True)} == {
        ("I", 1), ("II", 2), ("III", 3), ("IV", 4),
    }  # fmt: skip


def test_shuffled_labels_give_chance_from_a_table(table, train):
    rows = list(records(3_000))
    shuffled = np.random.default_rng(0).permutation([row["Died"] for row in rows])
    report, _ = train(*table(row | {"Died": died} for row, died in zip(rows, shuffled, strict=True)))
    assert report["auroc"] == pytest.approx(0.5, abs=0.05)


def test_the_study_gives_every_mode_baseline_and_figure(table, tmp_path):
    noise = np.random.default_rng(0).integers(9, size=(500, 12))
    rows = [row | {f"x{i}": x for i, x in enumerate(xs)} for row, xs in zip(records(500), noise, strict=True)]
    layout = LAYOUT.replace(
        '"Age",', '"Age", { column = "Age", cuts = [65] }, ' + "".join(f'"x{i}", ' for i in range(12))
    )
    found = periop(
        "study", "nl-src", *table(rows, layout), "--mode", "2:1", "--figures", tmp_path / "figures"
    )
    compared, importance, _ = found["tables"]
    areas = {row["Model"]: row["AUROC"] for row in compared["rows"]}
    models = {"NL-SRC", "logistic regression", "SVM", "CART", "random forest", "XGBoost"}
    assert areas.keys() >= models | {f"{name}, top 15" for name in models} | {"NL-SRC, numbers first"}
    assert all(area["low"] < area["value"] < area["high"] and area["value"] > 0.55 for area in areas.values())
    assert {row["Factor"] for row in importance["rows"][:2]} == {"asa", "lab:haemoglobin"}
    assert {file.name for file in (tmp_path / "figures").iterdir()} == {"importance.svg", "tree.svg"}


def test_published_scores_by_hand():
    patient = {
        "age_years": 80.0, "asa": 4.0, "urgency": "urgent", "emergency": 1.0, "sex": "male",
        "classes": frozenset({"vascular"}), "magnitude": "complex", "has:cancer": 0.0,
        "grade:anaemia": "mild", "lab:rdw": 15.7,
    }  # fmt: skip
    assert SORT.total(patient) == pytest.approx(-7.366 + 2.388 + 1.657 + 0.712 + 0.381 + 1.591)
    assert CARES.total(patient) == 8 + 5 + 2 + 11 + 5 + 2


@pytest.fixture(scope="module")
def simulated():
    return list(Suite(240, seed=3, sample_period_s=60, minutes=40).recordings())


def archived(recordings, folder, source="simulator"):
    url = f"sqlite:///{folder}/archive.db"
    archive_recordings(recordings, Archive.open(url, create=True), source, KEY, NOW)
    return url


@pytest.fixture(scope="module")
def archive(simulated, tmp_path_factory):
    """As if it had come through Kafka, where no topic says that it is simulated."""
    return archived(simulated, tmp_path_factory.mktemp("archive"), "periop.his")


def test_training_sees_what_the_live_engine_shows_and_simulated_stays_simulated(archive, train, tmp_path):
    (tmp_path / "c.toml").write_text('provenance = "site"\n' + QUICK)
    report, bundle = train("--database", archive, "--config", tmp_path / "c.toml", outcome="pain")
    assert report["provenance"] == "simulated" and report["auroc"] > 0.65
    store, model = Archive.open(archive), bundle.model()
    rows = store.operations()[:5]
    cohort = training_set(store, "pain", "gbdt", TrainingConfig(), spec=model.spec, rows=rows).cohort
    for case, journal in zip(cohort.cases, store.journals([row.operation_id for row in rows]), strict=True):
        scores = {score.event_time: score.probability for score in risks(Engine([model]).fold(journal))}
        assert case.patient in Roster.of(bundle.files) and 1 < len(case.moments) <= 8
        for inputs, prediction in zip(case.moments, model.predict(case.moments), strict=True):
            assert scores[inputs.at] in (None, round(prediction.probability, 6))
        elapsed = case.statics[:, [factor.fact for factor in model.spec.factors].index("elapsed_min")]
        assert not (elapsed > 5 * np.arange(1, len(elapsed) + 1) + 1).any()


def test_shuffled_labels_give_chance_from_an_archive(simulated, train, tmp_path):
    def with_random_pain(recording, score):
        events = [
            msgspec.structs.replace(e, pain=his.PainScore(score)) if e.pain else e for e in recording.events
        ]
        return replace(recording, events=events)

    scores = np.random.default_rng(0).choice([0, 8], len(simulated))
    url = archived(map(with_random_pain, simulated, scores.tolist()), tmp_path)
    (tmp_path / "c.toml").write_text(QUICK)
    report, _ = train("--database", url, "--config", tmp_path / "c.toml", outcome="pain")
    assert report["auroc"] == pytest.approx(0.5, abs=0.1)


def test_deaths_without_the_survivors_follow_up_stop_the_run(simulated, train, tmp_path):
    lost = [
        replace(r, events=[e for e in r.events if n % 3 == 0 or not e.follow_up])
        for n, r in enumerate(simulated)
    ]
    with pytest.raises(InvalidInput, match="would overstate the risk"):
        train("--database", archived(lost, tmp_path))


def test_a_tables_configuration_does_not_describe_the_archive(archive, tmp_path):
    words = "train", "--outcome", "death-30d", "--method", "gbdt", "--database", archive, "--out", tmp_path
    result = CliRunner().invoke(app, [*map(str, words), "--config", str(EXAMPLES / "cares.toml")])
    assert result.exit_code == 2 and "name it with --table" in result.output


@pytest.mark.parametrize("method", ["gbdt", "doseformer"])
def test_a_mistyped_setting_is_found_before_the_archive_is_replayed(archive, method):
    config, told = TrainingConfig(**{method: {"epoch": 3}}), []
    with pytest.raises(InvalidInput, match=rf"\[{method}\].*epoch"):
        training_set(Archive.open(archive), "pain", method, config, progress=lambda *step: told.append(step))
    assert told == []


def test_a_training_set_is_the_same_on_any_number_of_cores(archive, monkeypatch):
    def built(cores):
        monkeypatch.setenv("OMP_NUM_THREADS", cores)
        return training_set(Archive.open(archive), "pain", "gbdt", TrainingConfig())

    one, two = built("1"), built("2")
    assert one.cohort.patients == two.cohort.patients and one.key_pin == key_pin(KEY)["pseudonym key"]
    np.testing.assert_array_equal(
        TrainingRows.of(one.cohort, 0.5).values, TrainingRows.of(two.cohort, 0.5).values
    )


def test_an_input_that_no_operation_has_is_an_error(archive, train, tmp_path):
    (tmp_path / "c.toml").write_text('[inputs]\nchannels = ["heart_rat"]')
    with pytest.raises(InvalidInput, match=r"names heart_rat, .*heart_rate"):
        train("--database", archive, "--config", tmp_path / "c.toml", outcome="pain")


def test_the_shipped_death_bundle_scores_a_stream_of_facts():
    bundle = Bundle.read("shipped:death-30d")
    well = his.PatientFacts(35, his.Sex.FEMALE), his.Assessment(1, his.Urgency.ELECTIVE)
    ill = his.PatientFacts(86, his.Sex.MALE), his.Assessment(4, his.Urgency.URGENT, {"heart_failure": True})
    labs = his.LabResult("haemoglobin", 8.5, "g/dL"), his.LabResult("creatinine", 2.4, "mg/dL")
    assert live(bundle, *well).probability < 0.002
    assert live(bundle, *ill, *labs).probability > 0.1
    assert not {"grade:anaemia", "lab:egfr"} & set(live(bundle, *ill, *labs).missing)
    assert live(bundle, his.Assessment(4)).reason == "TOO_FEW_FACTS"


def test_the_shipped_death_bundle_is_the_one_that_its_example_describes(data):
    layout = read_config(EXAMPLES / "cares.toml").table
    rows = score_table(Bundle.read("shipped:death-30d"), data / "cares/cares.csv.gz", layout)
    assert (len(rows), sum(row.label for row in rows)) == (90_785, 539) and rows[0].trained_on
    assert auroc([row.label for row in rows], [row.probability for row in rows]) > 0.945
