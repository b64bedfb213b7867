"""`periop watch`, its table and its FHIR."""

import json
import os
import pty
import subprocess
from io import StringIO

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from typer.testing import CliRunner

from periop.app.cli import app
from periop.app.display import display_text
from periop.app.display.live_table import LiveTable
from periop.app.display.suite import SuiteStatus
from periop.app.display.watching import Filter
from periop.schemas.outputs import AlertCause, Contribution, NoScore, Provenance, Trigger
from periop.schemas.record import DAY
from periop.schemas.timeline import Phase
from support.services.published import alert, announce, score
from support.services.workers import PERIOP, environment
from support.theatre import minute
from support.validators import faults


def watch(cluster, count, *flags):
    result = CliRunner().invoke(app, ["watch", "--limit", str(count), *flags], env=environment(cluster))
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def drawn(events, at_min=10, height=50, **options):
    table = LiveTable(lambda: minute(at_min), **options)
    for event in events:
        table.update(event)
    console = Console(file=StringIO(), width=120, height=height, force_terminal=True, color_system=None)
    console.print(table)
    return console.file.getvalue()


def at(at_min, probability=0.3, **changes):
    return score(at_min, probability, event_time=minute(at_min), **changes)


def test_json_lines_with_filters(cluster):
    elsewhere = score(1, 0.9, location="OR-2")
    announce(cluster, elsewhere, score(2, 0.1), score(3, None), high := score(4, 0.8), raised := alert(5))
    lines = watch(cluster, 2, "--from-start", "--theatre", "or-1", "--min-risk", "0.5")
    assert {(line["type"], line["event_id"], line["fresh"]) for line in lines} == {
        ("risk", high.event_id, True),
        ("alert", raised.event_id, True),
    }


def test_an_alert_is_seen_to_end_after_the_patient_has_moved(cluster):
    announce(cluster, alert(1), alert(2, "CLEARED", location="PACU-1"))
    lines = watch(cluster, 2, "--from-start", "--alerts", "--theatre", "OR-1")
    assert [line["state"] for line in lines] == ["RAISED", "CLEARED"]


def test_a_group_resumes_after_its_last_line(cluster):
    announce(cluster, score(1, 0.1), score(2, 0.2), score(3, 0.3))
    runs = [watch(cluster, count, "--group", cluster.group("log")) for count in (2, 1)]
    assert [[line["probability"] for line in lines] for lines in runs] == [[0.1, 0.2], [0.3]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--outcome nausea", "none of pain"),
        ("--format fhir --alerts", "nothing"),
        ("--format table --limit 1", "lines"),
    ],
)
def test_flags_that_could_only_mislead_are_refused(flags, message):
    result = CliRunner().invoke(app, ["watch", *flags.split()])
    assert result.exit_code == 2 and message in result.output


def test_fhir_is_valid_r4(cluster, missing):
    factors = Contribution("has:copd", "1", 0.4), Contribution("lab:albumin", None, -0.1)
    announce(
        cluster,
        score(1, 0.25),
        score(2, None, reason=NoScore.MONITOR_SILENT),
        score(3, 1.0, trigger=Trigger.CORRECTION, factors=factors, provenance=Provenance.SITE),
        score(4, 0.000001, trigger=Trigger.CLOSED),
        score(5, None, reason=NoScore.CANCELLED, phase=Phase.CANCELLED),
    )
    found = plain, absent, explained, *_ = watch(cluster, 5, "--from-start", "--format", "fhir")
    broken = {key: value for key, value in plain.items() if key != "subject"}
    *valid, invalid = faults("fhir", [*found, broken], missing)
    assert valid == [[]] * 5 and "subject" in invalid[0]
    assert [r["status"] for r in found] == ["preliminary", "preliminary", "corrected", "final", "cancelled"]
    assert plain["prediction"][0]["probabilityDecimal"] == 25
    assert "prediction" not in absent and absent["note"][0]["text"].startswith("No score: monitor silent")
    assert "COPD yes (+0.40); Albumin not known (-0.10)" in explained["prediction"][0]["rationale"]
    assert plain["meta"]["security"][0]["code"] == "HTEST" and "security" not in explained["meta"]


