"""The board with 200 theatres, and an operation's page as the archive grows.

    PYTHONPATH=tests python -m bench.board

It starts Kafka and PostgreSQL, unless PERIOP_TEST_BROKER and PERIOP_TEST_DATABASE name running ones.
"""

import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from urllib.request import urlopen

from sqlalchemy import text

from bench.harness import fresh_cluster
from periop.feeds.simulator import Suite
from periop.models.bundle import Bundle
from periop.schemas.outputs import AlertEvent, RiskEvent
from periop.schemas.record import DAY, HOUR
from periop.storage import tables
from periop.storage.archive import Archive
from periop.streams.engine import Engine
from periop.streams.kafka.wall_clock import wall_clock
from support.archives import store
from support.services import wait_until
from support.services.board import chromium, serving
from support.services.kafka import Kafka
from support.services.postgres import Postgres, new_database
from support.services.published import alert, announce
from support.services.workers import environment
from support.theatre import KEY, numbered, vitals

THEATRES = 200
OPENED = 40
SIZES = (1_000, 100_000)
FILLER_ROWS = {tables.journal: 6, tables.pain_risk: 6, tables.surgical_risk: 2, tables.alerts: 2}
"""The operations that only add bulk are cut short, so that the archive is built in a minute or two."""

WATCH_TASKS = """
window.longest = 0;
const note = (task) => (longest = Math.max(longest, task.duration));
new PerformanceObserver((list) => list.getEntries().forEach(note)).observe({ type: "longtask" });
"""


def scored(suite, until):
    """The journal up to `until`, and what the shipped bundles make of it."""
    journals = (recording.journal("bench", KEY, 2**42) for recording in suite.recordings())
    entries = [item for journal in journals for item in journal if item.entry.received_at <= until]
    return entries, Engine([Bundle.read(f"shipped:{name}").model() for name in ("pain", "death-30d")]).fold(
        entries
    )


def fetch_ms(url):
    began = time.perf_counter()
    with urlopen(url) as response:
        response.read()
    return (time.perf_counter() - began) * 1_000


def cpu_s(process):
    user, system = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def pad(archive, total):
    """Copies under other ids, up to `total` operations."""
    with archive.engine.begin() as connection:
        for table, rows in {tables.operations: 1, **FILLER_ROWS}.items():
            changed = {
                "operation_id": "md5(n::text)",
                "event_id": "md5(event_id || n)",
                "journal_offset": "place",
            }
            changed["last_at"] = "last_at - n * interval '1 minute'"
            columns = ", ".join(changed.get(name, f'"{name}"') for name in table.columns.keys())  # noqa: SIM118
            smallest = "" if table is tables.operations else "ORDER BY length(payload)"
            model = f"SELECT *, row_number() OVER () AS place FROM {table} {smallest} LIMIT {rows}"
            copies = f"SELECT {columns} FROM generate_series(1, {total - OPENED}) AS n, ({model}) AS model"
            connection.execute(text(f"INSERT INTO {table} {copies}"))
        connection.execute(text("ANALYZE"))


def operation_pages(broker, postgres):
    entries, outputs = scored(Suite(OPENED, start=wall_clock() - 100 * DAY), until=2**42)
    ids = sorted({entry.operation_id for _, entry in entries})
    with ExitStack() as stack:
        cluster, urls = stack.enter_context(fresh_cluster(broker)), {}
        for size in SIZES:
            archive = Archive.open(database := stack.enter_context(new_database(postgres)))
            store(archive, entries, outputs)
            pad(archive, size)
            urls[size] = stack.enter_context(
                serving("board", "--port", 0, env=environment(cluster, database))
            )[1]
        # EntryProcessor about, so that other load falls on both alike. No page has been opened before.
        pages = [[fetch_ms(f"{urls[size]}operation?id={key}") for size in SIZES] for key in ids]
        lists = [[fetch_ms(f"{urls[size]}operations") for size in SIZES] for _ in ids]
        seconds = [vitals(n / 60, (n + 1) / 60, every_s=1, operation="long") for n in range(4 * 3_600)]
        store(archive, numbered(seconds))
        return {
            "operation_page_ms": dict(zip(SIZES, map(median, zip(*pages, strict=True)), strict=True)),
            "archive_list_ms": dict(zip(SIZES, map(median, zip(*lists, strict=True)), strict=True)),
            "page_of_14400_entries_ms": {
                when: fetch_ms(f"{urls[SIZES[-1]]}operation?id=long") for when in ("first", "again")
            },
        }


def full_wall(broker, postgres):
    suite = Suite(3 * THEATRES, theatres=THEATRES, sample_period_s=30)
    entries, outputs = scored(replace(suite, start=wall_clock() - 3 * HOUR), until=wall_clock())
    with ExitStack() as stack:
        cluster, database = (
            stack.enter_context(fresh_cluster(broker)),
            stack.enter_context(new_database(postgres)),
        )
        store(Archive.open(database), entries, outputs)
        announce(cluster, *(event for event in outputs if isinstance(event, RiskEvent | AlertEvent)))
        process, url = stack.enter_context(serving("board", "--port", 0, env=environment(cluster, database)))
        began = time.perf_counter()
        wait_until(lambda: urlopen(url).read().count(b'class="warning"') == 1, "the board to be current")
        current_s, responses = time.perf_counter() - began, [fetch_ms(url) for _ in range(30)]

        page = stack.enter_context(chromium()).new_page(viewport={"width": 1920, "height": 1080})
        page.goto(url)
        page.evaluate(WATCH_TASKS)
        tiles, delays, threads = page.locator(".tile").count(), [], stack.enter_context(ThreadPoolExecutor())
        browser_cpu = page.context.new_cdp_session(page)
        browser_cpu.send("Performance.enable", {"timeDomain": "threadTicks"})
        began, cpu_before = time.perf_counter(), cpu_s(process)
        for n in range(20):
            time.sleep(n / 20)  # at a different point of the page's cycle each time
            threads.submit(announce, cluster, alert(1, operation=f"new{n}", location=f"New {n}")).result()
            sent = time.perf_counter()
            page.wait_for_function("id => !!document.querySelector(`.raised[href$='=${id}']`)", arg=f"new{n}")
            delays.append((time.perf_counter() - sent) * 1_000)
        elapsed_s = time.perf_counter() - began
        metrics = {
            metric["name"]: metric["value"]
            for metric in browser_cpu.send("Performance.getMetrics")["metrics"]
        }
        return {
            "tiles": tiles,
            "current_after_start_s": current_s,
            "wall_response_ms": median(responses),
            "alert_to_screen_ms": {"median": median(delays), "most": max(delays)},
            "longest_browser_task_ms": page.evaluate("longest"),
            "server_share_of_a_core": (cpu_s(process) - cpu_before) / elapsed_s,
            "page_share_of_a_core": metrics["TaskDuration"] / elapsed_s,
        }


def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = os.environ.get("PERIOP_TEST_BROKER") or stack.enter_context(Kafka(folder)).address
        postgres = os.environ.get("PERIOP_TEST_DATABASE") or stack.enter_context(Postgres()).url
        for measure in (full_wall, operation_pages):
            print(json.dumps(measure(broker, postgres), indent=2), flush=True)


if __name__ == "__main__":
    main()
