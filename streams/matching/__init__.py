"""Matching: finding the operation for an input that names only a location or a patient. No I/O, no clock.

Theory of operation
-------------------

The `Matcher` folds the unmatched topic, which has every HIS event and every sample that names no operation,
into journal entries. It never decides for good. After each change it works out what every operation should
now hold, and journals the difference from what it has *sent*. So the order of arrival leaves no trace.

HIS events go to the `Directory`. An operation's *own* events are those that name it, and they give its
*outline*: whose it is (`schemas.patients`) and how far it has come (`schemas.timeline`). An *unassigned*
event names only a patient, and `schemas.event_routing` says which of their operations take it. An event
that an operation should no longer hold is withdrawn from it. A long-finished operation is *sealed*: it
then takes only follow-up, such as a death.

Samples go to a *place*: one location or, where the monitor names none, one patient.

- A *visit* is a patient's time in one theatre or bay, as the milestones tell it.
- A *stay* is a visit as one place sees it. The next patient's arrival can cut it short, and a *gap* in the
  monitor's readings puts the rest of it in doubt.
- A sample belongs to the one stay that covers it. Otherwise it has a *doubt*, and belongs to nobody.
- A *chunk* is one source's samples that share a fate. Chunks are *held* for some hours, so that a late or
  corrected milestone can move them. The minutes that change hands are then *restated* to both operations.
- When its time is up, a chunk in doubt is refused as a dead letter. One that was given out leaves a *trace*,
  so that it can still be taken back.

The same records give the same entries, from any checkpoint on. Each entry has a rising *serial*, by which the
engine knows those that are written again after a crash.
"""

from .core import Matched, Matcher
from .settings import MatchingSettings

__all__ = ["Matched", "Matcher", "MatchingSettings"]
