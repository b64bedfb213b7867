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
from ..stages.matcher import Matching
from ..stages.scorer import Scorer
from ..stages.sink import Sink
from ..worker import Worker

LOOK_EVERY_S = 2.0
KAFKA_AWAY_S = 15.0
STALLED_S = 30.0
HUNG_S = 600.0


class TopicsChanged(Exception):
    """The start-up checks have to be made again."""


class Health:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._heard_at_s = self._back_at_s = time.monotonic()

    def troubles(self) -> dict[str, str]:
        """Why each role that is not ready is not."""
        if not self._worker.agents:
            return {"worker": "starting"}
        return {
            agent.stage.role: trouble for agent in self._worker.agents if (trouble := self._trouble(agent))
        }

    def hung(self) -> bool:
        """Stuck for a reason that a restart might cure, which an outage of Kafka or the archive is not."""
        in_touch = not self._kafka_away() and time.monotonic() - self._back_at_s > HUNG_S
        return in_touch and any(_stuck_s(agent) > HUNG_S for agent in self._worker.agents)

    def measure(self) -> None:
        """Bring the gauges up to date."""
        metrics.UNMATCHED.clear()
        for agent in self._worker.agents:
            if isinstance(agent.stage, Matching) and agent.stage.matcher:
                for reason, count in agent.stage.matcher.waiting().items():
                    metrics.UNMATCHED.labels(reason).set(count)
            metrics.READY.labels(agent.stage.role).set(not self._trouble(agent))
            if isinstance(agent.stage, Scorer):
                metrics.OPEN_OPERATIONS.set(
                    sum(not op.status.freed for op in agent.stage.engine.operations.values())
                )

    async def watch(self, checked: ClusterLayout) -> None:
        """Until cancelled, or until a topic is recreated or given more partitions."""
        async with reader(self._worker.cluster) as consumer:
            while True:
                with suppress(KafkaError, TimeoutError):
                    async with asyncio.timeout(KAFKA_AWAY_S / 3):
                        await self._look(consumer, checked)
                await asyncio.sleep(LOOK_EVERY_S)

    async def _look(self, consumer: AIOKafkaConsumer, checked: ClusterLayout) -> None:
        layout = await layout_of(consumer, astuple(self._worker.cluster.topics))
        if self._kafka_away():
            self._back_at_s = time.monotonic()
        self._heard_at_s = time.monotonic()
        for name, topic in layout.topics.items():
            if topic.identity != checked.topics[name].identity:
                raise TopicsChanged(f"{name} is now {topic.identity}")
        # The agents' own fetches would not do: a partition that is paused is not fetched.
        agents = self._worker.agents
        ends = await consumer.end_offsets(list({tp for agent in agents for tp in agent.positions}))
        for agent in agents:
            lag: Counter[str] = Counter()
            for tp, position in agent.positions.items():
                lag[tp.topic] += max(ends.get(tp, 0) - position, 0)
            for topic_name in agent.stage.topics:
                metrics.LAG.labels(agent.stage.role, topic_name).set(lag[topic_name])

    def _kafka_away(self) -> bool:
        return time.monotonic() - self._heard_at_s > KAFKA_AWAY_S

    def _trouble(self, agent: Agent) -> str | None:
        if self._kafka_away():
            return "Kafka is away"
        if not agent.ready:
            return "recovering"
        if isinstance(agent.stage, Sink) and agent.stage.away:
            return "the archive is away"
        return "stalled" if _stuck_s(agent) > STALLED_S else None


def _stuck_s(agent: Agent) -> float:
    spare = agent.ready and not agent.positions
    return 0 if spare else time.monotonic() - agent.stepped_at_s
