"""The encoder, one bin at a time, for a batch of operations that each stand at a bin of their own.

A closed bin's step is committed to the operation's memo. An open bin's is provisional: it starts from the
committed state and is then forgotten. So a score costs one step, or two, however long the operation has run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..inputs import Floats, Inputs, InputSpec
from .features import (
    TRACE,
    advance,
    at_least_one,
    bin_features,
    flagged,
    running_factors,
    widths,
    with_amounts,
)
from .member import Member
from .network import WINDOW, Memory

LEADING_INTERVALS = 3

Leading = tuple[tuple[float, int], ...]
"""Attention mass and index of the heaviest past intervals, each WINDOW bins long, and last of the current."""


class Committed(NamedTuple):
    """An operation after its closed bins. It holds only while it is given the same factors and bins."""

    static: bytes
    bins: bytes
    length: int
    states: tuple[Floats, ...] = ()
    """One for each member."""
    leading: Leading = ()

    def leads_to(self, later: "Committed") -> bool:
        return (
            self.static == later.static and self.length <= later.length and later.bins.startswith(self.bins)
        )


class Encoded(NamedTuple):
    embeddings: list[Floats]
    """For each member, [inputs, F]."""
    shortcut: Floats
    """[inputs]: the members' mean."""
    attention: list[list[tuple[int, float]]]
    """For each input, the first member's leading intervals and their shares."""


