"""Made-up HL7 messages, and a listener to send them to."""

import asyncio
import subprocess
import threading
from contextlib import contextmanager
from datetime import datetime

from periop.feeds.hl7.convert import convert
from periop.feeds.hl7.listener import Listener, ListenerSettings
from periop.feeds.hl7.site import Site
from periop.schemas.record import instant
from support.services import free_port, listening, wait_until
from support.services.workers import PERIOP, environment

SENT = "20240101120000+0000"
PID = "PID|||P1^^^GENERAL^MR"
BED = "PV1||I|OR^3"


def at(text):
    return instant(datetime.fromisoformat(text))


NOW = at("2024-01-01T12:00:05Z")


def message(kind, *segments, sent=SENT, control="1", processing="P", sender="APP", more=""):
    header = f"MSH|^~\\&|{sender}|GENERAL|||{sent}||{kind}|{control}|{processing}|2.6{more}"
    return "".join(f"{segment}\r" for segment in (header, *segments)).encode()


def obx(code, value, unit="", *, kind="NM", path="", flag="", status="F", time=""):
    return f"OBX|1|{kind}|{code}|{path}|{value}|{unit}||{flag}|||{status}|||{time}"


def heart_rate(value=70, **fields):
    return obx("147842^MDC_ECG_HEART_RATE^MDC", value, "264864^MDC_DIM_BEAT_PER_MIN^MDC", **fields)


def cuff(*values, **fields):
    return [obx(f"{150021 + n}^^MDC", value, "mm[Hg]", **fields) for n, value in enumerate(values)]


def oru(*rows, order="", time="", patient=PID, bed=BED, **header):
    return message("ORU^R01", patient, bed, f"OBR|1||{order}|panel|||{time}", *rows, **header)


def siu(trigger, *segments, case="C1", room="OR^3", patient=PID, **header):
    return message(f"SIU^{trigger}", f"SCH||{case}", patient, *segments, f"AIL|1||{room}", **header)


def read(data, now=NOW, peer=None, **site):
    return convert(data, Site(site), now, peer)


def channels(sample):
    named = {name: getattr(sample, name) for name in sample.__struct_fields__[5:-1]}
    return {name: value for name, value in named.items() if value is not None} | (sample.other or {})


def reasons(conversion):
    return [remark.reason for remark in conversion.skipped]


@contextmanager
def listener(cluster, site=None, **settings):
    """In a thread of this process, so that a test can read its counts."""
    served = Listener(cluster, site or Site(), ListenerSettings(port=0, **{"kafka_timeout_s": 60} | settings))
    ready, stop = threading.Event(), threading.Event()

    async def serve():
        async with served.serving():
            ready.set()
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        assert ready.wait(60)
        yield served
    finally:
        stop.set()
        thread.join()


@contextmanager
def listener_process(cluster, *arguments):
    """`periop hl7 listen`. Gives the process and its port."""
    port = free_port()
    command = [*PERIOP, "hl7", "listen", "--port", str(port), *map(str, arguments)]
    with subprocess.Popen(command, env=environment(cluster)) as process:
        try:
            wait_until(lambda: process.poll() is not None or listening(port), "the listener")
            yield process, port
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
