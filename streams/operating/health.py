"""A running worker, looked at from outside its agents: is it working, and is the cluster still the same?"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import astuple

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaError

from ..kafka import metrics
from ..kafka.admin import reader
from ..kafka.agent import Agent
from ..kafka.hooks.metadata import ClusterLayout, layout_of
from ..stages.matcher import MatcherStage
from ..stages.scorer import Scorer
from ..stages.sink import Sink
from ..worker import Worker

LOOK_EVERY_S = 2.0
KAFKA_AWAY_S = 15.0
STALLED_S = 30.0
HUNG_S = 600.0


class TopicsChanged(Exception):
    """A topic was recreated or given more partitions, so the start-up checks have to be made again."""


class Health:
    """Says whether a worker is ready or hung, and keeps its gauges. `watch` must be running meanwhile."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._heard_at_s = time.monotonic()
        self._back_at_s = self._heard_at_s
        """When Kafka last came back from an outage, or else when watching began."""

    def troubles(self) -> dict[str, str]:
        """Why each role that is not ready is not."""
        if not self._worker.agents:
            return {"worker": "starting"}
        troubles = {}
        for agent in self._worker.agents:
            trouble = self._trouble(agent)
            if trouble:
                troubles[agent.stage.role] = trouble
        return troubles

    def hung(self) -> bool:
        """Whether an agent is stuck for a reason that a restart might cure.

        An outage of Kafka or the archive is no such reason.
        """
        in_touch = not self._kafka_away() and time.monotonic() - self._back_at_s > HUNG_S
        return in_touch and any(_stuck_s(agent) > HUNG_S for agent in self._worker.agents)

    def measure(self) -> None:
        """Bring the gauges up to date."""
        metrics.UNMATCHED.clear()
        for agent in self._worker.agents:
            if isinstance(agent.stage, MatcherStage) and agent.stage.matcher:
                for reason, count in agent.stage.matcher.waiting().items():
                    metrics.UNMATCHED.labels(reason).set(count)
            metrics.READY.labels(agent.stage.role).set(not self._trouble(agent))
            if isinstance(agent.stage, Scorer):
                operations = agent.stage.engine.operations.values()
                metrics.OPEN_OPERATIONS.set(sum(1 for operation in operations if not operation.status.freed))

    async def watch(self, checked: ClusterLayout) -> None:
        """Keep asking the cluster about its topics and the lag, until cancelled.

        It raises `TopicsChanged` if a topic has been recreated or given more partitions since `checked`.
        """
        async with reader(self._worker.cluster) as consumer:
            while True:
                with suppress(KafkaError, TimeoutError):
                    async with asyncio.timeout(KAFKA_AWAY_S / 3):
                        await self._look(consumer, checked)
                await asyncio.sleep(LOOK_EVERY_S)

    async def _look(self, consumer: AIOKafkaConsumer, checked: ClusterLayout) -> None:
        """Note that Kafka answers, check that the topics are the same, and measure the lag."""
        layout = await layout_of(consumer, astuple(self._worker.cluster.topics))
        if self._kafka_away():
            self._back_at_s = time.monotonic()
        self._heard_at_s = time.monotonic()
        for name, topic in layout.topics.items():
            if topic.identity != checked.topics[name].identity:
                raise TopicsChanged(f"{name} is now {topic.identity}")
        await self._measure_lag(consumer)

    async def _measure_lag(self, consumer: AIOKafkaConsumer) -> None:
        # The agents' own fetches would not do: a partition that is paused is not fetched.
        agents = self._worker.agents
        partitions = {tp for agent in agents for tp in agent.positions}
        ends = await consumer.end_offsets(list(partitions))
        for agent in agents:
            lag: Counter[str] = Counter()
            for tp, position in agent.positions.items():
                lag[tp.topic] += max(ends.get(tp, 0) - position, 0)
            for topic in agent.stage.topics:
                metrics.LAG.labels(agent.stage.role, topic).set(lag[topic])

    def _kafka_away(self) -> bool:
        return time.monotonic() - self._heard_at_s > KAFKA_AWAY_S

    def _trouble(self, agent: Agent) -> str | None:
        """Why this agent is not ready, or None if it is."""
        if self._kafka_away():
            return "Kafka is away"
        if not agent.ready:
            return "recovering"
        if isinstance(agent.stage, Sink) and agent.stage.away:
            return "the archive is away"
        return "stalled" if _stuck_s(agent) > STALLED_S else None


def _stuck_s(agent: Agent) -> float:
    """How long it is since the agent finished a step. It is 0 for a spare, which has no partitions."""
    spare = agent.ready and not agent.positions
    return 0 if spare else time.monotonic() - agent.stepped_at_s
