"""The callback in the real Trainer of Lightning."""

import copy
import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch

lightning = pytest.importorskip("lightning")

import lightning_runs as runs  # noqa: E402
from lightning.pytorch import callbacks, loggers, plugins  # noqa: E402
from lightning_runs import Module, check, errors, fitted  # noqa: E402
from trainer_checks import (  # noqa: E402
    assert_events,
    assert_same_weights,
    assert_unhooked,
)

from gradvar.integrations import lightning as integration  # noqa: E402
from torch_checks import smoothed  # noqa: E402

# Of the plain gradient. test_trainer_options.py has the default, which takes the optimizer.
MonitorCallback = partial(integration.MonitorCallback, optimizer=False)
SAMPLES = Path(__file__).parents[1] / "samples"


def beside_a_plain_run(make, callback, fresh=dict, **options):
    trainer = fitted(make, callback, **options, **fresh())
    plain = fitted(make, None, **options, **fresh())
    assert_same_weights(trainer.lightning_module, plain.lightning_module)
    assert_unhooked(trainer.lightning_module)
    return trainer


@pytest.mark.parametrize("style", runs.STYLES)
def test_accumulation_clipping_and_validation_within_a_step(style):
    make, callback = partial(Module, style), MonitorCallback(every=1, variance=True)
    trainer = beside_a_plain_run(make, callback, val_check_interval=3)
    assert [len(x) for x, _ in trainer.diary.batches[1]] == [3, 2]
    check(trainer, make, range(4), variance=True)


def with_positions(self, x, y):
    """There are as many positions as samples, and their layer's output has no samples."""
    return errors(self.decoder(self.encoder(x) + self.positions(torch.arange(3))), y)


def recurrent(self, x, y):
    hidden = self.encoder(x)
    for _ in range(2):
        hidden = self.cell(hidden).tanh()
    return errors(self.decoder(hidden), y)


def with_unused_calls(self, x, y):
    with torch.no_grad():
        self.encoder(x[:1])
    self.decoder(self.encoder(x.flip(0)))
    return runs.chained(self, x, y)


def in_place(self, x, y):
    return errors(self.encoder(x).relu_()[..., :2], y)


def twice(self, x, y):
    return runs.chained(self, x, y) + runs.chained(self, x.sin(), y)


def shared_trunk(self, x, y):
    return errors(self.decoder(self.encoder(x)), y) + self.encoder(x.sin()).square().mean()


def on_flattened_positions(self, x, y):
    return errors(self.encoder(x.flatten(0, 1)).tanh().unflatten(0, x.shape[:2])[..., :2], y)


def with_a_gradient_penalty(self, x, y):
    outputs = self.decoder(self.encoder(x := x.clone().requires_grad_()))
    (slopes,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
    return errors(outputs, y) + slopes.square().mean()


@pytest.mark.parametrize(
    ("loss", "more"),
    [
        (with_positions, ["decoder", "positions"]),
        (recurrent, ["decoder", "cell"]),
        (with_unused_calls, ["decoder"]),
        (in_place, []),
        (twice, ["decoder"]),
        (shared_trunk, ["decoder"]),
        (on_flattened_positions, []),
        (with_a_gradient_penalty, ["decoder"]),
    ],
)
def test_other_ways_to_call_layers(loss, more):
    make = partial(Module, loss, ["encoder", *more])
    trainer = beside_a_plain_run(make, MonitorCallback(every=1), shape=(3, 5), limit_val_batches=0)
    check(trainer, make, range(4))


def test_an_axis_that_the_graph_hides_is_that_of_the_batch():
    def make():
        """A view that is changed in place hides its axes. Linear's result may not be a view."""
        module = Module(lambda self, x, y: errors(self.decoder(self.encoder(x)).mul_(2), y))
        module.decoder.register_forward_hook(lambda _, __, output: output.view_as(output))
        return module

    for samples in (None, lambda batch: torch.arange(len(batch[0]))):
        check(fitted(make, MonitorCallback(every=1, samples=samples), shape=(3, 5)), make, range(4))


def test_samples_is_given_the_one_calls_arguments_or_else_the_batch():
    for style, samples in [(runs.one_submodule, len), (runs.chained, lambda batch: len(batch[1]))]:
        make = partial(Module, style)
        check(fitted(make, MonitorCallback(every=3, samples=samples)), make, [0, 3])


def test_a_changing_number_of_accumulated_batches():
    schedule = callbacks.GradientAccumulationScheduler({0: 4, 1: 2})
    trainer = fitted(Module, MonitorCallback(every=1), others=[schedule], accumulate_grad_batches=1)
    check(trainer, Module, range(5))


def test_a_skipped_batch_and_a_group_that_is_broken_off():
    class Skipping(Module):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 5 else None

        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            return None if index == 1 else loss

    trainer = beside_a_plain_run(Skipping, MonitorCallback(every=1))
    for step, counted in enumerate([(0, 2, 3), (2, 4, 5)]):
        trainer.diary.batches[step] = [trainer.diary.batches[step][n] for n in counted]
    check(trainer, Module, [0, 1])


def test_lbfgs_is_measured_at_the_weights_before_its_step():
    make = partial(Module, optimizer=partial(torch.optim.LBFGS, max_iter=3))
    trainer = beside_a_plain_run(make, MonitorCallback(every=1), gradient_clip_val=None)
    check(trainer, make, range(4))


def test_a_scaler_that_overflows_and_then_changes_at_every_step():
    def fresh():
        scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-22, growth_interval=1)
        return {"plugins": plugins.MixedPrecision("16-mixed", "cpu", scaler)}

    callback = MonitorCallback(every=1)
    trainer = beside_a_plain_run(Module, callback, fresh)
    assert callback.monitor.overflowed == 1
    assert trainer.precision_plugin.scaler.get_scale() == 2.0**11
    check(trainer, Module, [1, 2, 3], tolerance=1e-2)  # float16


