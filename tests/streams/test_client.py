"""The consumer's client, against Apache Kafka."""

import asyncio
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import test_utils, web

from periop.schemas import wire
from periop.schemas.avsc import current_file
from periop.schemas.outputs import AlertEvent, RiskEvent
from periop.schemas.record import HOUR, InvalidInput
from periop.schemas.registry import Registry
from periop.streams.client import subscribe
from periop.streams.kafka.wall_clock import wall_clock
from periop.streams.publisher import Message
from support.services import wait_until
from support.services.published import alert, announce, score
from support.services.workers import environment

KILLABLE = """
import asyncio, sys
from periop.app.settings import Settings
from periop.schemas.outputs import AlertEvent
from periop.streams.client import subscribe

async def main():
    handled = 0
    async with subscribe(Settings.load().cluster(), AlertEvent, group=sys.argv[1]) as alerts:
        async for alert in alerts:
            if handled == int(sys.argv[2]):
                print("stuck", flush=True)
                await asyncio.Event().wait()
            print(alert.event.event_id, flush=True)
            handled += 1

asyncio.run(main())
"""


def take(cluster, count, *kinds, **options):
    """The first deliveries, all acknowledged."""

    async def read():
        async with asyncio.timeout(120), subscribe(cluster, *kinds, **options) as subscription:
            found = [await anext(subscription) for _ in range(count)]
            await subscription.acknowledge()
            return found

    return asyncio.run(read())


def events(deliveries):
    return [delivery.event for delivery in deliveries]


@contextmanager
def running(code, cluster, output, *arguments):
    with output.open("a") as file:
        command = [sys.executable, "-u", "-c", code, *map(str, arguments)]
        process = subprocess.Popen(command, env=environment(cluster), stdout=file)
        try:
            yield
        finally:
            process.kill()
            process.wait()


def test_repeats_and_superseded_events_are_dropped(cluster):
    first, newer, last, other = score(1), score(5), score(6), score(2, operation="other")
    raised, cleared, again = alert(2), alert(4, "CLEARED"), alert(7, name="second")
    announce(cluster, first, first, newer, score(3), other, last)
    announce(cluster, raised, raised, cleared, alert(3, "ESCALATED"), raised, again)
    found = events(take(cluster, 7, AlertEvent, RiskEvent, since=0))
    assert [e for e in found if isinstance(e, AlertEvent)] == [raised, cleared, again]
    assert [e for e in found if isinstance(e, RiskEvent) and e != other] == [first, newer, last]


def test_a_repeat_is_still_known_after_a_restart(cluster):
    raised, cleared, again = alert(1), alert(2, "CLEARED"), alert(3, name="second")
    announce(cluster, raised, cleared)
    assert events(take(cluster, 2, AlertEvent, group=cluster.group("pager"))) == [raised, cleared]
    announce(cluster, raised, cleared, again)
    assert events(take(cluster, 1, AlertEvent, group=cluster.group("pager"))) == [again]


def test_an_alert_from_a_backlog_does_not_look_fresh(cluster):
    # Its data was journalled at once, so `data_age_s` is 0: the hours were lost after that.
    old = alert(1, event_time=wall_clock() - 3 * HOUR)
    announce(cluster, old, alert(2, name="ended"), alert(3, "CLEARED", name="ended"), alert(4, name="new"))
    late, ended, _, new = take(cluster, 4, AlertEvent, since=0)
    assert (late.event.data_age_s, late.fresh) == (0, False) and late.age_s >= 3 * 3_600
    assert (ended.overtaken, ended.fresh) == (True, False)
    assert (new.overtaken, new.fresh) == (False, True)


def test_an_event_whose_handling_fails_comes_again(cluster):
    sent, group = [alert(n, name=n) for n in range(3)], cluster.group("pager")
    announce(cluster, *sent)

    async def fail_twice():
        seen = []
        async with subscribe(cluster, AlertEvent, group=group) as alerts:
            for _ in range(2):
                with pytest.raises(ConnectionError):
                    async for delivery in alerts:
                        seen.append(delivery.event)
                        if delivery.event == sent[1]:
                            raise ConnectionError("the pager is down")
        return seen

    assert asyncio.run(fail_twice()) == [sent[0], sent[1], sent[1]]
    assert events(take(cluster, 2, AlertEvent, group=group)) == sent[1:]


