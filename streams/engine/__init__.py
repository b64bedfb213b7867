"""The engine: journal entries in, risk events and alerts out. It has no I/O, no clock and no Faust.

Theory of operation
-------------------

Everything that a score depends on is an *entry* in one operation's journal: some samples, some HIS events, or
a *clock entry*, which says only that nothing more had come by then. So the same journal always gives the same
events, and live scoring, replay and training can all be this one fold.

The engine holds an `Operation` for each open operation. It has three parts:

- The *monitor* drops artefacts and reduces samples to one median for each channel and minute.
- The *chart* holds the facts and series that follow from the standing HIS events, up to an outcome's
  *horizon*. `schemas.timeline` says which events stand, and what phase and horizons they give.
- The *alert book* remembers which alerts are raised.

`Engine.fold` works in two halves, so that the models can score many operations at once:

1. `plan` gives each entry to an `EntryProcessor`, which changes the operation and lists what is now due. A
   score is due when a *bin* closes, that is, one of a bundle's steps of time, or when an input changes. Its
   *view* is fixed there and then: the bundle's inputs, or the reason that they will not do.
2. `carry_out` scores all the views in one batch for each bundle, then applies the alert policy in order.

Input that no score uses is named in a *notice*. A *setup* is the bundles, settings and policy in force. Each
operation records it whenever it changes, so that a replay can change over at the same entry.

An operation that has been idle long enough gets a last score and is *freed*. A *marker* stays behind for a
while, so that stragglers cannot revive it. A cancelled operation's marker keeps its events and samples, and
becomes an operation again when the events say that it is going ahead.
"""

from .core import Engine
from .policy import AlertPolicy, AlertRule
from .settings import EngineSettings, Setup

__all__ = ["AlertPolicy", "AlertRule", "Engine", "EngineSettings", "Setup"]
