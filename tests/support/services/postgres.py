"""PostgreSQL in a temporary folder. It refuses to run as root, so root runs it as nobody."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg

from . import Unavailable, free_port


def _programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if found[-1] is None:
        raise Unavailable("PostgreSQL's initdb is not installed")
    return Path(found[-1]).resolve().parent


class Postgres:
    """`with Postgres() as server:` serves at `server.url`."""

    def __init__(self):
        self.programs, self.port = _programs(), free_port()
        self.url = f"postgresql://periop@127.0.0.1:{self.port}/postgres"
        self.user = "nobody" if os.geteuid() == 0 else None

    def _run(self, program, *arguments, check=True):
        command = [self.programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, check=check, user=self.user, cwd=self.folder, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -c max_connections=200"
        self._run("pg_ctl", "-w", "-l", self.folder / "server.log", "-o", options, "start")

    def kill(self):
        self._run("pg_ctl", "-w", "-m", "immediate", "stop", check=False)

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="periop-postgres-"))
        if self.user:
            shutil.chown(self.folder, self.user)
        self._run("initdb", "-U", "periop", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)


@contextmanager
def new_database(server_url):
    name = f"periop_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    try:
        yield f"{server_url.rpartition('/')[0]}/{name}"
    finally:
        with psycopg.connect(server_url, autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
