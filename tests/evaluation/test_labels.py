import pytest

from periop.evaluation.labels import archive_labels, label
from periop.schemas import his
from periop.schemas.outcomes import LabelRule
from periop.schemas.timeline import standing
from periop.storage.archive import Archive
from support.archives import store
from support.theatre import event, facts, minute, numbered, step

DAY = 1_440
OPERATION = [step("IN_ROOM", 0), step("AWAKE", 60)]


def pain(score, at, **envelope):
    return event(his.PainScore(score), at, **envelope)


@pytest.mark.parametrize(
    ("outcome", "later", "expected"),
    [
        ("pain", [pain(4, 90)], True),
        ("pain", [pain(3, 70), pain(9, 91)], False),
        ("pain", [pain(9, 59), pain(1, 65), step("OUT_OF_RECOVERY", 80)], False),
        ("pain", [pain(3, 70)], None),
        ("pain", [pain(1, 95), step("OUT_OF_RECOVERY", 120)], None),
        ("pain", [pain(8, 70), pain(2, 70, revision=1), step("OUT_OF_RECOVERY", 120)], False),
        ("pain", [pain(8, 70), event(his.Cancellation(), 30)], None),
        ("death-30d", [event(his.Death(), 30 * DAY)], True),
        ("death-30d", [event(his.Discharge(False), DAY)], True),
        ("death-30d", [event(his.Death(), 30 * DAY + 1)], False),
        ("death-30d", [event(his.FollowUp(), 30 * DAY)], False),
        ("death-30d", [event(his.Discharge(), 3 * DAY), event(his.FollowUp(), 29 * DAY)], None),
        ("death-30d", [event(his.Death(), DAY, "d"), event(his.Withdrawal(), DAY, "d", revision=1)], None),
        ("in-hospital-death", [event(his.Discharge(False), 50 * DAY)], True),
        ("in-hospital-death", [event(his.Death(True), DAY)], True),
        ("in-hospital-death", [event(his.Death(), DAY), event(his.Discharge(), DAY)], True),
        ("in-hospital-death", [event(his.Discharge(), DAY), event(his.Death(True), 9 * DAY)], False),
        ("in-hospital-death", [event(his.Discharge(), -DAY)], None),
        ("in-hospital-death", [event(his.Death(), DAY)], None),
        ("icu-stay", [event(his.IcuStay(5), DAY)], True),
        ("icu-stay", [event(his.IcuStay(0), DAY)], False),
        ("icu-stay", [event(his.Discharge(), DAY)], None),
    ],
)
def test_label(outcome, later, expected):
    assert label(outcome, standing([*OPERATION, *later]), minute(0)) is expected


def test_the_definitions_are_settable():
    events = standing([*OPERATION, pain(5, 70), pain(7, 100), event(his.IcuStay(20), DAY)])
    assert label("pain", events, 0, LabelRule(pain_score=6)) is False
    assert label("pain", events, 0, LabelRule(pain_score=6, pain_within_min=45)) is True
    assert label("icu-stay", events, 0, LabelRule(icu_over_hours=24)) is False


@pytest.fixture
def labels_of(tmp_path):
    def labels(outcome, operations, chosen=None):
        """Each operation is its patient, its day and then its events' bodies with their days."""
        archive = Archive.open(f"sqlite:///{tmp_path}/a.db", create=True)
        for name, (patient, day, *later) in operations.items():
            events = [(his.Milestone(his.Step.IN_ROOM), day), *later]
            entry = facts(*(event(body, at * DAY, operation=name, patient_id=patient) for body, at in events))
            store(archive, numbered([entry]))
        rows = [row for row in archive.operations() if row.operation_id in (chosen or operations)]
        return archive_labels(archive, rows, outcome)

    return labels


def test_a_death_filed_on_one_operation_counts_for_the_patients_others(labels_of):
    operations = {
        "early": ("p", 0),
        "near": ("p", 25),
        "last": ("p", 40, (his.Death(True), 45)),
        "other": ("q", 0, (his.FollowUp(), 90)),
        "lost": ("r", 0),
    }
    found = labels_of("death-30d", operations, ["early", "near", "other", "lost"])
    assert {name: had for name, (_, had, _) in found.items()} == {
        "early": False, "near": True, "other": False, "lost": None,
    }  # fmt: skip


def test_merged_ids_are_one_patient(labels_of):
    operations = {"a": ("old", 0), "b": ("new", 1, (his.PatientMerge("old"), 1), (his.Discharge(False), 5))}
    assert labels_of("in-hospital-death", operations) == dict.fromkeys("ab", ("new", True, {"old", "new"}))


def test_an_early_death_waits_until_the_survivors_beside_it_can_be_known(labels_of):
    operations = {"old": ("p", 0, (his.Death(), 2)), "new": ("q", 40, (his.Death(), 42)), "well": ("r", 40)}
    assert [had for _, had, _ in labels_of("death-30d", operations).values()] == [True, None, None]


def test_a_death_does_not_cross_a_merge_that_only_one_journal_saw_withdrawn(archive):
    def merged(operation, patient):
        entered = event(his.Milestone(his.Step.IN_ROOM), 0, operation=operation, patient_id=patient)
        return entered, event(his.PatientMerge("ann"), 1, "merge", operation, patient_id="bea")

    parted = event(his.Withdrawal(), 1, "merge", "b", revision=1)
    died = event(his.Discharge(alive=False), DAY, operation="b", patient_id="bea")
    store(archive, numbered([facts(*merged("a", "ann")), facts(*merged("b", "bea"), parted, died)]))
    found = archive_labels(archive, archive.operations(), "in-hospital-death")
    assert {name: labelled[:2] for name, labelled in found.items()} == {
        "a": ("ann", None),
        "b": ("bea", True),
    }
