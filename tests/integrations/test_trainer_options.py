"""`optimizer=True` and `unit="batch"` in the real trainers."""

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


def in_lightning(**options):
    """The diary of two steps, and a function for each step's gradients."""
    callback = lightning.MonitorCallback(1, **options)
    trainer = lightning_runs.fitted(
        lightning_runs.Module, callback, max_epochs=1, gradient_clip_val=None
    )
    loss = lambda m, sample: m.loss(m, *sample)  # noqa: E731
    return trainer.diary, lambda step: trainer.diary.gradients(step, lightning_runs.Module(), loss)


def in_transformers(**options):
    callback = transformers.MonitorCallback(1, **options)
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
    scales = {name: (g.mean(0).abs() + 1e-8) ** -0.5 for name, g in gradients(0).items()}
    diary.check(
        [1], lambda step: {n: g * scales[n] for n, g in gradients(step).items()}, tolerance=1e-3
    )


@pytest.mark.parametrize("run", [in_lightning, in_transformers])
def test_whole_batches(run):
    diary, gradients = run(unit="batch")
    for step, sizes in enumerate([[3] * 4, [3, 2]]):
        parts = {name: g.split(sizes) for name, g in gradients(step).items()}
        means = {name: torch.stack([p.mean(0) for p in each]) for name, each in parts.items()}
        assert_batches(diary.reports[step], means, sizes, False)
