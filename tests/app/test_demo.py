import json
import sqlite3
import subprocess

from support.services.workers import PERIOP


def test_the_demo_scores_every_operation_and_its_archive_replays(tmp_path):
    demo = [
        *PERIOP,
        "demo",
        "--operations",
        "20",
        "--seed",
        "1",
        "--speed",
        "max",
        "--no-board",
        "--dir",
        tmp_path,
    ]
    assert "20 simulated operations finished" in subprocess.check_output(demo, text=True)

    archive = sqlite3.connect(tmp_path / "archive.db")
    for table in ("pain_risk", "surgical_risk"):
        scored = f"SELECT count(DISTINCT operation_id) FROM {table} WHERE probability IS NOT NULL"
        assert archive.execute(scored).fetchone() == (20,)
    assert archive.execute("SELECT count(*) FROM dead_letters").fetchone() == (0,)
    raised, cleared = archive.execute(
        "SELECT sum(state = 'RAISED'), sum(state = 'CLEARED') FROM alerts"
    ).fetchone()
    assert raised == cleared > 0

    verify = [*PERIOP, "replay", "--verify", "--json", "--database", f"sqlite:///{tmp_path}/archive.db"]
    report = json.loads(subprocess.check_output(verify))
    assert report["compared"] > 500
    assert report["mismatched"] == report["pending"] == 0

    again = subprocess.run(demo, capture_output=True, text=True, check=False)
    assert again.returncode == 1
    assert "give the demo an empty --dir" in again.stderr
