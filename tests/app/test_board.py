"""The board's pages and its guard, over HTTP."""

import asyncio
import html
import re
import ssl
import subprocess
from base64 import b64encode
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace

import aiohttp
import numpy as np
import pytest
from sqlalchemy import text

from periop.app.board import serve_board
from periop.app.board.access import guard
from periop.app.board.operation_detail import OperationDetails
from periop.app.board.time_chart import TimeChart
from periop.app.service.embedded import embedded_cluster
from periop.app.service.tls import server_tls
from periop.schemas import his
from periop.schemas.outputs import Contribution, Interval, Neighbour
from periop.schemas.record import InvalidInput
from periop.schemas.timeline import Phase
from periop.storage.archive import Archive
from periop.streams.engine import Engine
from support import archives
from support.services import free_port
from support.services.published import alert, announce, score
from support.theatre import HeartRate, clock, event, facts, minute, numbered, step, vitals

PASSWORD = "a pässword for the tests"


@pytest.fixture
def archive(tmp_path):
    return Archive.open(f"sqlite:///{tmp_path}/archive.db", create=True)


def begun(operation="op", theatre="OR-1", procedure="Colectomy"):
    booking = event(his.Booking(procedure), -5, operation=operation)
    return facts(
        booking, step("IN_ROOM", 0, theatre, operation=operation), step("INCISION", 1, operation=operation)
    )


def store(archive, entries, outputs=(), first=0):
    archives.store(archive, numbered(entries, first), outputs)


class Visitor:
    def __init__(self, session):
        self.session = session

    async def status(self, path="/", **headers):
        async with self.session.get(path, headers=headers) as response:
            return response.status

    async def read(self, path="/", until=""):
        """The page's text, once it holds `until`."""
        async with asyncio.timeout(120):
            while True:
                async with self.session.get(path) as response:
                    page = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", await response.text())).split())
                if until in page:
                    return page
                await asyncio.sleep(0.1)


@asynccontextmanager
async def visiting(cluster, archive, at_min=20, **options):
    board = serve_board(cluster, archive, now=lambda: minute(at_min), **options)
    async with board as url, aiohttp.ClientSession(url) as session:
        yield Visitor(session)


def read(cluster, archive, path="/", until="", **options):
    async def visit():
        async with visiting(cluster, archive, **options) as visitor:
            return await visitor.read(path, until)

    return asyncio.run(visit())


def test_after_a_restart_it_shows_what_kafka_no_longer_holds(cluster, database):
    archive, entries = Archive.open(database), [begun(), vitals(0, 19, heart_rate=130)]
    store(archive, entries, Engine([HeartRate()], [HeartRate(outcome="icu-stay")]).fold(numbered(entries)))
    page = read(cluster, archive, until="Colectomy")
    archive.engine.dispose()
    assert "OR-1 Incision Colectomy Pain on waking 65%" in page
    assert "Pain on waking: high risk 10 min Simulated model Data 1 min old" in page
    assert "ICU" not in page, "a shadow score was shown"


def test_alerts_do_not_wait_for_the_archive(cluster, archive):
    with archive.engine.begin() as connection:
        connection.execute(text("DROP TABLE operations"))
    announce(cluster, alert(1, event_time=minute(19)))
    assert "No answer from the archive" in read(cluster, archive, until="high risk")
    assert "The archive does not answer" in read(cluster, archive, "/operation?id=op")


def test_without_kafka_it_says_that_it_is_not_live(cluster, archive):
    store(archive, [begun()])
    page = read(replace(cluster, broker=f"127.0.0.1:{free_port()}"), archive, until="Colectomy")
    assert "No connection to Kafka" in page and "Not live" in page


def test_it_notices_when_kafka_goes_away(archive):
    async def visit():
        with ExitStack() as broker:
            async with visiting(broker.enter_context(embedded_cluster()), archive) as visitor:
                await visitor.read(until="No open operations")
                broker.close()
                return await visitor.read(until="No connection to Kafka")

    assert "Not live" in asyncio.run(visit())


def test_a_tile_follows_milestones_that_move_no_score(cluster, archive):
    async def visit():
        async with visiting(cluster, archive) as visitor:
            store(archive, [begun()])
            await visitor.read(until="OR-1 Incision")
            store(archive, [facts(step("IN_RECOVERY", 15, "PACU-1"))], first=1)
            assert "OR-1 No operation" in await visitor.read(until="In recovery 1 PACU-1 Colectomy")
            store(archive, [facts(step("OUT_OF_RECOVERY", 18))], first=2)
            await visitor.read(until="OR-1 No operation Research software")

    asyncio.run(visit())


def test_no_alert_is_hidden_behind_another_operation_in_its_theatre(cluster, archive):
    phases = {"a": Phase.INCISION, "b": Phase.CLOSURE, "c": Phase.RECOVERY, "d": Phase.BOOKED}
    announce(cluster, score(1, operation="calm", location="OR-2", event_time=minute(19)))
    announce(cluster, *(alert(1, operation=key, phase=p, event_time=minute(19)) for key, p in phases.items()))

    async def visit():
        async with visiting(cluster, archive) as visitor:
            await visitor.read(until="OR-2")
            return await visitor.read("/?alerts", "Alerts 4"), await visitor.read("/?theatre=or-2")

    alerts, one_theatre = asyncio.run(visit())
    assert alerts.count("high risk") == 4 and "OR-2" not in alerts
    assert "OR-1" not in one_theatre and "30%" in one_theatre


