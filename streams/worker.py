"""A worker: any of the stages, run together in one process."""

import asyncio
import gc
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from threadpoolctl import threadpool_limits

from ..models.bundle import Bundle
from ..schemas import wire
from ..storage.archive import Archive
from .engine import AlertPolicy, Engine, EngineSettings
from .kafka.agent import Agent
from .kafka.cluster import Cluster
from .kafka.hooks.fetching import install_fast_fetching
from .kafka.metrics import MeteredPublisher
from .kafka.wall_clock import wall_clock
from .matching import MatchingSettings
from .publisher import MAX_RECORD_BYTES, Message, Publisher
from .stages.admission import MAX_OPEN_OPERATIONS
from .stages.clock import keep_time
from .stages.graph import GraphFollower, GraphVersion
from .stages.matcher import MatcherStage
from .stages.scorer import Scorer
from .stages.sequencer import Sequencer
from .stages.sink import Sink

log = logging.getLogger(__name__)

GC_THRESHOLDS = 4_000, 0, 10_000
"""Young objects are looked at a millisecond at a time, and all objects seldom: few here are in cycles."""

_Start = Callable[[Coroutine[Any, Any, None]], None]
"""Runs a coroutine in the background until the agents stop."""


@dataclass(frozen=True)
class Scoring:
    """What a scorer needs: the bundles that score, those that shadow them, and the rules to score by."""

    models: Sequence[Bundle]
    shadows: Sequence[Bundle] = ()
    settings: EngineSettings = field(default_factory=EngineSettings)
    policy: AlertPolicy = field(default_factory=AlertPolicy)
    max_open_operations: int = MAX_OPEN_OPERATIONS

    def engine(self) -> Engine:
        """A new engine with the bundles' models, holding no operations yet."""
        models = [bundle.model() for bundle in self.models]
        shadows = [bundle.model() for bundle in self.shadows]
        return Engine(models, shadows, self.settings, self.policy)


@dataclass
class Worker:
    """The stages that one process runs.

    It is a sequencer if it has a key, a scorer if it has scoring, and a sink if it has an archive.
    """

    cluster: Cluster
    key: bytes | None = None
    scoring: Scoring | None = None
    archive: Archive | None = None
    now: Callable[[], int] = wall_clock
    matching: MatchingSettings = field(default_factory=MatchingSettings)
    accept_lost_state: bool = False
    pins: Mapping[str, str] = field(default_factory=dict)
    """What the archive must agree with before the sink writes to it."""
    agents: list[Agent] = field(default_factory=list, init=False)

    async def run(self, stop: asyncio.Event) -> None:
        """Run the stages until `stop` is set.

        A failure in any part stops them all, with nothing committed past it.
        """
        install_fast_fetching()
        cluster = self.cluster
        self.agents = []
        async with MeteredPublisher.open(cluster) as publisher, asyncio.TaskGroup() as group:
            background: list[asyncio.Task[None]] = []

            def start(work: Coroutine[Any, Any, None]) -> None:
                background.append(group.create_task(work))

            if self.key:
                await self._add_sequencer(self.key, publisher, start)
            if self.scoring:
                await self._add_scorer(self.scoring, publisher, start)
            if self.archive:
                sink = Sink(cluster, publisher, self.archive, self.pins)
                self.agents.append(Agent(cluster, sink, publisher))
            for agent in self.agents:
                agent.accept_lost_state = self.accept_lost_state
            # Or the collector walks torch's million objects again and again in the middle of a batch.
            gc.freeze()
            gc.set_threshold(*GC_THRESHOLDS)
            await asyncio.wait([group.create_task(agent.run(stop)) for agent in self.agents])
            for task in background:
                task.cancel()

    async def _add_sequencer(self, key: bytes, publisher: Publisher, start: _Start) -> None:
        """Add the agents of the sequencer and the matcher, once the graph's version is known."""
        cluster = self.cluster
        version = GraphVersion(cluster)
        start(version.follow())
        await version.known.wait()
        sequencer = Sequencer(cluster=cluster, publisher=publisher, graph=version, key=key, now=self.now)
        matcher = MatcherStage(cluster, publisher, self.matching, self.now)
        self.agents.append(Agent(cluster, sequencer, publisher))
        self.agents.append(Agent(cluster, matcher, publisher))

    async def _add_scorer(self, scoring: Scoring, publisher: Publisher, start: _Start) -> None:
        """Add the scorer's agent, and start the graph follower and the clock that it relies on."""
        cluster = self.cluster
        engine = scoring.engine()
        threadpool_limits(1)  # batches are small, and further threads only spin on a busy host
        await self._publish_bundles(publisher, [*scoring.models, *scoring.shadows])
        graph = GraphFollower(cluster, publisher, engine.models)
        scorer = Scorer(
            cluster=cluster,
            publisher=publisher,
            graph=graph,
            engine=engine,
            max_open=scoring.max_open_operations,
        )
        self.agents.append(scorer.agent)
        start(graph.follow())
        start(keep_time(cluster, publisher, scorer.agent, engine, self.now))

    async def _publish_bundles(self, publisher: Publisher, bundles: Sequence[Bundle]) -> None:
        """Send a copy of each bundle to the audit topic.

        The sink archives them, so that a replay years later has the very bundles that scored.
        """
        for bundle in bundles:
            copy = wire.encode(bundle.copy())
            if len(copy) > MAX_RECORD_BYTES * 0.99:
                log.warning("bundle %s is too large to archive: keep its folder for replay", bundle.digest)
            else:
                await publisher.deliver([Message(self.cluster.topics.audit, bundle.digest.encode(), copy)])
