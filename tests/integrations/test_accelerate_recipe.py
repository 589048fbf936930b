"""The loop in docs/trainers.md, as it is printed there."""

import copy
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from trainer_checks import Diary, assert_same_weights

import gradvar
from torch_checks import mlp

accelerate = pytest.importorskip("accelerate")
PAGE = (Path(__file__).parents[2] / "docs/trainers.md").read_text()


def run(monitor, is_scaled):
    """Two steps, of 3 + 3 + 3 + 3 and of 3 + 2 samples."""
    torch.manual_seed(0)
    model, diary = mlp(), Diary()
    data = torch.utils.data.TensorDataset(torch.randn(17, 5), torch.randn(17, 2) + 3)
    loader = torch.utils.data.DataLoader(data, batch_size=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    diary.batches = {0: list(loader)[:4], 1: list(loader)[4:]}
    weights = [copy.deepcopy(model.state_dict())]
    optimizer.register_step_post_hook(lambda *_: weights.append(copy.deepcopy(model.state_dict())))

    accelerator, logged = accelerate.Accelerator(gradient_accumulation_steps=4, cpu=True), []
    accelerator.log = logged.append
    if is_scaled:  # Accelerate makes no scaler for a CPU by itself
        accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
        accelerator.scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=1)
    names = {"torch": torch, "gradvar": mock.Mock(**{"torch.Monitor": monitor})}
    exec(re.search(r"^def train\(accelerator.*?return report$", PAGE, re.S | re.M)[0], names)
    names["train"](accelerator, model, optimizer, loader)
    diary.weights = weights
    return model, diary, logged


@pytest.mark.parametrize(("is_scaled", "tolerance"), [(False, 1e-4), (True, 1e-2)])
def test_the_recipe(is_scaled, tolerance):
    model, diary, logged = run(gradvar.torch.Monitor, is_scaled)
    assert [values["gradvar/count"] for values in logged] == [12, 5]
    for step, values in enumerate(logged):
        snr = gradvar.snr(
            diary.gradients(step, mlp(), lambda m, s: (m(s[0]) - s[1]).square().mean())
        )
        assert (values["gradvar/signal"], values["gradvar/noise"]) == pytest.approx(
            (snr.signal, snr.noise), rel=tolerance
        )
    accelerate.state.AcceleratorState._reset_state()
    assert_same_weights(model, run(mock.MagicMock(), is_scaled)[0])
