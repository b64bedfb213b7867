"""periop dead-letters"""

import json
import sys
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from .flags.common import Broker, Database, Json, SettingsFile, milliseconds, time_option

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from ...storage.letters import DeadLetterFilter

app = Typer(
    name="dead-letters", help="Inputs that were refused. They hold raw patient data.", no_args_is_help=True
)

Reasons = Annotated[list[str] | None, Option("--reason", help="Only this reason. Repeatable.")]
SourceTopics = Annotated[
    list[str] | None, Option("--topic", help="Only from this topic, by its full name, or mllp. Repeatable.")
]
RefusedSince = Annotated[datetime | None, time_option("Refused at or after this.")]
Offset = Annotated[int | None, Option(min=0, max=2**63 - 1, help="Only this source offset.")]


def _which(
    reasons: Reasons, topics: SourceTopics, since: RefusedSince, offset: Offset, retried_too: bool = False
) -> "DeadLetterFilter":
    from ...storage.letters import DeadLetterFilter

    start = milliseconds(since) if since else None
    return DeadLetterFilter(reasons or (), topics or (), start, None, offset, retried_too)


def _tally(counts: dict[str, int]) -> str:
    from ..display.display_text import printable

    by_reason = printable(", ".join(f"{count:,} {reason}" for reason, count in counts.items()))
    return f"{sum(counts.values()):,} dead letters: {by_reason}" if counts else "no dead letters"


def _say_if_none_fit(engine: "Engine", which: "DeadLetterFilter") -> None:
    """So that a mistyped filter cannot pass for a clean result."""
    from ...storage.letters import DeadLetterFilter, count_by_reason

    if not count_by_reason(engine, which) and (others := count_by_reason(engine, DeadLetterFilter())):
        print(f"periop: none fits these flags, of {_tally(others)}", file=sys.stderr)


@app.command("list")
def list_(
    reasons: Reasons = None,
    topics: SourceTopics = None,
    since: RefusedSince = None,
    offset: Offset = None,
    retried_too: Annotated[bool, Option("--all", help="Include those that were sent again.")] = False,
    limit: Annotated[int, Option(min=1, help="How many of the newest to show.")] = 20,
    raw: Annotated[
        bool, Option("--raw", help="Write only their bytes, oldest first; HL7 in MLLP frames.")
    ] = False,
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Count dead letters by reason, and show the newest."""
    from ...schemas.record import as_datetime
    from ...storage.letters import count_by_reason, newest
    from ..display.display_text import printable
    from ..settings import Settings

    engine = Settings.load(settings_file, database=database).archive().engine
    which = _which(reasons, topics, since, offset, retried_too)
    counts, filed = count_by_reason(engine, which), newest(engine, which, limit)
    _say_if_none_fit(engine, which)
    total = sum(counts.values())
    if raw:
        from ...feeds.hl7.mllp import SOURCE, framed

        for letter, _ in reversed(filed):
            value = letter.value or b""
            sys.stdout.buffer.write(framed(value) if letter.topic == SOURCE else value)
        if total > limit:
            print(f"wrote the newest {limit:,} of {total:,}: raise --limit", file=sys.stderr)
    elif as_json:
        letters = [
            {name: value for name, value in letter._asdict().items() if name not in ("key", "value")}
            | {"retried_at": retried_at}
            for letter, retried_at in filed
        ]
        print(json.dumps({"total": total, "reasons": counts, "letters": letters}))
    else:
        for letter, retried_at in reversed(filed):
            when = f"{as_datetime(letter.failed_at):%Y-%m-%d %H:%M:%S}Z"
            where = f"{letter.topic} {letter.partition}@{letter.source_offset}"
            print(
                printable(f"{when} {where} {letter.reason}: {letter.message}")
                + " (retried)" * bool(retried_at)
            )
        print(_tally(counts))


@app.command()
def retry(
    reasons: Reasons = None,
    topics: SourceTopics = None,
    since: RefusedSince = None,
    offset: Offset = None,
    broker: Broker = None,
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Send refused inputs to their topics again, each once. Safe to run twice."""
    import asyncio
    from dataclasses import replace

    from ...storage.letters import count_by_reason
    from ...streams.kafka.wall_clock import wall_clock
    from ...streams.operating.maintenance import retry_letters
    from ..settings import Settings

    settings = Settings.load(settings_file, broker=broker, database=database)
    archive, which = settings.archive(), replace(_which(reasons, topics, since, offset), until=wall_clock())
    _say_if_none_fit(archive.engine, which)
    sent = asyncio.run(retry_letters(settings.cluster(), archive, which, wall_clock()))
    left = sum(count_by_reason(archive.engine, which).values())
    summary = f"sent {sent:,} again" + f"; {left:,} hold no record for an input topic" * bool(left)
    print(json.dumps({"retried": sent, "not_retriable": left}) if as_json else summary)