def test_logs():
    pytest.importorskip("tensorboard")

    class Logging(Module):
        def training_step(self, batch, index):
            self.log("loss", loss := super().training_step(batch, index), prog_bar=True)
            return loss

    both = [loggers.TensorBoardLogger("board"), loggers.CSVLogger("table")]
    trainer = fitted(Logging, MonitorCallback(every=3), logger=both, log_every_n_steps=2)
    reports = trainer.diary.reports
    assert list(reports) == [0, 3]
    events = assert_events("board", "", reports, "decoder.weight")
    assert [each.step for each in events.Scalars("loss")] == [1, 3]
    assert "gradvar/noise_scale" in Path(both[1].log_dir, "metrics.csv").read_text()
    assert set(trainer.progress_bar_metrics) == {"loss"}
    last = trainer.callback_metrics["gradvar/smoothed_noise_scale"]
    assert last.item() == pytest.approx(smoothed(reports.values()))


def saved(callback, epochs=2):
    fitted(Module, callback, max_epochs=epochs).save_checkpoint("saved.ckpt")
    return "saved.ckpt"


def test_resuming():
    whole, resumed = MonitorCallback(every=3), MonitorCallback(every=3)
    first = fitted(Module, whole, max_epochs=4)
    path = saved(MonitorCallback(every=3))
    second = fitted(Module, resumed, resume=path, max_epochs=4)
    assert list(second.diary.reports) == [6]
    assert resumed.monitor.state_dict() == whole.monitor.state_dict()
    assert resumed.monitor.noise_scale == pytest.approx(smoothed(first.diary.reports.values()))
    assert_same_weights(second.lightning_module, first.lightning_module)

    with pytest.warns(UserWarning, match="gradvar"):  # Lightning's own reminder
        without = fitted(Module, None, resume=path, max_epochs=4)
    assert_same_weights(without.lightning_module, first.lightning_module)


def test_a_checkpoint_without_the_callback_and_one_with_the_first_format():
    path = saved(None, epochs=6)
    check(fitted(Module, MonitorCallback(every=13), resume=path, max_epochs=7), Module, [13])

    def resume_with(state):
        torch.save(torch.load(path) | {"callbacks": {"gradvar": state}}, "old.ckpt")
        fitted(Module, callback := MonitorCallback(every=5), resume="old.ckpt", max_epochs=7)
        return callback.monitor

    state = json.loads((SAMPLES / "monitor-v1.json").read_text())
    monitor = resume_with(state)
    assert (monitor.noise_scale, monitor.overflowed) == (40, 1)
    with pytest.raises(ValueError, match="upgrade gradvar"):
        resume_with(state | {"version": 99})


def test_fitting_further_and_fitting_anew():
    callback = MonitorCallback(every=3)
    trainer = fitted(Module, callback)
    first = callback.monitor.state_dict()
    trainer.fit_loop.max_epochs = 4
    trainer.fit(trainer.lightning_module, runs.loader(), runs.loader())
    check(trainer, Module, [0, 3, 6])
    assert callback.monitor.noise_scale == pytest.approx(smoothed(trainer.diary.reports.values()))
    fitted(Module, callback)
    assert callback.monitor.state_dict() == first


def test_copies_in_the_middle_of_a_step():
    class Copying(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
                twin.training_step(batch, index).backward()
            assert pickle.loads(pickle.dumps(callback)).state_dict() == callback.state_dict()

    callback = MonitorCallback(every=1)
    check(fitted(Module, callback, others=[Copying()]), Module, range(4))
    assert copy.deepcopy(callback).report.snr == callback.report.snr


def penalised(self, x, y):
    return runs.chained(self, x, y) + self.decoder.weight.square().sum()


def test_a_refusal_warns_once_and_training_goes_on():
    callback = MonitorCallback(every=1)
    with pytest.warns(UserWarning, match="gradvar logs nothing") as caught:
        trainer = beside_a_plain_run(partial(Module, penalised), callback, limit_val_batches=0)
    (message,) = [str(each.message) for each in caught if "gradvar" in str(each.message)]
    assert "decoder.weight: part of the gradient" in message
    assert callback.report is None
    assert not trainer.callback_metrics


def test_manual_optimization_is_refused_at_the_start():
    module = Module()
    module.automatic_optimization = False
    trainer = runs.trainer_for(MonitorCallback(), accumulate_grad_batches=1, gradient_clip_val=None)
    with pytest.raises(ValueError, match="manual optimization"):
        trainer.fit(module, runs.loader(), runs.loader())


def test_an_error_leaves_no_hook():
    module = Module(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runs.trainer_for(MonitorCallback(), limit_val_batches=0).fit(module, runs.loader())
    assert_unhooked(module)
