"""Every private name and every patch of PyTorch. tests/torch/test_compat.py keeps them in here.

Nothing in this package reads an attribute with a default: what a version lacks is an error.
"""

import torch

from gradvar.torch._compat import aot, compiler, engine, fsdp, hooks, nodes, tensors
from gradvar.torch._compat.compiler import uncompiled

__all__ = [
    "aot",
    "compiler",
    "engine",
    "fsdp",
    "hooks",
    "is_tested",
    "nodes",
    "tensors",
    "uncompiled",
]

TESTED_VERSIONS = ("2.11", "2.13", "2.16")  # by .ci/run and .ci/versions


def is_tested() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in TESTED_VERSIONS
