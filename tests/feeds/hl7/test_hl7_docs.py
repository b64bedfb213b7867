"""docs/hl7.md's walk-through, run as it is written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from support.services import free_port
from support.services.workers import environment

ROOT = Path(__file__).parents[3]
AWAIT_LISTENER = (
    'until (: < "/dev/tcp/127.0.0.1/$PERIOP_HL7_PORT") 2> /dev/null; do kill -0 $!; sleep 0.2; done\n'
)


def test_the_walk_through_ends_in_a_score(cluster, tmp_path):
    *setup, last = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "hl7.md").read_text(), re.DOTALL)
    script = "".join(["set -e\ntrap 'kill $(jobs -p); wait' EXIT\n", *setup, AWAIT_LISTENER, last])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = environment(cluster, hl7_port=free_port())
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    command = ["timeout", "300", "bash", "-c", script]
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '[codes]\n"ALB" = "ignore"  # Albumin\n' in done.stderr
    assert done.stdout.count(": accepted") == 8
    score = json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))
    assert (score["operation_id"], score["location"], score["provenance"]) == ("CASE-1", "OR-3", "SIMULATED")
    assert 0 < score["probability"] < 1
