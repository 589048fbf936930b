import os
import sys
from unittest import mock

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded_and_apart(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # where an old Trainer leaves its options
        yield
    if state := sys.modules.get("accelerate.state"):  # Accelerate's settings are global
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
