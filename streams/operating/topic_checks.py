"""Whether the topics are fit to hold periop's state, and what to do where they are not."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Literal, NamedTuple

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from ...schemas.record import DAY, HOUR
from ..kafka.admin import CHANGELOG_OF, SINGLE_PARTITION, TOPIC_CONFIGS, admin_client
from ..kafka.cluster import Cluster
from ..kafka.hooks.metadata import ClusterLayout, TopicLayout

Level = Literal["ok", "warning", "fault"]


class Finding(NamedTuple):
    """The result of one check on a deployment, with what to do about it if anything is amiss."""

    check: str
    level: Level
    """Workers refuse to start on a fault in the topics or the pins."""
    detail: str
    fix: str = ""


async def inspect_topics(cluster: Cluster, layout: ClusterLayout) -> list[Finding]:
    """Check the topics' partitions, retention and replication, and return only what is amiss."""
    names = asdict(cluster.topics)
    findings = list(_check_presence(names, layout))
    findings += _check_partitions(names, layout)
    configs = await _configs(cluster, list(layout.topics))
    for field, name in names.items():
        if name in configs:
            findings += _check_retention(field, name, configs[name])
            findings += _check_message_size(field, name, configs[name])
            findings += _check_replication(name, layout.topics[name], configs[name], layout.brokers)
    unread = sorted(layout.topics.keys() - configs.keys())
    if unread:
        detail = f"the settings of {', '.join(unread)} cannot be read, and so are unchecked"
        findings.append(Finding("retention", "warning", detail, "grant DescribeConfigs on them"))
    return findings


async def _configs(cluster: Cluster, topics: list[str]) -> dict[str, dict[str, str]]:
    """The settings of each of these topics, leaving out any whose settings cannot be read."""
    resources = [ConfigResource(ConfigResourceType.TOPIC, topic) for topic in topics]
    async with admin_client(cluster) as admin:
        responses = await admin.describe_configs(resources)
    configs = {}
    for response in responses:
        for error, _, _, topic, entries in response.resources:
            if not error:
                configs[topic] = {setting: value for setting, value, *_ in entries}
    return configs


def _check_presence(names: Mapping[str, str], layout: ClusterLayout) -> Iterator[Finding]:
    """Faults for topics that are missing, or that this login may not use."""
    if layout.forbidden:
        detail = f"this login may not use {', '.join(sorted(layout.forbidden))}"
        yield Finding("topics", "fault", detail, "grant it Describe, Read and Write on them")
    accounted_for = {*layout.topics, *layout.forbidden}
    missing = [name for name in names.values() if name not in accounted_for]
    if missing:
        yield Finding("topics", "fault", f"Kafka has no {', '.join(missing)}", "run periop topics create")


def _check_partitions(names: Mapping[str, str], layout: ClusterLayout) -> Iterator[Finding]:
    """Faults for a changelog partitioned unlike its source, and for a topic that must have one partition."""
    counts = {field: layout.topics[name].partitions for field, name in names.items() if name in layout.topics}
    for changelog, source in CHANGELOG_OF.items():
        if {changelog, source} <= counts.keys() and counts[changelog] != counts[source]:
            yield Finding(
                "partitions",
                "fault",
                f"{names[source]} has {counts[source]} partitions "
                f"and {names[changelog]} has {counts[changelog]}",
                f"they must be equal: delete {names[changelog]}, then run periop topics create",
            )
    for field in sorted(SINGLE_PARTITION & counts.keys()):
        if counts[field] > 1:
            detail = f"{names[field]} has {counts[field]} partitions, and must have one"
            yield Finding("partitions", "fault", detail, "delete it, then run periop topics create")


def _alter_command(topic: str, setting: str, value: object) -> str:
    """The shell command that changes one of a topic's settings."""
    return (
        f"kafka-configs.sh --bootstrap-server BROKER --alter --topic {topic} --add-config {setting}={value}"
    )


def _check_retention(field: str, topic: str, config: Mapping[str, str]) -> Iterator[Finding]:
    """Findings for settings under which Kafka would drop records that periop still needs."""
    wanted = TOPIC_CONFIGS[field]
    policy = config["cleanup.policy"]

    def amiss(level: Level, setting: str, harm: str) -> Finding:
        detail = f"{topic} has {setting}={config[setting]}, {harm}"
        return Finding("retention", level, detail, _alter_command(topic, setting, wanted.get(setting, -1)))

    if policy != wanted["cleanup.policy"]:
        compacted = wanted["cleanup.policy"] == "compact"
        harm = "so state would expire" if compacted else "so records with one key would replace each other"
        yield amiss("fault", "cleanup.policy", harm)
    elif policy == "delete":
        kept_ms = int(config["retention.ms"])
        if kept_ms >= 0 and wanted["retention.ms"] == -1:
            yield amiss("warning", "retention.ms", "but must be kept for good")
        elif 0 <= kept_ms < DAY:
            yield amiss(
                "warning", "retention.ms", f"so an outage of {kept_ms / HOUR:.1f} hours loses records"
            )
        if int(config["retention.bytes"]) >= 0:
            yield amiss("warning", "retention.bytes", "so a burst can push out records that are still unread")


def _check_message_size(field: str, topic: str, config: Mapping[str, str]) -> Iterator[Finding]:
    """A warning if the topic would refuse the largest record that periop may write to it."""
    wanted = TOPIC_CONFIGS[field]
    needed_bytes = int(str(wanted.get("max.message.bytes", 1_000_000)))
    if int(config["max.message.bytes"]) < needed_bytes:
        fix = _alter_command(topic, "max.message.bytes", wanted.get("max.message.bytes", 2**20))
        detail = f"{topic} has max.message.bytes={config['max.message.bytes']}, less than periop may write"
        yield Finding("retention", "warning", detail, fix)


def _check_replication(
    name: str, topic: TopicLayout, config: Mapping[str, str], brokers: int
) -> Iterator[Finding]:
    """Warnings for a topic that could lose records, or stop taking them, when a broker fails."""

    def warning(detail: str, fix: str) -> Finding:
        return Finding("replication", "warning", f"{name} {detail}", fix)

    min_in_sync = int(config["min.insync.replicas"])
    possible_replicas = min(brokers, 3)
    if topic.replicas < possible_replicas:
        yield warning(
            f"has {topic.replicas} of a possible {possible_replicas} replicas",
            "add more with kafka-reassign-partitions.sh",
        )
    if min_in_sync < 2 and topic.replicas > 2:
        yield warning(
            "can accept a write that only one broker has", _alter_command(name, "min.insync.replicas", 2)
        )
    if topic.in_sync < topic.replicas:
        effect = ", so writes are waiting" if topic.in_sync < min(min_in_sync, topic.replicas) else ""
        yield warning(
            f"has {topic.in_sync} of {topic.replicas} replicas in sync{effect}", "bring the brokers back"
        )
    if config["unclean.leader.election.enable"] == "true":
        yield warning(
            "may elect a leader that lacks records",
            _alter_command(name, "unclean.leader.election.enable", "false"),
        )
