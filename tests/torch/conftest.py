import os
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def graphs(monkeypatch):
    """Starts the compiler afresh. It counts what Dynamo has traced, and what Inductor lowered."""
    from torch._dynamo.utils import counters
    from torch._inductor import compile_fx

    torch.compiler.reset()
    counters.clear()
    lowered, lower = [], compile_fx._compile_fx_inner
    monkeypatch.setattr(
        compile_fx, "_compile_fx_inner", lambda *a, **k: lowered.append(1) or lower(*a, **k)
    )
    yield lambda: (counters["stats"]["unique_graphs"], len(lowered))
    torch.compiler.reset()


@pytest.fixture
def python(monkeypatch):
    """The command that runs a script in this folder, which can then import torch_checks."""
    here = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", str(here.parent), prepend=os.pathsep)
    return lambda script, *arguments: [sys.executable, here / script, *map(str, arguments)]
