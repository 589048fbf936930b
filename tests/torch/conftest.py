import os
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def python(monkeypatch):
    """The command that runs a script in this folder, which can then import torch_checks."""
    here = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", str(here.parent), prepend=os.pathsep)
    return lambda script, *arguments: [sys.executable, here / script, *map(str, arguments)]
