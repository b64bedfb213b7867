"""docs/hl7.md sends `periop hl7 simulate` to a listener that has the example site file."""

import tomllib
from pathlib import Path

from periop.feeds.hl7.convert import convert
from periop.feeds.hl7.simulated_messages import MessageWriter, hospital_stream
from periop.feeds.hl7.site import Site
from periop.feeds.simulator import Suite

SITE = Path(__file__).parents[3] / "examples" / "site.toml"


def test_the_example_site_takes_the_simulators_messages():
    site, speaker = Site(tomllib.loads(SITE.read_text())), MessageWriter()
    suite = Suite(2, sample_period_s=60)
    stream = hospital_stream(suite, suite.ends_at())
    conversions = [convert(speaker.message(record), site, at) for at, record in stream]
    assert any(conversion.records for conversion in conversions)
    assert [fault for conversion in conversions for fault in conversion.faults] == []
