"""The manual's links lead somewhere, its commands exist, and its first example runs."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import select
from typer.main import get_command

from periop.app.cli import app
from periop.storage import tables
from periop.storage.archive import Archive
from support.services import wait_until
from support.services.workers import environment

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("models/shipped/*/*.md")]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pages
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pages
def test_commands_and_their_options_exist(page):
    for line in re.findall(r"^periop (.*)", page.read_text().replace("\\\n", ""), re.MULTILINE):
        command, words = get_command(app), re.split(r" [|#>&]", line)[0].split()
        while words and words[0] in getattr(command, "commands", ()):
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known | {"--help"}, line


def test_the_commands_for_your_own_servers_give_scores(cluster, database):
    (block,) = re.findall(
        r"```sh\n(export PERIOP_BROKER.*?)```", (ROOT / "docs/install.md").read_text(), re.S
    )
    script = "\n".join(line for line in block.splitlines() if not line.startswith("export"))
    variables = environment(cluster, database, http="127.0.0.1:0")
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    archive = Archive.open(database)

    def scored():
        assert shell.poll() is None
        with archive.engine.connect() as connection:
            return all(
                connection.scalar(select(table.c.event_id).where(table.c.probability > 0).limit(1))
                for table in (tables.pain_risk, tables.surgical_risk)
            )

    shell = subprocess.Popen(["bash", "-ec", script], env=variables, start_new_session=True)
    try:
        assert wait_until(scored, "both kinds of score", 300)
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
        archive.engine.dispose()