def test_on_a_terminal_it_shows_how_things_already_stand(cluster):
    announce(cluster, score(1, 0.62), alert(1))
    ours, theirs = pty.openpty()
    env = environment(cluster) | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    with subprocess.Popen([*PERIOP, "watch"], env=env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            shown = b""
            while not (b"62%" in shown and "▲ pain".encode() in shown):
                shown += os.read(ours, 65_536)
        finally:
            process.kill()
            os.close(ours)
    assert b"OR-1" in shown and b"trained on simulated data" in shown


def test_the_table_shows_trend_alert_and_age():
    row = drawn([at(0, 0.2), at(5, 0.6), alert(5, "ESCALATED", event_time=minute(5))]).splitlines()[2]
    assert row.split() == ["OR-1", "op", "Incision", "60%*", "↑", "▲▲", "pain", "5", "min"]


def test_an_old_score_is_not_shown_as_current():
    assert "overdue" in drawn([at(0), at(5)], at_min=25) and "30%" not in drawn([at(0), at(5)], at_min=25)
    assert "30%" in drawn([at(0), at(60)], at_min=110), "an hourly bundle is not yet due"


def test_silence_does_not_count_as_data():
    silent = at(9, None, trigger=Trigger.SILENCE, reason=NoScore.MONITOR_SILENT)
    technical = alert(9, subject="monitor", cause=AlertCause.MONITOR_SILENT, event_time=minute(9))
    shown = drawn([at(5), silent, technical])
    assert "5 min" in shown and "monitor silent" in shown and "30%" not in shown


def test_a_senders_text_stays_text():
    shown = drawn([at(5, location="[red]OR\x1b[2J")])
    assert "[red]OR" in shown and "\x1b" not in shown


def test_alerts_stay_on_a_screen_that_is_too_small():
    events = [at(5, operation=f"op{n}", location=f"OR-{n}") for n in range(200)]
    shown = drawn([*events, alert(5, operation="op199", location="OR-199")], height=20)
    assert "OR-199" in shown and "and 187 more" in shown and len(shown.splitlines()) < 20


def test_long_names_give_way_to_scores_and_alerts():
    long = {"operation": "x " * 100, "location": "y " * 100}
    _, _, row, _ = drawn([at(5, **long), alert(5, event_time=minute(5), **long)]).splitlines()
    assert "30%" in row and "▲ pain" in row


def test_a_row_leaves_when_it_no_longer_fits_the_filter():
    shows = Filter(min_risk=0.5).shows
    assert "OR-1" in drawn([at(0, 0.6)], shows=shows)
    assert "No open operations" in drawn([at(0, 0.6), at(5, 0.2)], shows=shows)


@given(st.randoms(use_true_random=False))
def test_the_suite_does_not_depend_on_order_or_repeats(random):
    events = [at(5 * n, n / 10) for n in range(8)]
    events += [alert(n, state, event_time=minute(n)) for n, state in ((11, "RAISED"), (21, "ESCALATED"))]

    def state(order):
        suite = SuiteStatus()
        for event in order:
            suite.update(event)
        (case,) = suite.open_operations(minute(40))
        return case.alerts, case.series["pain"].newest, case.series["pain"].points, case.data_at

    assert state(random.sample(events * 2, 2 * len(events))) == state(events)


def test_only_an_alert_keeps_a_quiet_operation_in_memory():
    suite = SuiteStatus()
    for event in (at(0), alert(1, operation="alerting", event_time=minute(0))):
        suite.update(event)
    suite.open_operations(minute(0) + DAY)
    assert list(suite.cases) == ["alerting"]


def test_a_percentage_never_reads_as_certain():
    shown = [display_text.percent(p) for p in (0, 0.0123, 0.09996, 0.5, 0.996)]
    assert shown == ["<0.1%", "1.2%", "10%", "50%", ">99%"]
