"""Calling the C library from inside a Numba function, with no trip through Python."""

import ctypes
import subprocess
import sys

import numba
import numpy as np

command = [sys.executable, "-m", "gradvar", "config", "--library-dir"]
library = ctypes.CDLL(subprocess.check_output(command, text=True).strip() + "/libgradvar.so")
squared_norms = library.gradvar_squared_norms
squared_norms.argtypes = [ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32, *[ctypes.c_void_p] * 2]
squared_norms.restype = ctypes.c_int32

# The structs of gradvar.h as aligned records, with every field: the library checks their sizes.
GRADVAR_DENSE, GRADVAR_FLOAT64 = 1, 4
TENSOR = np.dtype(
    [("data", "u8"), ("dtype", "i4"), ("ndim", "i4"), ("shape", "i8", 8), ("strides", "i8", 8)],
    align=True,
)
TERM = np.dtype(
    [
        *[("size", "u8"), ("kind", "i4"), ("parameter_axes", "u4")],
        *[("inputs", TENSOR), ("grad_outputs", TENSOR), ("factor", "f8")],
        *[(name, "i8", 3) for name in ("kernel_size", "stride", "padding", "dilation")],
        *[("groups", "i8"), ("num_embeddings", "i8"), ("padding_idx", "i8")],
        *[("has_padding_idx", "i4"), ("sample_ids", TENSOR), ("num_samples", "i8")],
        *[("scale", "u8"), ("scale_dtype", "i4"), ("allow_tf32", "i4")],
    ],
    align=True,
)
CONTEXT = np.dtype(
    [
        *[("size", "u8"), ("device", "i4"), ("device_index", "i4"), ("stream", "u8")],
        *[("workspace", "u8"), ("workspace_bytes", "u8"), ("required_workspace", "u8")],
        *[("threads", "i4"), ("progress", "u8"), ("progress_user", "u8"), ("launcher", "u8")],
    ],
    align=True,
)


@numba.njit
def clipped_sgd(inputs, labels, errors, term, context, steps):
    """Linear regression with each sample's gradient clipped to norm 1."""
    weights, norms = np.zeros(inputs.shape[1]), np.empty(len(inputs))
    for _ in range(steps):
        errors[:, 0] = (inputs * weights).sum(axis=1) - labels
        if squared_norms(term.ctypes.data, 1, 0, norms.ctypes.data, context.ctypes.data):
            raise RuntimeError("gradvar_squared_norms failed; see gradvar_last_error")
        clipped = errors[:, 0] / np.maximum(1.0, np.sqrt(norms))
        weights -= (inputs.T * clipped).sum(axis=1) / len(inputs)
    return weights, norms


def main():
    inputs, errors = np.random.default_rng(0).normal(size=(200, 3)), np.empty((200, 1))
    term, context = np.zeros(1, TERM), np.zeros(1, CONTEXT)
    term["size"], term["kind"], context["size"] = TERM.itemsize, GRADVAR_DENSE, CONTEXT.itemsize
    for name, array in (("inputs", inputs), ("grad_outputs", errors)):
        unused = (0,) * 6
        term[name] = (
            array.ctypes.data,
            GRADVAR_FLOAT64,
            2,
            array.shape + unused,
            array.strides + unused,
        )

    needed = np.zeros(1, np.uint64)
    context["required_workspace"] = needed.ctypes.data
    if squared_norms(term.ctypes.data, 1, 0, errors.ctypes.data, context.ctypes.data):
        raise RuntimeError("the workspace could not be sized; see gradvar_last_error")
    workspace = np.empty(needed[0], np.uint8)
    context["required_workspace"] = 0
    context["workspace"], context["workspace_bytes"] = workspace.ctypes.data, workspace.size

    weights, norms = clipped_sgd(inputs, inputs @ [1.0, -2.0, 3.0], errors, term, context, 30)
    print("weights", weights.round(3))
    return weights, norms, errors * inputs


if __name__ == "__main__":
    main()
