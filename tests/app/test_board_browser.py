"""The board in headless Chromium."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from periop.schemas import his
from periop.storage.archive import Archive
from support.archives import store
from support.services import Unavailable, free_port
from support.services.board import chromium, serving
from support.services.published import alert, announce, score
from support.services.workers import environment
from support.theatre import facts, numbered

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>'
PASSWORD = "a password for the tests"
PATIENCE_MS = 180_000

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture
def browser(cluster, missing):
    """It comes after `cluster`, because `asyncio.run` cannot be called while Playwright's loop runs."""
    try:
        with chromium() as browser:
            yield browser
    except Unavailable as why:
        missing(str(why))


def tell(cluster, *events):
    with ThreadPoolExecutor() as threads:
        threads.submit(announce, cluster, *events).result()


def test_the_demos_board(browser, tmp_path):
    page, requested, errors = browser.new_page(), [], []
    page.set_default_timeout(PATIENCE_MS)
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with serving("demo", "--operations", 24, "--speed", 60, "--port", 0, "--dir", tmp_path) as (_, url):
        page.goto(url)
        page.evaluate("window.loadedOnce = true")
        curve = page.locator("a.tile:has(.pain .value) .spark path").first
        expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))
        expect(page.locator(".tile .alert:is(.raised, .escalated)").first).to_contain_text("Pain on waking")
        expect(page.locator("header")).to_contain_text("Simulated model")
        assert page.evaluate("window.loadedOnce"), "the page was reloaded, not updated"

        at = int(page.locator("header time").get_attribute("data-clock"))
        bodies = his.Booking(MARKUP), his.Milestone(his.Step.IN_ROOM, MARKUP)
        entry = facts(
            *(his.HisEvent.of(body, str(n), at, operation_id=MARKUP) for n, body in enumerate(bodies))
        )
        store(Archive.open(f"sqlite:///{tmp_path}/archive.db"), numbered([entry]))
        page.locator("a.tile", has_text=MARKUP).click()
        expect(page.locator("h1")).to_have_text(MARKUP)
        assert page.locator("main img, main script").count() == 0

        page.get_by_role("link", name="Theatres").click()
        page.locator("a.tile:has(.pain .value):has(.alert:is(.raised, .escalated))").first.click()
        for heading in (
            "Intervals that drew attention",
            "Similar past patients",
            "Leading factors",
            "Heart rate",
        ):
            expect(page.get_by_role("heading", name=heading)).to_be_visible()
        expect(page.locator(".axis text").first).to_have_text(re.compile(r"\d\d:\d\d"))
        for width in (1920, 820, 390):
            page.set_viewport_size({"width": width, "height": 1000})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert errors == []
    assert [address for address in requested if not address.startswith(url)] == []


def test_credentials_a_lost_connection_and_a_restart(browser, cluster, database):
    command = "board", "--port", free_port()
    env = environment(cluster, database, board_password=PASSWORD)
    page = browser.new_page(http_credentials={"username": "ward", "password": PASSWORD})
    tile, lost = page.locator("a.tile"), page.locator("#lost")
    with serving(*command, env=env) as (process, url):
        assert browser.new_context().request.get(url).status == 401
        stranger = browser.new_page(http_credentials={"username": "ward", "password": "a guess"})
        assert stranger.goto(url).status == 401
        page.goto(url)
        tell(cluster, score(1, 0.31))
        expect(tile).to_contain_text(re.compile("31%.*No alert", re.DOTALL))
        tell(cluster, score(2, 0.72), alert(2))
        expect(tile).to_contain_text(re.compile("72%.*Pain on waking: high risk", re.DOTALL))
        expect(tile.get_by_role("img", name="rising")).to_be_visible()
        expect(lost).to_be_hidden()
        process.terminate()
        assert process.wait(60) == 0
    expect(lost).to_be_visible()
    expect(tile.locator(".age")).to_be_hidden()
    with serving(*command, env=env):
        expect(lost).to_be_hidden()
        expect(tile).to_contain_text(re.compile("72%.*Pain on waking: high risk", re.DOTALL))