def test_a_killed_consumer_misses_no_alert(cluster, tmp_path):
    sent, output = [alert(1, operation=f"op{n}") for n in range(90)], tmp_path / "handled"

    def handled():
        return output.read_text().replace("stuck", "").split()

    for life in (1, 2):
        announce(cluster, *sent[30 * (life - 1) : 30 * life])
        with running(KILLABLE, cluster, output, cluster.group("pager"), 17):  # killed in mid-alert
            wait_until(lambda n=life: output.read_text().count("stuck") == n, "the consumer to get stuck")
    announce(cluster, *sent[60:])
    with running(KILLABLE, cluster, output, cluster.group("pager"), -1):
        wait_until(lambda: len(handled()) >= len(sent), "every alert")
    assert sorted(handled()) == sorted(event.event_id for event in sent)


def test_consumers_that_come_and_go_lose_nothing_between_them(cluster):
    sent, handled = [alert(1, operation=f"op{n}") for n in range(400)], {"first": [], "second": []}
    announce(cluster, *sent)

    async def member(name, until):
        async with subscribe(cluster, AlertEvent, group=cluster.group("pager")) as alerts:
            async for delivery in alerts:
                # Slow until the other has joined, so that partitions change hands with events in the queue.
                await asyncio.sleep(0 if handled["second"] else 0.5)
                handled[name].append(delivery.event)
                if until():
                    return

    async def both():
        first = asyncio.create_task(
            member("first", lambda: {*handled["first"], *handled["second"]} == {*sent})
        )
        while not handled["first"]:
            await asyncio.sleep(0.05)
        await member("second", lambda: len(handled["second"]) == 10)
        await first

    asyncio.run(asyncio.wait_for(both(), 180))
    assert len(handled["first"]) == len(set(handled["first"]))
    assert len(set(handled["first"]) & set(handled["second"])) <= 2, "more than those in hand came again"


def test_since_leaves_out_what_came_before(cluster):
    announce(cluster, score(1))
    since = wall_clock() + 1
    wait_until(lambda: wall_clock() > since, "the clock")
    announce(cluster, later := score(2))
    assert events(take(cluster, 1, RiskEvent, since=since)) == [later]


def test_an_unreadable_record_is_never_skipped_in_silence(cluster):
    announce(cluster, Message(cluster.topics.alerts, b"op", b"{}"), raised := alert(1))
    with pytest.raises(InvalidInput, match=r"alerts, partition \d, offset 0"):
        take(cluster, 1, AlertEvent, group=cluster.group("pager"))
    errors = []
    found = take(cluster, 1, AlertEvent, group=cluster.group("pager"), on_unreadable=errors.append)
    assert (events(found), len(errors)) == ([raised], 1)


def test_a_registry_outage_is_waited_out(cluster):
    raised, asked, errors = alert(1), [], []
    _, body = cluster.framing.split(wire.encode(raised))
    announce(cluster, Message(cluster.topics.alerts, b"op", b"\0" + (7).to_bytes(4) + body))

    async def schema(request):
        asked.append(request)
        text = current_file(AlertEvent).read_text()
        return web.json_response({"schema": text}, status=503 if len(asked) == 1 else 200)

    async def read():
        app = web.Application()
        app.router.add_get("/schemas/ids/7", schema)
        async with test_utils.TestServer(app) as server:
            framed = replace(cluster, framing=Registry({"url": str(server.make_url(""))}, {}))
            async with subscribe(framed, AlertEvent, since=0, on_unreadable=errors.append) as alerts:
                return await asyncio.wait_for(anext(alerts), 120)

    assert (asyncio.run(read()).event, len(asked), errors) == (raised, 2, [])


def test_mistakes_are_named(cluster):
    with pytest.raises(InvalidInput, match=r"no topic mistyped\.alerts"):
        take(replace(cluster, prefix="mistyped"), 1, AlertEvent)
    with pytest.raises(InvalidInput, match="the workers' own"):
        take(cluster, 1, AlertEvent, group=cluster.group("sink"))


def test_the_example_in_the_docs_runs_without_torch_or_faust(cluster, tmp_path):
    page = (Path(__file__).parents[2] / "docs/consuming.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len([line for line in example.splitlines() if line]) <= 10
    without = "import sys; sys.modules.update(torch=None, faust=None)\n"
    announce(cluster, alert(1, event_time=wall_clock() - HOUR), alert(2, name="second"))
    output = tmp_path / "printed"
    with running(without + example.replace('"pager"', repr(cluster.group("pager"))), cluster, output):
        wait_until(lambda: output.read_text().count("\n") == 2, "two lines")
    assert output.read_text() == "late OR-1 pain RAISED\nnow OR-1 pain RAISED\n"
