"""The short form of `make chaos`, and proof that its checker can fail."""

import pytest

from chaos.campaign import main
from chaos.run import Run
from support.services import Unavailable

SHORT = (
    "kill sequencer amid journal", "join or leave", "pause scorer before changelog", "kill a broker",
    "kill matcher before ack", "database outage", "empty changelog", "registry outage", "upgrade",
    "kill sink before ack", "compacted changelog",
)  # fmt: skip


def test_nothing_is_lost_or_wrong(capsys, missing):
    try:
        main(["--seeds=1", *(f"--only={fault}" for fault in SHORT)])
    except Unavailable as why:
        missing(str(why))
    report = capsys.readouterr().out
    assert report.splitlines()[-1] == f"{len(SHORT)} faults, 0 lost, 0 wrong", report


@pytest.mark.parametrize(
    ("build", "faults", "side", "finding"),
    [
        ("acks-early", ["kill sequencer before journal"], "lost", "is not accounted for"),
        ("ignores-repeats", ["kill scorer before alerts"] * 2, "wrong", "a replay differs"),
    ],
)
def test_the_checker_fails_a_broken_build(broker, postgres, tmp_path, build, faults, side, finding):
    verdict = Run(1, tmp_path, broker, postgres, build).play(faults)
    assert any(finding in line for line in getattr(verdict, side)), verdict
