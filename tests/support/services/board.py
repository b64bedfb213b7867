"""`periop board` or `periop demo` as a real process, and Chromium to look at it."""

import re
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from . import Unavailable
from .workers import PERIOP


@contextmanager
def serving(*arguments, env=None):
    """Gives the process, and the URL that it printed."""
    with subprocess.Popen(
        [*PERIOP, *map(str, arguments)], env=env, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield (
                process,
                next(found[0] for line in process.stdout if (found := re.search(r"https?://\S+", line))),
            )
        finally:
            process.kill()


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        raise Unavailable("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
