"""The DoseFormer network, in the order of the paper's section 5 and with its equation numbers.

Training runs it over whole operations and streaming over one bin at a time, carrying `Memory` between calls.

B operations, T bins, X features of a bin, S static features, R running features, F hidden size.
The graph takes G groups, each of Q embeddings that look at the same N nodes.
"""

from math import sqrt
from typing import Annotated, NamedTuple

import torch
from msgspec import Meta, Struct
from torch import Tensor, nn
from torch.nn import functional

WINDOW = 3
"""Bins in one window of the CNN."""
CNN_LAYERS = 3
CNN_CHANNELS = 80
SCORE_LIMIT = 30.0
"""Attention scores stay within this, so their exponentials can be summed without a running maximum."""


class Shape(Struct, frozen=True, forbid_unknown_fields=True):
    """What the paper leaves open."""

    hidden: Annotated[int, Meta(ge=4, le=1024)] = 64
    theta: Annotated[float, Meta(ge=-1, lt=1)] = 0.5
    """The cosine similarity at which an edge begins."""
    neighbours: Annotated[int, Meta(ge=0, le=256)] = 16
    """The most edges that an operation keeps. 0 leaves the graph out."""
    neighbour_outcomes: bool = False
    """Whether a neighbour's value carries its outcome, where that is known."""
    shortcut: bool = False
    """Not in the paper: a linear path from the latest features to the log-odds. It helps small cohorts."""


class Memory(NamedTuple):
    """All that the encoder keeps of the bins so far."""

    hidden: Tensor  # [B, F]
    cell: Tensor  # [B, F]
    numerator: Tensor  # [B, F]  the sum of exp(score) * output
    denominator: Tensor  # [B, 1]  the sum of exp(score)


class Neighbours(NamedTuple):
    """Other patients, as nodes of the graph."""

    embeddings: Tensor  # [G, N, F]
    outcomes: Tensor  # [G, N]  1 or -1, and 0 if unknown
    nearest: Tensor  # [G, Q, N]  whether the node is among the embedding's `Shape.neighbours` nearest


