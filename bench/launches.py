"""The launches that `Monitor` plans for a step of GPT-2 small on an H100. This needs no GPU.

The real model runs with its arithmetic left out, so its large arrays are never touched.
"""

import collections
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import gradvar
from bench.as_gpu import tensors_on
from bench.harness import Run
from gradvar._backend import runtimes

_LARGE = 2**15  # elements. Indices and masks have fewer, and keep their values

# The dtype of autocast, whether TF32 is allowed, and the monitor's options.
_CASES: dict[str, tuple[Any, bool, dict[str, bool]]] = {
    "float32": (None, False, {}),
    "TF32": (None, True, {}),
    "bfloat16": (torch.bfloat16, False, {}),
    "bfloat16, fused": (torch.bfloat16, False, {"fused": True}),
    "bfloat16, variances": (torch.bfloat16, False, {"variance": True}),
    "bfloat16, fused, variances": (torch.bfloat16, False, {"fused": True, "variance": True}),
}


class _Listing(runtimes.Runtime):
    """Counts launches by kernel, and runs none."""

    name = "listing"

    def __init__(self) -> None:
        self.kernels: collections.Counter[str] = collections.Counter()

    def device_count(self) -> int:
        return 1

    def allocate(self, index: int, size: int) -> tuple[int, object]:
        memory = np.zeros(size, np.uint8)
        return memory.ctypes.data, memory

    def launcher(self, index: int, stream: int) -> runtimes.Launcher:
        return 132, 90, lambda source, kernel, *_: self.kernels.update([kernel])


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > _LARGE


class _Hollow(TorchDispatchMode):
    """Counts the operations that would launch something, and gives large results no values."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if "empty" in name:  # nothing will fill it
            result = func(*args, **kwargs)
            return result if _is_large(result) else result.zero_()
        if func.is_view or name in ("_unsafe_view", "scalar_tensor", "_local_scalar_dense"):
            return func(*args, **kwargs)
        self.operations[name] += 1
        if not any(map(_is_large, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])

        def on(device: str) -> Any:
            return lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)

        args, kwargs = tree_map_only(torch.Tensor, on("meta"), (args, kwargs))
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        results = tree_map_only(torch.Tensor, on("cpu"), func(*args, **kwargs))
        return tree_map_only(torch.Tensor, lambda t: t if _is_large(t) else t.zero_(), results)


def counts(model: Any, tokens: Any, case: str) -> dict[str, collections.Counter[str]]:
    """gradvar's launches and PyTorch's operations, in the passes and in `step()`. The operations of
    a plain step come first."""
    dtype, allows_tf32, options = _CASES[case]
    listing, found = _Listing(), {}

    def train() -> None:
        model.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = model(tokens, labels=tokens).loss
        loss.backward()

    def count(label: str, work: Any) -> None:
        with _Hollow() as hollow:
            work()
        found[f"{label}, PyTorch"], found[label] = hollow.operations, listing.kernels.copy()
        listing.kernels.clear()

    with tensors_on(listing, allows_tf32):
        count("plain", train)
        with gradvar.torch.Monitor(model, **options) as monitor:
            count("passes", lambda: (train(), monitor.step()))  # the first also proves its plan
            count("passes", train)
            count("step()", monitor.step)
    return found


def added_in_all(found: dict[str, collections.Counter[str]]) -> int:
    """What a measured step has more than a plain one."""
    return sum(each.total() for each in found.values()) - 2 * found["plain, PyTorch"].total()


def gpt2(**settings: Any) -> Any:
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **settings))
    model.to_empty(device="cpu").tie_weights()
    return model.eval()


def main(run: Run) -> None:
    model, tokens = gpt2(n_layer=1 if run.quick else 12), torch.randint(50257, (8, 1024))
    for case in [*_CASES][-1:] if run.quick else _CASES:
        found, title = counts(model, tokens, case), f"GPT-2 small, {case}"
        own, in_step = found["passes"] + found["step()"], found["step()"] + found["step(), PyTorch"]
        run.goal(title, "launches and PyTorch's operations", added_in_all(found), "", most=200)
        run.goal(title, "of those, in step()", in_step.total(), "", most=10)
        run.note(title, "of those, gradvar's own", own.total())
        run.note(title, "kernels", ", ".join(f"{n} {k}" for k, n in found["passes"].most_common()))
