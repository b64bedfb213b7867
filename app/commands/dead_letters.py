"""periop dead-letters"""

import json
import sys
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from .flags.common import Broker, Database, Json, SettingsFile, milliseconds, time_option

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from ...storage.letters import ArchivedDeadLetter, DeadLetterFilter

app = Typer(
    name="dead-letters", help="Inputs that were refused. They hold raw patient data.", no_args_is_help=True
)

Reasons = Annotated[list[str] | None, Option("--reason", help="Only this reason. Repeatable.")]
SourceTopics = Annotated[
    list[str] | None, Option("--topic", help="Only from this topic, by its full name, or mllp. Repeatable.")
]
RefusedSince = Annotated[datetime | None, time_option("Refused at or after this.")]
Offset = Annotated[int | None, Option(min=0, max=2**63 - 1, help="Only this source offset.")]


def _letter_filter(
    reasons: Reasons, topics: SourceTopics, since: RefusedSince, offset: Offset, retried_too: bool = False
) -> "DeadLetterFilter":
    from ...storage.letters import DeadLetterFilter

    return DeadLetterFilter(
        reasons=reasons or (),
        topics=topics or (),
        since=milliseconds(since) if since else None,
        offset=offset,
        retried_too=retried_too,
    )


def _tally(counts: dict[str, int]) -> str:
    """One line that gives the number of dead letters, in all and for each reason."""
    from ..display.display_text import printable

    if not counts:
        return "no dead letters"
    by_reason = printable(", ".join(f"{count:,} {reason}" for reason, count in counts.items()))
    return f"{sum(counts.values()):,} dead letters: {by_reason}"


def _say_if_none_fit(engine: "Engine", wanted: "DeadLetterFilter") -> None:
    """Warn if there are dead letters but none fits, so that a mistyped filter is not taken for no faults."""
    from ...storage.letters import DeadLetterFilter, count_by_reason

    if count_by_reason(engine, wanted):
        return
    others = count_by_reason(engine, DeadLetterFilter())
    if others:
        print(f"periop: none fits these flags, of {_tally(others)}", file=sys.stderr)


def _write_raw(filed: "list[ArchivedDeadLetter]") -> None:
    """Write the refused bytes to standard output, oldest first. HL7 messages go in MLLP frames."""
    from ...feeds.hl7.mllp import SOURCE, framed

    for letter, _ in reversed(filed):
        value = letter.value or b""
        sys.stdout.buffer.write(framed(value) if letter.topic == SOURCE else value)


def _without_payloads(filed: "list[ArchivedDeadLetter]") -> list[dict[str, object]]:
    """Each letter's fields for a JSON report, which leaves out the record's key and value."""
    letters = []
    for letter, retried_at in filed:
        fields = {name: value for name, value in letter._asdict().items() if name not in ("key", "value")}
        letters.append(fields | {"retried_at": retried_at})
    return letters


def _print_letters(filed: "list[ArchivedDeadLetter]") -> None:
    """Print when, where and why each was refused, oldest first."""
    from ...schemas.record import as_datetime
    from ..display.display_text import printable

    for letter, retried_at in reversed(filed):
        when = f"{as_datetime(letter.failed_at):%Y-%m-%d %H:%M:%S}Z"
        where = f"{letter.topic} {letter.partition}@{letter.source_offset}"
        line = printable(f"{when} {where} {letter.reason}: {letter.message}")
        print(f"{line} (retried)" if retried_at else line)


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
    from ...storage.letters import count_by_reason, newest
    from ..settings import Settings

    engine = Settings.load(settings_file, database=database).archive().engine
    wanted = _letter_filter(reasons, topics, since, offset, retried_too)
    counts = count_by_reason(engine, wanted)
    filed = newest(engine, wanted, limit)
    _say_if_none_fit(engine, wanted)
    total = sum(counts.values())
    if raw:
        _write_raw(filed)
        if total > limit:
            print(f"wrote the newest {limit:,} of {total:,}: raise --limit", file=sys.stderr)
    elif as_json:
        print(json.dumps({"total": total, "reasons": counts, "letters": _without_payloads(filed)}))
    else:
        _print_letters(filed)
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
    archive = settings.archive()
    wanted = replace(_letter_filter(reasons, topics, since, offset), until=wall_clock())
    _say_if_none_fit(archive.engine, wanted)
    sent = asyncio.run(retry_letters(settings.cluster(), archive, wanted, wall_clock()))
    left = sum(count_by_reason(archive.engine, wanted).values())
    summary = f"sent {sent:,} again"
    if left:
        summary += f"; {left:,} hold no record for an input topic"
    print(json.dumps({"retried": sent, "not_retriable": left}) if as_json else summary)
