"""periop simulate"""

from datetime import datetime
from typing import Annotated

from typer import BadParameter, Option, Typer

from .flags.common import Broker, Json, SettingsFile, milliseconds, time_option

app = Typer()

OperationCount = Annotated[int, Option(help="How many in all.")]
SimulationSeed = Annotated[int, Option(help="Use a new one for each run: it is in the ids.")]
TheatreCount = Annotated[int, Option(help="How many are in use.")]
Speed = Annotated[str, Option(metavar="X|max", help="How many times real time.")]
LateShare = Annotated[float, Option(help="Of milestones, doses and fluids, charted late.")]
CorrectionShare = Annotated[float, Option(help="Of the same, charted wrongly at first.")]


@app.command()
def simulate(
    operations: OperationCount = 20,
    seed: SimulationSeed = 1,
    theatres: TheatreCount = 8,
    speed: Speed = "1",
    start: Annotated[
        datetime | None, time_option("When the first patient enters. Default: to suit the speed.")
    ] = None,
    sample_period: Annotated[float, Option(help="Seconds between monitor samples, 1 to 60.")] = 5,
    minutes: Annotated[float | None, Option(help="Each operation's length. Default: by procedure.")] = None,
    late_share: LateShare = 0.15,
    correction_share: CorrectionShare = 0.04,
    dropout_share: Annotated[float, Option(help="Of operations, whose monitor drops out.")] = 0.15,
    by_location: Annotated[
        bool, Option("--by-location", help="Samples name their room and monitor, not their operation.")
    ] = False,
    database: Annotated[
        str | None, Option(help="Write straight to the archive at this SQLAlchemy URL, not to Kafka.")
    ] = None,
    broker: Broker = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Simulate a theatre suite, onto the input topics or into an archive."""
    import asyncio
    import json
    from dataclasses import asdict

    from ...feeds.archiving import archive_recordings
    from ...feeds.simulator.suite import DEFAULT_START, Suite
    from ...feeds.stream import Published, parse_speed, publish, require_input_topics
    from ...streams.kafka.wall_clock import wall_clock
    from ..settings import Settings

    settings = Settings.load(settings_file, broker=broker, database=database)
    now = wall_clock()
    begins = milliseconds(start) if start else DEFAULT_START
    if begins > now:
        raise BadParameter("it is in the future, so nothing would be sent until then", param_hint="--start")
    suite = Suite(
        operations=operations,
        seed=seed,
        theatres=theatres,
        start=begins,
        sample_period_s=sample_period,
        minutes=minutes,
        late_share=late_share,
        correction_share=correction_share,
        dropout_share=dropout_share,
    )
    if database:
        key = settings.key()
        done = archive_recordings(suite.finished(now), settings.archive(create=True), "simulator", key, now)
        print(json.dumps(asdict(done)) if as_json else done.summary())
        done.raise_if_refused()
        return
    pace = parse_speed(speed)
    asyncio.run(require_input_topics(settings.cluster()))
    if start is None:
        suite = suite.timed_for(pace, now)
    stream = suite.stream(now, by_location=by_location)
    records = asyncio.run(publish(stream, settings.cluster(), pace, suite.start))
    sent = Published(operations, records)
    print(json.dumps(asdict(sent)) if as_json else sent.summary())
