"""The core: journal entries in, events out. No I/O, no clock, no Faust."""

from .core import Engine
from .policy import AlertPolicy, AlertRule
from .settings import EngineSettings, Setup

__all__ = ["AlertPolicy", "AlertRule", "Engine", "EngineSettings", "Setup"]
