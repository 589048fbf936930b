"""`optimizer=` and `unit="batch"` in the real trainers."""

import math
from functools import partial

import pytest
import torch

pytest.importorskip("lightning")
pytest.importorskip("transformers")

import lightning_runs
import transformers_runs

from gradvar.integrations import lightning, transformers
from torch_checks import assert_batches

pytestmark = pytest.mark.filterwarnings("error:gradvar logs nothing")


def in_lightning(make=lightning_runs.Module, every=1, **options):
    """The diary of two steps, and a function for each step's gradients."""
    callback = lightning.MonitorCallback(every, **options)
    trainer = lightning_runs.fitted(make, callback, max_epochs=1, gradient_clip_val=None)
    loss = lambda m, sample: m.loss(m, *sample)  # noqa: E731
    return trainer.diary, lambda step: trainer.diary.gradients(step, lightning_runs.Module(), loss)


def in_transformers(every=1, **options):
    callback = transformers.MonitorCallback(every, **options)
    model, rows = transformers_runs.llama(), transformers_runs.texts()
    trainer = transformers_runs.trainer_for(
        model, rows, callback, num_train_epochs=1, max_grad_norm=0
    )
    trainer.train()
    return trainer.diary, partial(transformers_runs.by_tokens, trainer)


@pytest.mark.parametrize("run", [in_lightning, in_transformers])
def test_the_trainers_own_optimizer(run):
    diary, gradients = run(optimizer=True, power=0.5)
    # After one step, Adam's corrected second moment is that step's squared gradient.
    roots = {name: g.mean(0).abs() for name, g in gradients(0).items()}
    floors = {name: r[r > 0].square().mean().sqrt() / 10 for name, r in roots.items()}
    scales = {name: (r.clamp(min=floors[name]) + 1e-8) ** -0.5 for name, r in roots.items()}
    diary.check(
        [1], lambda step: {n: g * scales[n] for n, g in gradients(step).items()}, tolerance=1e-3
    )


@pytest.mark.parametrize("run", [in_lightning, in_transformers])
def test_it_is_the_default_and_the_second_step_takes_the_turn_of_the_first(run):
    diary, gradients = run(every=10)
    diary.check([1], gradients, scaled=True)


@pytest.mark.parametrize("kind", [torch.optim.SGD, type("Own", (torch.optim.Adam,), {})])
def test_any_other_optimizer_leaves_the_gradient_plain(kind):
    diary, gradients = in_lightning(partial(lightning_runs.Module, optimizer=kind))
    diary.check([0, 1], gradients)


def test_an_optimizer_that_holds_a_part_of_the_model():
    class Probing(lightning_runs.Module):
        def configure_optimizers(self):
            return torch.optim.Adam(self.decoder.parameters())

    diary, gradients = in_lightning(Probing)
    diary.check(
        [1], lambda step: {n: g for n, g in gradients(step).items() if "decoder" in n}, scaled=True
    )


def test_the_noise_scale_is_logged_in_tokens_too():
    callback = transformers.MonitorCallback(1)
    rows = [row | {"labels": 0 * row["labels"]} for row in transformers_runs.classes()]  # a signal
    trainer = transformers_runs.trainer_for(transformers_runs.bert(), rows, callback)
    trainer.train()
    name, logs = "gradvar/smoothed_noise_scale", trainer.state.log_history
    logged = [(row[name], row[f"{name}_tokens"]) for row in logs if name in row]
    scales = callback.monitor.history["noise_scale"]
    assert logged == [(x, pytest.approx(7 * x)) if x < math.inf else (None, None) for x in scales]
    assert min(scales) < math.inf
    assert trainer.state.stateful_callbacks["gradvar"] == callback.monitor.state_dict()


@pytest.mark.parametrize("run", [in_lightning, in_transformers])
def test_whole_batches(run):
    diary, gradients = run(unit="batch", optimizer=False)
    for step, sizes in enumerate([[3] * 4, [3, 2]]):
        parts = {name: g.split(sizes) for name, g in gradients(step).items()}
        means = {name: torch.stack([p.mean(0) for p in each]) for name, each in parts.items()}
        assert_batches(diary.reports[step], means, sizes, False)
