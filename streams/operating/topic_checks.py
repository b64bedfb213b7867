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
    check: str
    level: Level
    """Workers refuse to start on a fault in the topics or the pins."""
    detail: str
    fix: str = ""


async def inspect_topics(cluster: Cluster, layout: ClusterLayout) -> list[Finding]:
    """Only what is amiss."""
    names = asdict(cluster.topics)
    findings = list(_partitions(names, layout))
    configs = await _configs(cluster, list(layout.topics))
    for field, name in names.items():
        if name in configs:
            findings += _retention(field, name, configs[name])
            findings += _replication(name, layout.topics[name], configs[name], layout.brokers)
    if unread := sorted(layout.topics.keys() - configs.keys()):
        detail = f"the settings of {', '.join(unread)} cannot be read, and so are unchecked"
        findings.append(Finding("retention", "warning", detail, "grant DescribeConfigs on them"))
    return findings


async def _configs(cluster: Cluster, topics: list[str]) -> dict[str, dict[str, str]]:
    async with admin_client(cluster) as admin:
        answers = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, t) for t in topics])
    return {
        name: {entry[0]: entry[1] for entry in entries}
        for answer in answers
        for error, _, _, name, entries in answer.resources
        if not error
    }


def _partitions(names: Mapping[str, str], layout: ClusterLayout) -> Iterator[Finding]:
    if layout.forbidden:
        detail = f"this login may not use {', '.join(sorted(layout.forbidden))}"
        yield Finding("topics", "fault", detail, "grant it Describe, Read and Write on them")
    if missing := [name for name in names.values() if name not in {*layout.topics, *layout.forbidden}]:
        yield Finding("topics", "fault", f"Kafka has no {', '.join(missing)}", "run periop topics create")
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


def _alter(topic: str, setting: str, value: object) -> str:
    return (
        f"kafka-configs.sh --bootstrap-server BROKER --alter --topic {topic} --add-config {setting}={value}"
    )


def _retention(field: str, topic: str, config: Mapping[str, str]) -> Iterator[Finding]:
    wanted, policy = TOPIC_CONFIGS[field], config["cleanup.policy"]

    def amiss(level: Level, setting: str, harm: str) -> Finding:
        detail = f"{topic} has {setting}={config[setting]}, {harm}"
        return Finding("retention", level, detail, _alter(topic, setting, wanted.get(setting, -1)))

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
    if int(config["max.message.bytes"]) < int(str(wanted.get("max.message.bytes", 1_000_000))):
        fix = _alter(topic, "max.message.bytes", wanted.get("max.message.bytes", 2**20))
        detail = f"{topic} has max.message.bytes={config['max.message.bytes']}, less than periop may write"
        yield Finding("retention", "warning", detail, fix)


def _replication(name: str, topic: TopicLayout, config: Mapping[str, str], brokers: int) -> Iterator[Finding]:
    def warning(detail: str, fix: str) -> Finding:
        return Finding("replication", "warning", f"{name} {detail}", fix)

    needed = int(config["min.insync.replicas"])
    if topic.replicas < min(brokers, 3):
        yield warning(
            f"has {topic.replicas} of a possible {min(brokers, 3)} replicas",
            "add more with kafka-reassign-partitions.sh",
        )
    if needed < 2 < topic.replicas:
        yield warning("can accept a write that only one broker has", _alter(name, "min.insync.replicas", 2))
    if topic.in_sync < topic.replicas:
        effect = ", so writes are waiting" if topic.in_sync < min(needed, topic.replicas) else ""
        yield warning(
            f"has {topic.in_sync} of {topic.replicas} replicas in sync{effect}", "bring the brokers back"
        )
    if config["unclean.leader.election.enable"] == "true":
        yield warning(
            "may elect a leader that lacks records", _alter(name, "unclean.leader.election.enable", "false")
        )