class WindowConvolution(nn.Module):
    """A zero-padded 1x3 convolution within one window, as one banded matrix: much faster than `Conv1d`."""

    taps: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.kaiming_normal_(torch.empty(CNN_CHANNELS, channels, 3)))
        self.bias = nn.Parameter(torch.zeros(CNN_CHANNELS))
        tap_between = torch.arange(WINDOW) - torch.arange(WINDOW)[:, None] + 1  # [to, from]
        self.register_buffer("taps", (tap_between[..., None] == torch.arange(3)).float(), persistent=False)
        self.frozen: tuple[Tensor, Tensor] | None = None

    def banded(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias of the linear layer that does the convolution."""
        band = torch.einsum("pqk,oik->poqi", self.taps, self.weight).reshape(WINDOW * CNN_CHANNELS, -1)
        return band, self.bias.repeat(WINDOW)

    def forward(self, windows: Tensor) -> Tensor:  # [..., WINDOW * channels] -> [..., WINDOW * 80]
        return functional.linear(windows, *(self.frozen or self.banded()))


class DoseFormer(nn.Module):
    """The encoder, the graph attention and the head, as steps that the caller puts together.

    `forward` runs the encoder alone. Its embeddings then go through `edges`, `attend` and `log_odds`.
    """

    def __init__(self, shape: Shape, dynamic: int, static: int, running: int, dropout: float = 0.0) -> None:
        super().__init__()
        # Bundles store the parameters under these names, and a seed draws them in this order.
        self.shape = shape
        size = shape.hidden
        self.dropout = nn.Dropout(dropout)

        # 5.2.1 CNN-LSTM
        self.cnn = nn.ModuleList(map(WindowConvolution, [dynamic] + [CNN_CHANNELS] * (CNN_LAYERS - 1)))
        self.static_mlp = nn.Sequential(nn.Linear(static, size), nn.ReLU(), nn.Linear(size, 2 * size))
        self.lstm = nn.LSTM(CNN_CHANNELS, size, batch_first=True)
        with torch.no_grad():
            # Gates that start at many time scales let the static state last through a long operation.
            input_bias, forget_bias, _, _ = self.lstm.get_parameter("bias_hh_l0").chunk(4)
            forget_bias.copy_(torch.linspace(0, 5, size))
            input_bias.copy_(-forget_bias)

        # 5.2.2 Attention
        self.time_query = nn.Linear(size, size, bias=False)
        self.time_key = nn.Linear(size, 1, bias=False)

        # 5.3.3 Node embedding update
        self.query = nn.Linear(size, size, bias=False)
        self.key = nn.Linear(size, size, bias=False)
        self.value = nn.Linear(size, size, bias=False)
        self.outcome_value = nn.Parameter(torch.zeros(size))
        self.norm = nn.LayerNorm(size)
        self.gate = nn.Linear(3 * size, 1)
        nn.init.constant_(self.gate.bias, -2.0)

        # 5.3.4 Prediction
        self.head = nn.Sequential(nn.Linear(size + running, size), nn.ReLU(), nn.Linear(size, 1))
        self.bin_shortcut = nn.Parameter(torch.zeros(1, dynamic))
        self.static_shortcut = nn.Parameter(torch.zeros(1, static))

    def freeze(self) -> None:
        """Fix the weights for scoring only, and build the convolutions' bands once.

        Building them on every call would be a fifth of a small batch's time.
        """
        self.eval()
        self.requires_grad_(False)
        for layer in self.modules():
            if isinstance(layer, WindowConvolution):
                layer.frozen = layer.banded()

    def forward(self, bins: Tensor, static: Tensor) -> tuple[Tensor, Tensor]:
        """Whole operations: the embedding after each bin [B, T, F], and each bin's attention mass [B, T]."""
        padded = functional.pad(bins, (0, 0, WINDOW - 1, 0))  # [B, T + 2, X]  a window ends at its own bin
        windows = padded.unfold(1, WINDOW, 1).transpose(2, 3).flatten(2)  # [B, T, WINDOW * X]
        embeddings, mass, _ = self.encode(self.convolve(windows), self.begin(static))
        return embeddings, mass

    # 5.2.1 CNN-LSTM

    def convolve(self, windows: Tensor) -> Tensor:  # [..., WINDOW * X] -> [..., 80]
        """Reduce each window of bins to one input of the LSTM."""
        for layer in self.cnn:
            windows = layer(windows).relu_()
        return torch.unflatten(windows, -1, (WINDOW, CNN_CHANNELS)).mean(-2)  # global average pooling

    def begin(self, static: Tensor) -> Memory:  # [B, S]
        """The memory before the first bin. The LSTM starts from what was known before the operation."""
        hidden, cell = self.static_mlp(static).to(static.dtype).chunk(2, -1)
        return Memory(hidden.tanh(), cell, torch.zeros_like(cell), torch.zeros_like(cell[:, :1]))

    def encode(self, convolved: Tensor, memory: Memory) -> tuple[Tensor, Tensor, Memory]:  # [B, T, 80]
        """Run the LSTM on from `memory` through these bins, and return what `pool` makes of its outputs."""
        state = memory.hidden[None].contiguous(), memory.cell[None].contiguous()
        outputs, (hidden, cell) = self.lstm(self.dropout(convolved), state)  # O  [B, T, F]
        return self.pool(outputs, memory._replace(hidden=hidden[0], cell=cell[0].to(memory.cell.dtype)))

    # 5.2.2 Attention

    def pool(self, outputs: Tensor, memory: Memory) -> tuple[Tensor, Tensor, Memory]:  # [B, T, F]
        """Attend over time: each prefix's embedding [B, T, F], each bin's mass [B, T], and the memory after.

        The shapes in the paper's equation 2 do not agree: K alone gives one score for each bin.
        """
        scores = self.time_key(self.time_query(outputs).tanh())  # (1)  [B, T, 1]
        mass = scores.to(memory.cell.dtype).clamp(-SCORE_LIMIT, SCORE_LIMIT).exp()
        denominator = memory.denominator[:, None] + mass.cumsum(1)  # (2)  a softmax over each prefix
        numerator = memory.numerator[:, None] + (mass * outputs).cumsum(1)
        embeddings = numerator / denominator  # (3)  h  [B, T, F]
        after = Memory(memory.hidden, memory.cell, numerator[:, -1], denominator[:, -1])
        return embeddings, mass[..., 0], after

    # 5.3.2 Input construction

    def edges(self, h: Tensor, near: Neighbours) -> tuple[Tensor, Tensor]:  # [G, Q, F]
        """Each node's cosine similarity and its edge's weight, both [G, Q, N].

        A weight falls to zero at theta, so no edge comes or goes with a jump that rounding could set off.
        """
        similarity = functional.normalize(h, dim=-1) @ functional.normalize(near.embeddings, dim=-1).mT
        weights = (similarity - self.shape.theta).relu() * near.nearest / (1 - self.shape.theta)
        return similarity, weights

    # 5.3.3 Node embedding update

    def attend(self, h: Tensor, near: Neighbours, weights: Tensor) -> Tensor:  # [G, Q, F] -> [G, Q, F]
        """Update each embedding with what it gathers from its neighbours, along edges of these weights."""
        # The maps are linear, so q.(W_K h_j) = (q W_K).h_j and sum(a W_V h_j) = W_V sum(a h_j): a node needs
        # no key or value of its own.
        query = self.query(h) @ self.key.weight / sqrt(self.shape.hidden)  # (4)
        scores = (query @ near.embeddings.mT).clamp(-SCORE_LIMIT, SCORE_LIMIT)  # [G, Q, N]
        mass = weights * scores.exp()  # the second exp in equation 5 is a slip
        alpha = mass / (mass.sum(-1, keepdim=True) + 1e-18)  # (5)
        gathered = self.value(alpha @ near.embeddings)
        if self.shape.neighbour_outcomes:
            gathered = gathered + alpha @ near.outcomes[..., None] * self.outcome_value
        information = functional.leaky_relu(self.norm(gathered.to(h.dtype)))  # (6)  I
        beta = self.gate(torch.cat([information, h, information - h], -1)).sigmoid()
        beta = beta * weights.sum(-1, keepdim=True).tanh()  # the gate shuts as the last edge fades
        updated: Tensor = (1 - beta) * h + beta * information  # (7)  h'
        return updated

    # 5.3.4 Prediction

    def log_odds(self, h: Tensor, running: Tensor) -> Tensor:  # [..., F], [..., R] -> [...]
        """The log-odds of the outcome. Equation 8's softmax over two classes is the sigmoid of this."""
        log_odds: Tensor = self.head(torch.cat([self.dropout(h), running], -1))[..., 0]
        return log_odds.to(running.dtype)

    def shortcut(self, bins: Tensor, static: Tensor) -> Tensor:  # [B, T, X], [B, S] -> [B, T]
        """What `Shape.shortcut` adds to the log-odds."""
        return (bins @ self.bin_shortcut.T)[..., 0] + static @ self.static_shortcut.T
