"""Everything besides the journal that decides what the engine emits."""

from typing import Annotated

from msgspec import Meta, Struct

from .policy import AlertPolicy

REVISION = 2
"""Raise it with any change to the engine that alters the events from an existing journal."""

Seconds = Annotated[int, Meta(gt=0)]


class EngineSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[engine]` settings: how long to wait for samples, and how long to hold a quiet operation."""

    allowed_lateness_s: Seconds = 600
    """How far behind an operation's newest sample another may be. HIS events are never too late."""
    silent_after_s: Seconds = 180
    """How long a patient who should be on a monitor may go without a usable sample."""
    close_after_s: Seconds = 1_800
    """How long an ended operation waits for stragglers before its state is freed."""
    abandon_after_s: Seconds = 12 * 3_600
    """The same, for one that was cancelled or never ended."""
    abandon_booking_after_s: Seconds = 90 * 86_400
    """The same, for one that never began."""
    forget_after_s: Seconds = 7 * 86_400
    """How long a freed operation leaves a marker, so that stragglers cannot revive it."""


class Setup(Struct, frozen=True):
    """The bundles, by digest, and the settings and policy in force.

    It is recorded with each operation whenever it changes, so that a replay can do as the workers did.
    """

    models: tuple[str, ...]
    shadows: tuple[str, ...]
    settings: EngineSettings
    policy: AlertPolicy
    revision: int = REVISION