def test_a_closed_operations_page_explains_its_scores(cluster, archive):
    dose = event(his.DrugDose("fentanyl", 0.5, "mg"), 3, "dose")
    corrected = event(his.DrugDose("fentanyl", 0.05, "mg"), 3, "dose", revision=1)
    similar = Neighbour(0.9, "past"), Neighbour(0.8, had_outcome=False), Neighbour(0.7, "erased")
    scores = [
        score(
            1, 0.4, event_time=minute(10), attention=(Interval(minute(0), minute(5), 0.6),), similar=similar
        ),
        score(1, 0.02, outcome="death-30d", event_time=minute(0), factors=(Contribution("asa", "4", 1.2),)),
    ]
    entries = [begun("a/../b?c"), vitals(0, 12), facts(dose), facts(corrected), begun(), clock(10**6)]
    store(archive, entries, scores)
    woke, hurt = step("AWAKE", 5, operation="past"), event(his.PainScore(7), 9, operation="past")
    store(archive, [begun("past", procedure="Lobectomy"), facts(woke, hurt)])
    page = read(cluster, archive, "/operation?id=op", at_min=10**6)
    for expected in ("Closed", "Heart rate", "Fentanyl 50 mcg", "60%", "ASA 4 +1.20", "Simulated model"):
        assert expected in page
    assert "Lobectomy 0.90 ● Yes Training cohort 0.80 ○ No Not in the archive 0.70 Not known" in page
    assert "Colectomy" in read(cluster, archive, "/operation?id=a%2F..%2Fb%3Fc")
    assert "No such operation" in read(cluster, archive, "/operation?id=other")


def test_a_page_holds_the_engines_minutes_however_the_journal_arrived(archive):
    entries = [begun(), vitals(0, 4, heart_rate=[0, 0, 70, 72, 80, 82, 90, 90]), vitals(20, 22), clock(10**6)]
    growing = OperationDetails(archive)
    for offset, entry in enumerate([*entries, vitals(22, 30)]):  # the last comes after the close
        store(archive, [entry], first=offset)
        detail = growing.read("op")
    for one in (detail, OperationDetails(archive).read("op")):
        assert one.minutes.tolist() == [minute(n) for n in (1, 2, 3, 20, 21)]
        np.testing.assert_array_equal(one.vitals["heart_rate"], [71, 81, 90, 70, 70])
    (lane,) = TimeChart(detail, minute(30)).lanes
    assert lane.paths["line"].count("M") == 2, "a line was drawn across the gap"


@pytest.mark.parametrize(
    "entries",
    [
        [facts(event(his.Booking(), 0))],
        [vitals(0, 1, every_s=60, nibp_dia=60, temperature=36, own_channel=-3)],
        [begun(), facts(step("CLOSURE", -(10**7)))],
    ],
    ids=["only booked", "odd channels", "a milestone years out"],
)
def test_odd_operations_still_open(cluster, archive, entries):
    store(archive, entries, Engine([HeartRate()]).fold(numbered(entries)))
    assert "Alerts and pain scores" in read(cluster, archive, "/operation?id=op")


def test_the_archive_is_listed_page_by_page(cluster, archive):
    store(archive, [begun(f"op{n:02}") for n in range(60)])
    first, second = (read(cluster, archive, path) for path in ("/operations", "/operations?before=op10"))
    assert re.findall(r"op\d\d", first + second) == [f"op{n:02}" for n in reversed(range(60))]
    assert "Older operations" in first and "Older operations" not in second


def test_on_loopback_it_answers_only_to_loopback_names(cluster, archive):
    async def statuses():
        async with visiting(cluster, archive) as visitor:
            hosts = "localhost:80", "[::1]:80", "rebound.example", "localhost.example", "localhost:x"
            named = [await visitor.status(Host=host) for host in hosts]
            return (
                named,
                await visitor.status(Forwarded="for=192.0.2.1"),
                await visitor.status("/operation?id=%00"),
            )

    assert asyncio.run(statuses()) == ([200, 200, 403, 403, 403], 403, 400)


@pytest.mark.parametrize(
    ("host", "password"), [("0.0.0.0", None), ("", None), ("::", None), ("::1", "short")]
)
def test_any_other_address_needs_a_good_password(host, password):
    with pytest.raises(InvalidInput, match="PERIOP_BOARD_PASSWORD"):
        guard(host, password)


def test_with_a_password_every_path_needs_it(cluster, archive):
    def basic(password):
        return f"Basic {b64encode(f'anyone:{password}'.encode()).decode()}"

    async def statuses():
        async with visiting(cluster, archive, password=PASSWORD) as visitor:
            paths = "/", "/operations", "/operation?id=op", "/static/board.js"
            refused = {await visitor.status(path) for path in paths}
            refused |= {
                await visitor.status(Authorization=given) for given in (basic("wrong"), "Basic é", "x")
            }
            return refused, await visitor.status(Authorization=basic(PASSWORD), Host="board.example")

    assert asyncio.run(statuses()) == ({401}, 200)


def test_it_serves_https(cluster, archive, tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout - -subj /CN=board"
    pem = tmp_path / "board.pem"
    pem.write_bytes(subprocess.check_output([*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]))

    async def status():
        async with (
            serve_board(cluster, archive, tls=server_tls(pem, None)) as url,
            aiohttp.ClientSession() as session,
        ):
            response = await session.get(url, ssl=ssl.create_default_context(cafile=pem))
            return response.url.scheme, response.status

    assert asyncio.run(status()) == ("https", 200)
    pem.write_text("not a key")
    with pytest.raises(InvalidInput, match="must be PEM"):
        server_tls(pem, None)
