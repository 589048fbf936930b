"""Keeps one pass's work in order on a GPU, where autograd runs each hook on its node's stream.

A parameter's node has the stream on which it was made: under Lightning's DDP, a side stream. Its
hook reads factors from the layer's stream, which may reuse their memory once they are dropped.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gradvar.torch._compat import uncompiled

_Result = TypeVar("_Result")


def stream_getter(device: torch.device) -> Callable[[], Any] | None:
    return (lambda: torch.cuda.current_stream(device)) if device.type == "cuda" else None


class Streams:
    """Those of `device` that hooks have run on. While that is only one, nothing waits."""

    def __init__(self, device: torch.device) -> None:
        self._current = stream_getter(device)
        self._seen: list[Any] = []

    def in_order(self, hook: Callable[..., _Result]) -> Callable[..., _Result]:
        """Its work starts after all that those streams have, and they go on only after it."""
        if (get_current := self._current) is None:
            return hook

        @uncompiled
        def ordered(*arguments: Any) -> _Result:
            if (current := get_current()) not in self._seen:
                self._seen.append(current)
            others = [stream for stream in self._seen if stream != current]
            for stream in others:
                current.wait_stream(stream)
            try:
                return hook(*arguments)
            finally:
                for stream in others:
                    stream.wait_stream(current)

        return ordered
