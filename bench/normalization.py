"""A LayerNorm's per-sample gradients, as the Monitor forms them from the layer's saved tensors."""

import functools
from typing import Any

import torch

from bench.harness import Contender, Run, relative_error
from gradvar import per_sample
from gradvar._backend import Term, _native, describe
from gradvar._core import SCALE


def _own(x: Any, delta: Any, mean: Any, factor: Any) -> Any:
    out = x.new_empty((2, len(x), x.shape[2]))
    inputs, *others = (describe(each, "an array") for each in (x, delta, mean, factor, *out))
    gradient, centre, spread, weight, bias = (each.tensor for each in others)
    term, statistics = Term(SCALE, inputs.tensor, gradient, 1 << 2), Term(SCALE, centre, spread)
    _native.normalization_gradients(inputs.device, term, statistics, weight, bias)
    return out


def _by_hand(x: Any, delta: Any, mean: Any, factor: Any) -> Any:
    return torch.stack([(x - mean).mul_(factor).mul_(delta).sum(1), delta.sum(1)])


def _from_a_copy(x: Any, delta: Any, mean: Any, factor: Any) -> Any:
    both = per_sample.scale((x - mean).mul_(factor), delta), per_sample.bias(delta)
    return torch.stack([each.materialize() for each in both])


def _contenders(*arrays: Any) -> dict[str, Contender]:
    ways = {"gradvar": _own, "by hand": _by_hand, "terms of a normalised copy": _from_a_copy}
    found = {name: functools.partial(way, *arrays) for name, way in ways.items()}
    return found | {
        "plain sums of both arrays": lambda: (arrays[0].sum(), arrays[1].sum(), None)[2]
    }


def main(run: Run) -> None:
    torch.manual_seed(0)
    for shape in [(2, 5, 8)] if run.quick else [(8, 128, 256), (8, 1024, 768)]:
        x, delta = torch.randn(2, *shape, device=run.device)
        arrays = x, delta, *torch.native_layer_norm(x, shape[2:], None, None, 1e-5)[1:]
        error = functools.partial(relative_error, exact=_by_hand(*(a.double() for a in arrays)))
        title = f"LayerNorm gradients, {' x '.join(map(str, shape))}"
        run.lead(title, run.compare(title, run.rotated(_contenders, *arrays), error, one_pool=True))
