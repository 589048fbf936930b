import os
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["small", "large"])
def both_sizes(request):
    from torch_checks import as_if_large

    with as_if_large(request.param == "large"):
        yield


@pytest.fixture
def python(monkeypatch):
    """The command that runs a script in this folder, which can then import torch_checks."""
    here = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", str(here.parent), prepend=os.pathsep)
    return lambda script, *arguments: [sys.executable, here / script, *map(str, arguments)]
