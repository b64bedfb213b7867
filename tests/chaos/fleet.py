"""The workers of one run."""

import json
import os
import signal
import urllib.error
import urllib.request
from contextlib import suppress
from itertools import count

from prometheus_client.parser import text_string_to_metric_families

from periop.schemas.record import HOUR
from support.services import wait_until
from support.services.workers import environment, total_lag

from .launcher import Controls, launch, processes

_numbers = count(1)


class Fleet:
    """Every worker runs every role. `arguments` are those of `periop run` for workers started from now on."""

    def __init__(self, cluster, database, folder, arguments, build="hurried", **settings):
        self.cluster, self.folder, self.arguments, self.build = cluster, folder, arguments, build
        self.environment = environment(cluster, database, http="127.0.0.1:0", **settings)
        self.controls = processes.RawValue(Controls)
        self.workers, self.logs = [], {}
        self.failures = []
        """The last words of each worker that ended though nobody had asked it to."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()

    def start(self):
        log = self.folder / f"{self.cluster.prefix}-{next(_numbers)}.log"
        log.touch()
        given = self.controls, [str(a) for a in self.arguments], self.environment, log, self.build
        worker = processes.Process(target=launch, args=given)
        worker.start()
        self.workers.append(worker)
        self.logs[worker] = log
        return worker

    def kill(self, worker):
        worker.kill()
        worker.join()
        self._ended(worker, -signal.SIGKILL)

    def kill_all(self):
        return [self.kill(worker) for worker in list(self.workers)]

    def stop(self, worker):
        worker.terminate()
        worker.join(120)
        worker.kill()
        worker.join()
        self._ended(worker, 0, -signal.SIGTERM)  # the second if it had not yet begun

    def refusal(self):
        """Start a worker that is expected to give up, and return its last words."""
        worker = self.start()
        worker.join(300)
        assert worker.exitcode == 1, self.logs[worker].read_text()
        self.workers.remove(worker)
        return self.said(worker)[-1]["message"]

    def said(self, worker):
        return [json.loads(line) for line in self.logs[worker].read_text().splitlines()]

    def get(self, worker, path):
        """The status and text of one of its probes."""
        lines = wait_until(
            lambda: [line for line in self.said(worker) if "probes" in line["logger"]], "probes"
        )
        try:
            with urllib.request.urlopen(lines[0]["message"].split()[-1] + path, timeout=120) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metrics(self, worker):
        """By name and label values."""
        families = text_string_to_metric_families(self.get(worker, "/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    def wait_ready(self):
        def ready():
            with suppress(OSError):  # one has just died
                return all(self.get(worker, "/ready")[0] == 200 for worker in self.workers)

        self.wait_for(ready, "readiness")

    def signal_all(self, number):
        for worker in filter(lambda worker: worker.is_alive(), self.workers):
            os.kill(worker.pid, number)

    def replace_dead(self):
        dead = [worker for worker in self.workers if not worker.is_alive()]
        for worker in dead:
            self._ended(worker, -signal.SIGKILL)
            self.start()
        return dead

    def _ended(self, worker, *expected):
        self.workers.remove(worker)
        if worker.exitcode not in expected:
            log = self.logs[worker]
            self.failures.append(f"exit code {worker.exitcode}: {log}: {log.read_text()[-1500:]}")

    def trap(self, step, number, timeout_s=120):
        """The first worker to reach `step` sends itself a signal. False if none did."""
        self.controls.signal, self.controls.step, started = number, step.encode(), len(self.logs)
        try:
            self.wait_for(lambda: not self.controls.step, step, timeout_s)
        except TimeoutError:
            self.controls.step = b""
            return False
        return number != signal.SIGKILL or self.wait_for(lambda: len(self.logs) > started, "its successor")

    def wait_for(self, condition, what, timeout_s=300):
        def check():
            self.replace_dead()
            assert len(self.failures) < 3, f"workers keep failing: {self.failures}"
            return condition()

        return wait_until(check, what, timeout_s)

    def drain(self, timeout_s=300):
        self.wait_for(lambda: total_lag(self.cluster) == 0, "the lag to drain", timeout_s)

    def close_all(self, closed):
        """Move the workers' clocks on until `closed()`."""

        def later():
            self.controls.clock_lead += HOUR
            return closed()

        self.wait_for(later, "every operation to close")
        self.drain()
