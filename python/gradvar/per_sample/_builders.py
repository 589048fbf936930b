"""The builders of `gradvar.per_sample`. The library checks how the factors' shapes fit together."""

from collections.abc import Iterable, Sequence
from typing import Any

from gradvar._backend import (
    Array,
    Term,
    _native,
    converted,
    describe,
    floats,
    order_streams,
    require_same_place,
    to_host,
)
from gradvar._core import BIAS, CONV, DENSE, EMBEDDING, SCALE, PerSampleGradients, whole_number

_LARGEST = 2**31 - 1


def _indices(value: Any, name: str, limit: int, limit_name: str) -> Array:
    """Integers from 0 to limit - 1. Those that gradvar itself has described are trusted, because a
    look at them makes the host wait for a GPU."""
    if isinstance(value, Array):
        return value
    array = describe(value, name)
    if "int" not in array.tensor.dtype and 0 not in array.tensor.shape:
        raise TypeError(f"{name} must hold integers, not {array.tensor.dtype}")
    values = to_host(array)
    for index in (int(values.min()), int(values.max())) if values.size else ():
        if not 0 <= index < limit:
            raise ValueError(
                f"{name} holds {index}; with {limit_name}={limit} "
                f"each must be from 0 to {limit - 1}"
            )
    return array if array.tensor.dtype in ("int32", "int64") else converted(array, "int64")


def _built(
    kind: int,
    inputs: Array | None,
    outputs: Array,
    shape: Iterable[int],
    sample_ids: Any,
    num_samples: int | None,
    **settings: Any,
) -> PerSampleGradients:
    if inputs is not None:
        require_same_place(inputs, outputs, "the inputs and grad_outputs")
    if (sample_ids is None) != (num_samples is None):
        raise ValueError(
            "give sample_ids and num_samples together: the ids cannot show a sample with no rows"
        )
    if num_samples is not None:
        num_samples = whole_number(num_samples, "num_samples", 0, _LARGEST)
        ids = _indices(sample_ids, "sample_ids", num_samples, "num_samples")
        if len(ids.tensor.shape) != 1:
            raise ValueError(f"sample_ids has shape {ids.tensor.shape}; give one id for each row")
        if ids.tensor.gpu != outputs.tensor.gpu:
            ids = outputs._replace(tensor=outputs.device.upload(to_host(ids)))
        order_streams(outputs, ids)
        settings |= {"sample_ids": ids.tensor, "num_samples": num_samples}
    term = Term(kind, inputs and inputs.tensor, outputs.tensor, **settings)
    _native.check_terms([term])
    samples = outputs.tensor.shape[0] if num_samples is None else num_samples
    dtype = (
        "float64"
        if "float64" in (outputs.tensor.dtype, inputs and inputs.tensor.dtype)
        else "float32"
    )
    return PerSampleGradients([term], (samples, *shape), outputs, dtype)


def dense(
    inputs: Any, grad_outputs: Any, *, sample_ids: Any = None, num_samples: int | None = None
) -> PerSampleGradients:
    """The weight (out, in) of y = x W^T, from inputs (N, ..., in) and grad_outputs (N, ..., out).

    A sample's gradient is the sum of grad_output x input over its middle axes.

    For ragged samples, give `sample_ids` and `num_samples`. Axis 0 then counts rows, and row r
    belongs to sample `sample_ids[r]`, in any order. A sample with no rows has a zero gradient.
    """
    x, delta = floats(inputs, "inputs"), floats(grad_outputs, "grad_outputs")
    shape = delta.tensor.shape[-1:] + x.tensor.shape[-1:]
    return _built(DENSE, x, delta, shape, sample_ids, num_samples)


