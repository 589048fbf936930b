"""Models that were saved under the Lightning callback of 0.1 name their idle hooks in here."""

from gradvar.torch._watcher import _Hook

__all__ = ["_Hook"]
