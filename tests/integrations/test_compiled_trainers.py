"""Both callbacks on compiled models: right numbers, and no compiling after the first step."""

from functools import partial

import pytest
import torch

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")

import lightning_runs  # noqa: E402
import transformers_runs  # noqa: E402
from trainer_checks import assert_unhooked  # noqa: E402

from gradvar.integrations import lightning as for_lightning  # noqa: E402
from gradvar.integrations import transformers as for_transformers  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:gradvar logs nothing")

OPTIONS = {"backend": "aot_eager"}  # tests/torch/test_compiled.py has Inductor


def whole(module):
    return torch.compile(module, **OPTIONS)


def encoder_alone(module):
    module.encoder.forward = torch.compile(module.encoder.forward, **OPTIONS)
    return module


def after_a_first_fit(module):
    compiled = whole(module)
    lightning_runs.trainer_for(None, max_epochs=1).fit(compiled, lightning_runs.loader())
    return compiled


@pytest.mark.parametrize(
    ("style", "compiled"),
    [
        *((style, whole) for style in lightning_runs.STYLES),
        (lightning_runs.chained, encoder_alone),
        (lightning_runs.chained, after_a_first_fit),
    ],
)
def test_lightning(style, compiled, graphs):
    counts = []

    class Counting(lightning.Callback):
        """In training alone: an old Lightning recompiles its validation by itself."""

        def on_train_batch_start(self, *_):
            self.before = graphs()

        def on_train_batch_end(self, trainer, *_):
            if trainer.current_epoch:
                counts.append(graphs() == self.before)

    make, callback = (
        partial(lightning_runs.Module, style),
        for_lightning.MonitorCallback(every=3, optimizer=False),
    )
    options = {"max_epochs": 4, "others": [Counting()], "accumulate_grad_batches": 6}
    trainer = lightning_runs.fitted(lambda: compiled(make()), callback, **options)
    lightning_runs.check(trainer, make, [0, 3])
    assert graphs()[0] > 0
    assert counts == [True] * 3 * trainer.num_training_batches
    assert_unhooked(trainer.lightning_module)


def test_transformers(graphs):
    counts = []

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            counts.append(graphs())

    trainer = transformers_runs.trainer_for(
        transformers_runs.llama(),
        transformers_runs.texts(24),
        for_transformers.MonitorCallback(every=2, optimizer=False),
        torch_compile=True,
        torch_compile_backend=OPTIONS["backend"],
    )
    trainer.add_callback(Counting())
    trainer.train()
    trainer.diary.check([0, 2], partial(transformers_runs.by_tokens, trainer))
    assert counts[0][0] > 0
    assert counts == [counts[0]] * 4


def test_a_compiled_mean_over_unequal_micro_batches(graphs):
    """The Trainer hands BERT a count of labels, and so does not divide the mean that it returns."""
    trainer = transformers_runs.trainer_for(
        transformers_runs.bert(),
        transformers_runs.classes(8),
        for_transformers.MonitorCallback(every=1, optimizer=False),
        per_device_train_batch_size=5,
        num_train_epochs=1,
        torch_compile=True,
        torch_compile_backend=OPTIONS["backend"],
    )
    trainer.train()
    trainer.diary.check([0], partial(transformers_runs.by_class, trainer))
    assert graphs()[0] > 0
