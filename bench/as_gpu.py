"""PyTorch's CPU tensors in the part of a GPU's, so that the monitor's GPU path runs without one."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

import torch

from gradvar._backend import library_gpus, runtimes


@contextlib.contextmanager
def tensors_on(runtime: runtimes.Runtime, allows_tf32: bool = False) -> Iterator[None]:
    """In here tensors say that they are on GPU 0 of a runtime, whose memory must be the host's."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.dict(runtimes.RUNTIMES, {runtime.name: runtime}))
        patches.enter_context(mock.patch.dict(os.environ, GRADVAR_LAUNCHER=runtime.name))
        patches.enter_context(mock.patch.object(library_gpus.TorchGpu, "stream", 0))
        patches.callback(library_gpus.library_gpu.cache_clear)
        library_gpus.library_gpu("torch", runtime, 0)._place = torch.device("cpu")
        products = torch.backends.cuda.matmul
        patches.callback(setattr, products, "fp32_precision", products.fp32_precision)
        products.fp32_precision = "tf32" if allows_tf32 else "ieee"
        for name, value in (("is_cuda", True), ("is_cpu", False), ("get_device", lambda _: 0)):
            setattr(torch.Tensor, name, value)  # these hide those of its base class
            patches.callback(delattr, torch.Tensor, name)
        yield