class Steps:
    """The steps that a batch calls for, as a forest: a root is a first or a committed state."""

    def __init__(self, batch: Sequence[Inputs], spec: InputSpec) -> None:
        self._spec = spec
        self._parents: list[int] = []
        self._depths: list[int] = []
        self._lengths: list[int] = []
        self._bins: list[Floats] = []  # of the steps that are not roots, in their order
        self._previous: list[Floats] = []  # the bin before each of those
        self._fresh: dict[int, int] = {}  # a first state's step, and the input that it starts from
        self._resumed: dict[int, Committed] = {}
        self._tips: dict[int, tuple[Inputs, Committed, int]] = {}
        self._nothing = np.zeros((1, len(spec.channels)))
        running = np.array(running_factors(spec), bool)
        self._statics = np.array([inputs.static for inputs in batch])[:, ~running]
        self._reads = [self._plan(inputs, index) for index, inputs in enumerate(batch)]

    def run(self, members: Sequence[Member]) -> Encoded:
        """Take the steps, and commit those of closed bins."""
        tables, masses = zip(*(self._run(member, index) for index, member in enumerate(members)), strict=True)
        leading = self._leading(masses[0].tolist())
        for inputs, committed, step in self._tips.values():
            if step not in self._resumed:
                states = tuple(table[step].copy() for table in tables)
                inputs.memo["committed"] = Committed(*committed[:3], states, leading[step])
        hidden, read = members[0].network.shape.hidden, [table[self._reads] for table in tables]
        attention = [
            [(index, mass / total) for mass, index in sorted(leading[step], reverse=True)[:LEADING_INTERVALS]]
            for step, total in zip(self._reads, read[0][:, -1].tolist(), strict=True)
        ]
        shortcut = np.mean([self._shortcut(*pair) for pair in zip(members, read, strict=True)], axis=0)
        return Encoded([states[:, -hidden - 1 : -1] / states[:, -1:] for states in read], shortcut, attention)

    @torch.inference_mode()
    def _shortcut(self, member: Member, states: Floats) -> Floats:
        shape = member.network.shape
        if not shape.shortcut:
            return np.zeros(len(states))
        latest = states[:, None, : -3 * shape.hidden - 1][..., -widths(self._spec).dynamic :]
        static = flagged(member.scales.static(self._statics))
        return member.network.shortcut(torch.from_numpy(latest), torch.from_numpy(static)).numpy()[:, 0]

    def _plan(self, inputs: Inputs, index: int) -> int:
        """The step that leaves the state to score."""
        bins, closed = at_least_one(inputs.bins, self._spec), inputs.closed_bins
        now = Committed(self._statics[index].tobytes(), bins[:closed].tobytes(), closed)
        _, before, step = self._tips.get(id(inputs.memo)) or (inputs, inputs.memo.get("committed"), None)
        if before is None or not before.leads_to(now):
            step = self._root(0)
            self._fresh[step] = index
        elif step is None:
            step = self._root(before.length)
            self._resumed[step] = before
        step = self._extend(step, bins[:closed])
        self._tips[id(inputs.memo)] = inputs, now, step
        return self._extend(step, bins)

    def _root(self, length: int) -> int:
        self._parents.append(-1)
        self._depths.append(0)
        self._lengths.append(length)
        return len(self._parents) - 1

    def _extend(self, step: int, bins: Floats) -> int:
        """From `step` through the rest of `bins`."""
        if (done := self._lengths[step]) < len(bins):
            self._bins.append(bins[done:])
            self._previous += [bins[done - 1 : -1]] if done else [self._nothing, bins[:-1]]
        for _ in range(done, len(bins)):
            self._parents.append(step)
            self._depths.append(self._depths[step] + 1)
            self._lengths.append(self._lengths[step] + 1)
            step = len(self._parents) - 1
        return step

    @torch.inference_mode()
    def _run(self, member: Member, index: int) -> tuple[Floats, Floats]:
        """Every step's state, as one row of traces, earlier features and `Memory`, and its attention mass."""
        network, hidden, count = member.network, member.network.shape.hidden, len(self._parents)
        channels, width, _, _ = widths(self._spec)
        cuts = np.cumsum([TRACE * channels, (WINDOW - 1) * width, 3 * hidden + 1])
        states, masses = np.zeros((count, cuts[-1])), np.zeros(count)
        traces, earlier, memories = states[:, : cuts[0]], states[:, cuts[0] : cuts[1]], states[:, cuts[1] :]
        for root, committed in self._resumed.items():
            states[root] = committed.states[index]
        if self._fresh:
            static = flagged(member.scales.static(self._statics[list(self._fresh.values())]))
            memories[list(self._fresh)] = torch.cat(network.begin(torch.from_numpy(static)), 1).numpy()
        if not self._bins:
            return states, masses

        parents, depths, lengths = np.array([self._parents, self._depths, self._lengths])
        steps = np.flatnonzero(depths)
        levels = [np.flatnonzero(depths[steps] == depth) for depth in range(1, depths.max() + 1)]
        bins = with_amounts(np.concatenate(self._bins), np.concatenate(self._previous), self._spec)
        scaled, windows = member.scales.channels(bins), np.empty((len(steps), WINDOW * width))
        for level in levels:
            step, parent = steps[level], parents[steps[level]]
            trace = advance(traces[parent].reshape(len(level), TRACE, channels).swapaxes(0, 1), scaled[level])
            windows[level] = window = np.hstack([earlier[parent], bin_features(trace, lengths[step])])
            traces[step], earlier[step] = np.hstack(list(trace)), window[:, width:]
        convolved = network.convolve(torch.from_numpy(windows)).numpy()
        for level in levels:
            step = steps[level]
            parts = torch.from_numpy(memories[parents[step]]).split_with_sizes([hidden] * 3 + [1], 1)
            _, mass, memory = network.encode(torch.from_numpy(convolved[level, None]), Memory(*parts))
            memories[step], masses[step] = torch.cat(memory, 1).numpy(), mass.numpy()[:, 0]
        return states, masses

    def _leading(self, masses: list[float]) -> list[Leading]:
        found: list[Leading] = []
        for step, (parent, length, mass) in enumerate(zip(self._parents, self._lengths, masses, strict=True)):
            interval, place = divmod(length - 1, WINDOW)
            if parent < 0:
                found.append(self._resumed[step].leading if step in self._resumed else ())
            elif place:
                found.append((*found[parent][:-1], (found[parent][-1][0] + mass, interval)))
            else:
                found.append((*sorted(found[parent])[-LEADING_INTERVALS:], (mass, interval)))
        return found