def _per_axis(value: Any, name: str, axes: int, least: int) -> list[int]:
    values = (
        list(value) if isinstance(value, Sequence) or getattr(value, "shape", None) else [value]
    )
    if len(values) not in (1, axes):
        raise ValueError(f"{name} has {len(values)} entries, but inputs has {axes} spatial axes")
    return [whole_number(v, name, least, _LARGEST) for v in values] * (axes // len(values))


def _padding(padding: Any, spans: list[int], strides: list[int]) -> tuple[list[int], list[int]]:
    """The zeros before the input, and before and after together."""
    if not isinstance(padding, str):
        before = _per_axis(padding, "padding", len(spans), 0)
        return before, [2 * amount for amount in before]
    if padding not in ("same", "valid"):
        raise ValueError(f"padding must be 'same', 'valid' or integers, not {padding!r}")
    if padding == "same" and max(strides) > 1:
        raise ValueError("padding='same' needs stride=1; give the padding as integers")
    total = [span - 1 if padding == "same" else 0 for span in spans]
    return [amount // 2 for amount in total], total


def conv(
    inputs: Any,
    grad_outputs: Any,
    kernel_size: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    sample_ids: Any = None,
    num_samples: int | None = None,
) -> PerSampleGradients:
    """The weight (out, in / groups, *kernel_size) of a 1-D, 2-D or 3-D convolution.

    inputs is (N, in, ...) and grad_outputs (N, out, ...). The settings mean what they do in
    PyTorch; padding is with zeros, and may be "same" or "valid". Ragged samples are as in `dense`.
    """
    x, delta = floats(inputs, "inputs"), floats(grad_outputs, "grad_outputs")
    sizes = x.tensor.shape[2:]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(
            f"inputs has shape {x.tensor.shape}; it must be (N, in) and 1 to 3 spatial axes"
        )
    kernel = _per_axis(kernel_size, "kernel_size", len(sizes), 1)
    strides = _per_axis(stride, "stride", len(sizes), 1)
    dilations = _per_axis(dilation, "dilation", len(sizes), 1)
    groups = whole_number(groups, "groups", 1, _LARGEST)
    spans = [(k - 1) * step + 1 for k, step in zip(kernel, dilations, strict=True)]
    before, total = _padding(padding, spans, strides)
    expected = tuple(
        (size + zeros - span) // step + 1
        for size, zeros, span, step in zip(sizes, total, spans, strides, strict=True)
    )
    if delta.tensor.shape[2:] != expected:
        raise ValueError(
            f"grad_outputs has shape {delta.tensor.shape}, but these settings turn inputs of shape "
            f"{x.tensor.shape} into (N, out) + {expected}; "
            "check kernel_size, stride, padding and dilation"
        )
    window = [[*values, 0, 0][:3] for values in (kernel, strides, before, dilations)]
    shape = (*delta.tensor.shape[1:2], x.tensor.shape[1] // groups, *kernel)
    return _built(CONV, x, delta, shape, sample_ids, num_samples, window=window, groups=groups)


def embedding(
    indices: Any,
    grad_outputs: Any,
    num_embeddings: int,
    *,
    padding_idx: int | None = None,
    sample_ids: Any = None,
    num_samples: int | None = None,
) -> PerSampleGradients:
    """The table (num_embeddings, width), from indices (N, ...) and grad_outputs (N, ..., width).

    The row `padding_idx` gets no gradient. Ragged samples are as in `dense`.
    """
    rows = whole_number(num_embeddings, "num_embeddings", 1, _LARGEST)
    tokens = _indices(indices, "indices", rows, "num_embeddings")
    delta = floats(grad_outputs, "grad_outputs")
    if padding_idx is not None:
        padding_idx = whole_number(padding_idx, "padding_idx", -rows, rows - 1) % rows
    shape = (rows, *delta.tensor.shape[-1:])
    settings = {"num_embeddings": rows, "padding_idx": padding_idx}
    return _built(EMBEDDING, tokens, delta, shape, sample_ids, num_samples, **settings)


def _elementwise(
    kind: int, inputs: Array | None, delta: Array, axis: int | Sequence[int], *ragged: Any
) -> PerSampleGradients:
    shape = delta.tensor.shape
    given = [whole_number(a, "axis") for a in (axis if isinstance(axis, Sequence) else [axis])]
    axes = sorted({a % len(shape) for a in given if -len(shape) < a < len(shape) and a})
    if len(axes) != len(given):
        raise ValueError(
            f"axis={axis!r} must name distinct axes of grad_outputs, of shape {shape}, other than "
            "the first, which counts samples"
        )
    mask = sum(1 << a for a in axes) & 0xFF
    return _built(kind, inputs, delta, [shape[a] for a in axes], *ragged, parameter_axes=mask)


def bias(
    grad_outputs: Any,
    *,
    axis: int | Sequence[int] = -1,
    sample_ids: Any = None,
    num_samples: int | None = None,
) -> PerSampleGradients:
    """A bias that lies along `axis`: grad_outputs summed over its other axes but the first.

    Use axis=1 after a convolution, and a tuple for a parameter with several axes. Ragged samples
    are as in `dense`.
    """
    delta = floats(grad_outputs, "grad_outputs")
    return _elementwise(BIAS, None, delta, axis, sample_ids, num_samples)


def scale(
    normalized: Any,
    grad_outputs: Any,
    *,
    axis: int | Sequence[int] = -1,
    sample_ids: Any = None,
    num_samples: int | None = None,
) -> PerSampleGradients:
    """The weight of y = normalized * weight + bias. The other arguments are as in `bias`."""
    x, delta = floats(normalized, "normalized"), floats(grad_outputs, "grad_outputs")
    return _elementwise(SCALE, x, delta, axis, sample_ids, num_samples)
