"""The encoder, one bin at a time, for a batch of operations that each stand at a bin of their own.

A closed bin's step is committed to the operation's memo. An open bin's is provisional: it starts from the
committed state and is then forgotten. So a score costs one step, or two, however long the operation has run.

A state is one row of numbers: the channels' traces, the features of the WINDOW - 1 latest bins, and then the
network's `Memory`, whose numerator and denominator come last.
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
        """Whether `later` only adds closed bins to this, so that encoding can go on from here."""
        return (
            self.static == later.static and self.length <= later.length and later.bins.startswith(self.bins)
        )


class Encoded(NamedTuple):
    """What the encoder makes of a batch, ready for the graph and the head."""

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
        self._tips: dict[int, tuple[Inputs, Committed, int]] = {}  # each memo's latest closed step, by its id
        self._nothing = np.zeros((1, len(spec.channels)))
        running = np.array(running_factors(spec), bool)
        self._statics = np.array([inputs.static for inputs in batch])[:, ~running]
        self._reads = [self._plan(inputs, index) for index, inputs in enumerate(batch)]

    def run(self, members: Sequence[Member]) -> Encoded:
        """Take the steps, and commit those of closed bins."""
        tables, masses = zip(*(self._run(member, index) for index, member in enumerate(members)), strict=True)
        leading = self._leading(masses[0].tolist())
        self._commit(tables, leading)
        read = [table[self._reads] for table in tables]  # for each member, [inputs, state]
        denominators = read[0][:, -1].tolist()
        attention = [
            [(index, mass / total) for mass, index in sorted(leading[step], reverse=True)[:LEADING_INTERVALS]]
            for step, total in zip(self._reads, denominators, strict=True)
        ]
        shortcuts = [self._shortcut(member, states) for member, states in zip(members, read, strict=True)]
        hidden = members[0].network.shape.hidden
        embeddings = [states[:, -hidden - 1 : -1] / states[:, -1:] for states in read]  # (3)
        return Encoded(embeddings, np.mean(shortcuts, axis=0), attention)

    def _commit(self, tables: Sequence[Floats], leading: list[Leading]) -> None:
        """Keep in each operation's memo the states after its last closed bin, if they are new."""
        for inputs, tip, step in self._tips.values():
            if step not in self._resumed:
                states = tuple(table[step].copy() for table in tables)
                inputs.memo["committed"] = Committed(tip.static, tip.bins, tip.length, states, leading[step])

    @torch.inference_mode()
    def _shortcut(self, member: Member, states: Floats) -> Floats:
        """What `Shape.shortcut` adds to each input's log-odds, from the latest features in its state."""
        shape = member.network.shape
        if not shape.shortcut:
            return np.zeros(len(states))
        latest = states[:, None, : -3 * shape.hidden - 1][..., -widths(self._spec).dynamic :]
        static = flagged(member.scales.static(self._statics))
        return member.network.shortcut(torch.from_numpy(latest), torch.from_numpy(static)).numpy()[:, 0]

    def _plan(self, inputs: Inputs, index: int) -> int:
        """Add the steps that one input needs, and return the one that leaves the state to score."""
        bins = at_least_one(inputs.bins, self._spec)
        closed = inputs.closed_bins
        now = Committed(self._statics[index].tobytes(), bins[:closed].tobytes(), closed)
        tip = self._tips.get(id(inputs.memo))
        if tip is None:
            before = inputs.memo.get("committed")
            step = None
        else:  # the operation came earlier in this batch
            _, before, step = tip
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
        """Add a step with no parent, whose state has seen `length` bins, and return it."""
        self._parents.append(-1)
        self._depths.append(0)
        self._lengths.append(length)
        return len(self._parents) - 1

    def _extend(self, step: int, bins: Floats) -> int:
        """Add a step for each of `bins` that `step` has not seen, and return the last."""
        done = self._lengths[step]
        if done < len(bins):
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
        """Take every step with one member, and return each step's state and its attention mass.

        Steps at the same depth of the forest are a level, and are taken together.
        """
        network = member.network
        hidden = network.shape.hidden
        count = len(self._parents)
        channels, width, _, _ = widths(self._spec)
        cuts = np.cumsum([TRACE * channels, (WINDOW - 1) * width, 3 * hidden + 1])
        states = np.zeros((count, cuts[-1]))
        masses = np.zeros(count)
        # These three are views, so writing to them fills `states`.
        traces = states[:, : cuts[0]]
        earlier = states[:, cuts[0] : cuts[1]]
        memories = states[:, cuts[1] :]

        # The roots.
        for root, committed in self._resumed.items():
            states[root] = committed.states[index]
        if self._fresh:
            static = flagged(member.scales.static(self._statics[list(self._fresh.values())]))
            memories[list(self._fresh)] = torch.cat(network.begin(torch.from_numpy(static)), 1).numpy()
        if not self._bins:
            return states, masses

        # The features, level by level. They do not depend on the LSTM, so the CNN then takes all at once.
        parents, depths, lengths = np.array([self._parents, self._depths, self._lengths])
        steps = np.flatnonzero(depths)
        levels = [np.flatnonzero(depths[steps] == depth) for depth in range(1, depths.max() + 1)]
        bins = with_amounts(np.concatenate(self._bins), np.concatenate(self._previous), self._spec)
        scaled = member.scales.channels(bins)
        windows = np.empty((len(steps), WINDOW * width))
        for level in levels:
            step = steps[level]
            parent = parents[step]
            trace = advance(traces[parent].reshape(len(level), TRACE, channels).swapaxes(0, 1), scaled[level])
            window = np.hstack([earlier[parent], bin_features(trace, lengths[step])])
            windows[level] = window
            traces[step] = np.hstack(list(trace))
            earlier[step] = window[:, width:]
        convolved = network.convolve(torch.from_numpy(windows)).numpy()

        # The LSTM and the attention, level by level.
        for level in levels:
            step = steps[level]
            parts = torch.from_numpy(memories[parents[step]]).split_with_sizes([hidden] * 3 + [1], 1)
            _, mass, memory = network.encode(torch.from_numpy(convolved[level, None]), Memory(*parts))
            memories[step] = torch.cat(memory, 1).numpy()
            masses[step] = mass.numpy()[:, 0]
        return states, masses

    def _leading(self, masses: list[float]) -> list[Leading]:
        """The leading intervals after each step, from its parent's and its own attention mass."""
        found: list[Leading] = []
        for step, (parent, length, mass) in enumerate(zip(self._parents, self._lengths, masses, strict=True)):
            interval, place = divmod(length - 1, WINDOW)
            if parent < 0:
                found.append(self._resumed[step].leading if step in self._resumed else ())
            elif place:  # the bin adds to the current interval
                so_far, _ = found[parent][-1]
                found.append((*found[parent][:-1], (so_far + mass, interval)))
            else:  # the bin opens an interval, and only the heaviest of those before it are kept
                found.append((*sorted(found[parent])[-LEADING_INTERVALS:], (mass, interval)))
        return found
