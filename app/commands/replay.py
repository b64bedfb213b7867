"""periop replay"""

import asyncio
import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Exit, Option, Typer

from .flags.common import Broker, Database, Json, SettingsFile
from .flags.selection import OperationIds, Procedures, Processes, Since, Theatres, Until, select

if TYPE_CHECKING:
    from ...evaluation.replay.trial import ReplayCounts
    from ...evaluation.replay.verify import Verdict

app = Typer()


@app.command()
def replay(
    verify: Annotated[bool, Option("--verify", help="Compare with what was published.")] = False,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="BUNDLE",
            help="Score with this bundle, not the recorded ones. With --verify: one that the archive lacks.",
        ),
    ] = None,
    policy: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Try this TOML alert policy.")
    ] = None,
    out: Annotated[
        Path | None, Option(dir_okay=False, help="Write the risk events and alerts as JSON lines.")
    ] = None,
    publish: Annotated[
        bool, Option("--publish", help="Send the inputs to Kafka, as new operations on separate topics.")
    ] = False,
    speed: Annotated[str | None, Option(help="With --publish: times real time, or max. Default: 1.")] = None,
    to_prefix: Annotated[
        str | None, Option(help="With --publish: the topics' prefix. Default: the live one and -replay.")
    ] = None,
    since: Since = None,
    until: Until = None,
    theatres: Theatres = None,
    procedures: Procedures = None,
    operation_ids: OperationIds = None,
    processes: Processes = None,
    database: Database = None,
    broker: Broker = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Run archived operations through the engine again. The archive is only read."""
    from ...evaluation.replay import trial
    from ...evaluation.replay.source import ReplaySource
    from ...evaluation.replay.verify import verify as compare
    from ...models.bundle import Bundle
    from ...streams.engine import AlertPolicy
    from ..display.progress import progress_bar
    from ..settings import Settings, read_toml

    if verify and (policy or out):
        raise BadParameter("--verify follows the recorded policy and writes nothing: drop --policy and --out")
    if publish and (verify or model or policy or out):
        raise BadParameter("--publish only sends inputs: give bundles and a policy to `periop run` instead")
    if (speed or to_prefix) and not publish:
        raise BadParameter("--speed and --to-prefix are for sending to Kafka: add --publish")
    settings = Settings.load(settings_file, database=database, broker=broker)
    bundles = [Bundle.read(path) for path in model or ()]
    source = ReplaySource(settings.database_url(), bundles)
    rows = select(source.archive, since, until, theatres, procedures, operation_ids)
    ids = [row.operation_id for row in rows]

    if publish:
        from ...evaluation.replay.publish import replay_cluster, republish
        from ...feeds.stream import parse_speed

        cluster = replay_cluster(settings.cluster(), to_prefix)
        pace = parse_speed(speed or "1")
        with progress_bar("publishing", len(ids)) as progress:
            sent = asyncio.run(republish(source.archive, rows, cluster, pace, progress))
        summary = f"published {sent.records:,} records of {sent.operations:,} operations to {sent.prefix}.*"
        print(json.dumps(sent._asdict()) if as_json else summary)
        return

    if verify:
        with progress_bar("verifying", len(ids)) as progress:
            verdict = compare(source, ids, processes, progress)
        print(json.dumps(verdict.figures()) if as_json else _verdict_text(verdict))
        raise Exit(0 if verdict.verified else 1)

    alert_policy = read_toml(policy, AlertPolicy) if policy else None
    identities = (bundle.identity for bundle in bundles)
    setups = trial.side_by_side(identities, settings.engine_settings(), alert_policy or AlertPolicy())
    if not setups:
        trial.require_recorded(source, ids)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
    with progress_bar("replaying", len(ids)) as progress, out.open("wb") if out else nullcontext() as file:
        tally = trial.replay(source, ids, setups, alert_policy, file, processes, progress)
    print(json.dumps(tally.figures()) if as_json else _tally_text(tally))


def _verdict_text(verdict: "Verdict") -> str:
    """What --verify found, with the likely cause of any difference and what could not be compared."""
    lines = [
        f"{verdict.operations:,} operations replayed: "
        f"{verdict.compared:,} events compared, {verdict.mismatched:,} mismatched"
    ]
    if verdict.first:
        by_kind = ", ".join(f"{count:,} {kind}" for kind, count in verdict.kinds.items())
        lines[0] += f" ({by_kind})"
        lines.append(f"first difference: {verdict.first}")
        if verdict.other_revision:
            lines.append(
                f"{verdict.other_revision:,} operations were scored by another revision of the engine: "
                "verify them with the version of periop that published them"
            )
        if verdict.erased:
            lines.append(
                f"{verdict.erased:,} operations have been erased or pruned: "
                "a DoseFormer score that had one as a neighbour will differ"
            )
    for digest, count in verdict.missing_bundles.items():
        lines.append(
            f"{count:,} operations need bundle {digest}, which is not archived: name it with --model"
        )
    if verdict.pending:
        lines.append(
            f"{verdict.pending:,} events were not compared, because the archive is still catching up"
        )
    if verdict.never_scored:
        lines.append(
            f"{verdict.never_scored:,} operations were never scored live: there is nothing to compare"
        )
    if not verdict.compared:
        lines.append("not verified: no event was compared")
    return "\n".join(lines)


def _tally_text(tally: "ReplayCounts") -> str:
    """What a replay gave, with a line for each bundle's scores and alerts."""
    lines = [f"{tally.operations:,} operations replayed, with {tally.monitor_alerts:,} silent-monitor alerts"]
    for bundle, counts in tally.bundles.items():
        lines.append(
            f"{bundle.outcome} by {bundle.method} {bundle.digest[:12]} ({bundle.provenance.lower()} data): "
            f"{counts['scores']:,} scores, {counts['without_score']:,} withheld, "
            f"{counts['alerts']:,} alerts in {counts['operations_alerted']:,} operations"
        )
    if tally.never_scored:
        lines.append(f"{tally.never_scored:,} operations were never scored live: name a bundle with --model")
    return "\n".join(lines)
