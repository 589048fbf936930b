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
    require_same_place,
    to_host,
)
from gradvar._core import BIAS, CONV, DENSE, EMBEDDING, SCALE, PerSampleGradients, whole_number

_LARGEST = 2**31 - 1


def _checked(kind: int, inputs: Array | None, outputs: Array, **settings: Any) -> Term:
    if inputs is not None:
        require_same_place(inputs, outputs, "the inputs and grad_outputs")
    term = Term(kind, inputs and inputs.tensor, outputs.tensor, **settings)
    _native.check_terms([term])
    return term


def _built(
    term: Term, shape: Iterable[int], outputs: Array, inputs: Array | None = None
) -> PerSampleGradients:
    wide = "float64" in (outputs.tensor.dtype, inputs and inputs.tensor.dtype)
    samples = outputs.tensor.shape[0]
    return PerSampleGradients([term], (samples, *shape), outputs, "float64" if wide else "float32")


def dense(inputs: Any, grad_outputs: Any) -> PerSampleGradients:
    """The weight (out, in) of y = x W^T, from inputs (N, ..., in) and grad_outputs (N, ..., out).

    A sample's gradient is the sum of grad_output x input over its middle axes.
    """
    x, delta = floats(inputs, "inputs"), floats(grad_outputs, "grad_outputs")
    term = _checked(DENSE, x, delta)
    return _built(term, (delta.tensor.shape[-1], x.tensor.shape[-1]), delta, x)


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
) -> PerSampleGradients:
    """The weight (out, in / groups, *kernel_size) of a 1-D, 2-D or 3-D convolution.

    inputs is (N, in, ...) and grad_outputs (N, out, ...). The settings mean what they do in
    PyTorch; padding is with zeros, and may be "same" or "valid".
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
    term = _checked(CONV, x, delta, window=window, groups=groups)
    return _built(term, (delta.tensor.shape[1], x.tensor.shape[1] // groups, *kernel), delta, x)


def _trusted_embedding(
    tokens: Array, delta: Array, rows: int, padding_idx: int | None
) -> PerSampleGradients:
    """Skips the look at the indices, which would make the host wait for a GPU."""
    if padding_idx is not None:
        padding_idx = whole_number(padding_idx, "padding_idx", -rows, rows - 1) % rows
    if tokens.tensor.dtype not in ("int32", "int64"):
        tokens = converted(tokens, "int64")
    term = _checked(EMBEDDING, tokens, delta, num_embeddings=rows, padding_idx=padding_idx)
    return _built(term, (rows, delta.tensor.shape[-1]), delta)


def embedding(
    indices: Any, grad_outputs: Any, num_embeddings: int, *, padding_idx: int | None = None
) -> PerSampleGradients:
    """The table (num_embeddings, width), from indices (N, ...) and grad_outputs (N, ..., width).

    The row `padding_idx` gets no gradient.
    """
    rows = whole_number(num_embeddings, "num_embeddings", 1, _LARGEST)
    tokens = describe(indices, "indices")
    if "int" not in tokens.tensor.dtype:
        raise TypeError(f"indices must hold integers, not {tokens.tensor.dtype}")
    values = to_host(tokens)
    for index in (int(values.min(initial=0)), int(values.max(initial=0))):
        if not 0 <= index < rows:
            raise ValueError(
                f"indices holds {index}; with num_embeddings={rows} "
                f"each must be from 0 to {rows - 1}"
            )
    return _trusted_embedding(tokens, floats(grad_outputs, "grad_outputs"), rows, padding_idx)


def _elementwise(
    kind: int, inputs: Array | None, delta: Array, axis: int | Sequence[int]
) -> PerSampleGradients:
    shape = delta.tensor.shape
    given = [whole_number(a, "axis") for a in (axis if isinstance(axis, Sequence) else [axis])]
    axes = sorted({a % len(shape) for a in given if -len(shape) < a < len(shape) and a})
    if len(axes) != len(given):
        raise ValueError(
            f"axis={axis!r} must name distinct axes of grad_outputs, of shape {shape}, other than "
            "the first, which counts samples"
        )
    term = _checked(kind, inputs, delta, parameter_axes=sum(1 << a for a in axes) & 0xFF)
    return _built(term, [shape[a] for a in axes], delta, inputs)


def bias(grad_outputs: Any, *, axis: int | Sequence[int] = -1) -> PerSampleGradients:
    """A bias that lies along `axis`: grad_outputs summed over its other axes but the first.

    Use axis=1 after a convolution, and a tuple for a parameter with several axes.
    """
    return _elementwise(BIAS, None, floats(grad_outputs, "grad_outputs"), axis)


def scale(
    normalized: Any, grad_outputs: Any, *, axis: int | Sequence[int] = -1
) -> PerSampleGradients:
    """The weight of y = normalized * weight + bias, which lies along `axis` as in `bias`."""
    x, delta = floats(normalized, "normalized"), floats(grad_outputs, "grad_outputs")
    return _elementwise(SCALE, x, delta, axis)
