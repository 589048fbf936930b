"""The callback in the real Trainer of Transformers."""

import copy
import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import transformers_runs as runs  # noqa: E402
from trainer_checks import (  # noqa: E402
    assert_events,
    assert_same_weights,
    assert_unhooked,
)
from transformers_runs import bert, classes, llama, texts, trainer_for  # noqa: E402

from gradvar.integrations import transformers as integration  # noqa: E402
from torch_checks import smoothed  # noqa: E402

# Of the plain gradient. test_trainer_options.py has the default, which takes the optimizer.
MonitorCallback = partial(integration.MonitorCallback, optimizer=False)
SAMPLES = Path(__file__).parents[1] / "samples"


def trained(make, rows, callback, prepare=lambda _: None, resume=None, **options):
    trainer = trainer_for(make(), rows, callback, **options)
    prepare(trainer)
    trainer.train(resume)
    return trainer


def beside_a_plain_run(make, rows, callback, **options):
    trainer = trained(make, rows, callback, **options)
    assert_same_weights(trainer.model, trained(make, rows, None, **options).model)
    assert_unhooked(trainer.model)
    assert not {"training_step", "compute_loss"} & set(vars(trainer))
    return trainer


def without_token_counts(trainer):
    trainer.model_accepts_loss_kwargs = False


def token_loss(outputs, labels, num_items_in_batch):
    """Older Trainers count no items in evaluation."""
    return runs.summed_tokens(outputs.logits, labels) / (num_items_in_batch or 1)


def reweighted_mean(outputs, labels, num_items_in_batch):
    mean = cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    return mean * ((labels != -100).sum() / (num_items_in_batch or 1))


def class_mean(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits, labels, reduction="none").mean()


@pytest.mark.parametrize("function", [None, token_loss, reweighted_mean])
def test_a_loss_over_the_tokens_of_the_step(function):
    trainer = beside_a_plain_run(
        llama,
        texts(),
        MonitorCallback(every=1, variance=True),
        keywords={"compute_loss_func": function},
        eval_strategy="steps",
        eval_steps=1,
    )
    assert [len(batch["labels"]) for batch in trainer.diary.batches[1]] == [3, 2]
    trainer.diary.check(range(4), partial(runs.by_tokens, trainer), variance=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"prepare": without_token_counts}, {"keywords": {"compute_loss_func": class_mean}}],
    ids=["count ignored", "divided by the trainer", "function"],
)
def test_a_mean_over_each_micro_batch(options):
    trainer = beside_a_plain_run(bert, classes(), MonitorCallback(every=1), **options)
    trainer.diary.check(range(4), partial(runs.by_class, trainer))


@pytest.mark.parametrize("reduction", [None, "sum"])
def test_a_subclass_with_a_summed_loss(reduction):
    class Summing(runs.Trainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(inputs["input_ids"]).logits
            return cross_entropy(logits, inputs["labels"], reduction="sum")

    callback = MonitorCallback(every=3, reduction=reduction)
    trainer = beside_a_plain_run(bert, classes(), callback, kind=Summing)
    trainer.diary.check([0, 3], partial(runs.by_class, trainer))


@pytest.mark.slow
def test_lora_with_checkpointed_layers():
    peft = pytest.importorskip("peft")

    def make():
        model = llama()
        model.enable_input_require_grads()
        model.gradient_checkpointing_enable()
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"]))

    def unchecked():
        return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["v_proj"]))

    trainer = trained(make, texts(), MonitorCallback(every=3))
    assert_same_weights(trainer.model, trained(make, texts(), None).model)
    trainer.diary.check([0, 3], partial(runs.by_tokens, trainer, make=unchecked))


def test_a_scaler_that_overflows_and_then_changes_at_every_step():
    def prepare(trainer):
        # Accelerate makes no scaler for a CPU by itself.
        accelerator = trainer.accelerator
        accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
        accelerator.scaler = torch.amp.GradScaler(
            "cpu", 2.0**30, backoff_factor=2.0**-22, growth_interval=1
        )

    callback = MonitorCallback(every=1)
    trainer = beside_a_plain_run(llama, texts(), callback, prepare=prepare)
    assert callback.monitor.overflowed == 1
    assert trainer.accelerator.scaler.get_scale() == 2.0**11
    trainer.diary.check([1, 2, 3], partial(runs.by_tokens, trainer), tolerance=2e-2)  # float16


def test_a_backward_pass_between_steps_does_not_count():
    class Probing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model(torch.ones(2, 3, dtype=torch.long)).logits.sum().backward()
            model.zero_grad()

    callback = MonitorCallback(every=1)
    trainer = trained(llama, texts(), callback, lambda t: t.add_callback(Probing))
    trainer.diary.check(range(4), partial(runs.by_tokens, trainer))


@pytest.mark.slow
@pytest.mark.parametrize("has_bar", [False, True])
def test_logs(has_bar, capsys):
    pytest.importorskip("tensorboard")
    options = {"logging_steps": 1, "eval_strategy": "epoch", "disable_tqdm": not has_bar}
    plain = trained(llama, texts(), None, **options)
    callback = MonitorCallback(every=2)
    trainer = trained(llama, texts(), callback, report_to="tensorboard", **options)
    assert "gradvar" not in "".join(capsys.readouterr())

    def own(history):
        keys = ("step", "epoch", "loss", "grad_norm", "eval_loss", "train_loss")
        return [[row.get(key) for key in keys] for row in history if "gradvar/snr" not in row]

    history = trainer.state.log_history
    assert own(history) == own(plain.state.log_history)
    reports = {step + 1: report for step, report in trainer.diary.reports.items()}
    ours = [row for row in history if "gradvar/snr" in row]
    assert {row["step"]: row["gradvar/snr"] for row in ours} == {
        step: float(reports[step].snr) for step in (1, 3)
    }
    assert ours[-1]["gradvar/smoothed_noise_scale"] == pytest.approx(smoothed(reports.values()))
    assert not any("lm_head" in name for name in ours[-1])
    events = assert_events("out", "train/", reports, "lm_head.weight")
    assert [each.step for each in events.Scalars("train/loss")] == [1, 2, 3, 4]


SAVING = {"num_train_epochs": 4, "save_strategy": "steps", "save_steps": 2}


@pytest.mark.slow
@pytest.mark.parametrize("restores", [False, True])
def test_resuming(restores):
    options = SAVING | {"restore_callback_states_from_checkpoint": restores}
    whole, resumed = MonitorCallback(every=3), MonitorCallback(every=3)
    first = trained(llama, texts(), whole, **options)
    second = trained(llama, texts(), resumed, resume="out/checkpoint-4", **options)
    assert list(second.diary.reports) == [6]
    assert resumed.monitor.state_dict() == whole.monitor.state_dict()
    assert resumed.monitor.noise_scale == pytest.approx(smoothed(first.diary.reports.values()))
    assert_same_weights(second.model, first.model)

    # Without the callback, which leaves the old state in its checkpoints; and then with it again.
    without = trained(llama, texts(), None, resume="out/checkpoint-2", **options)
    assert_same_weights(without.model, first.model)
    last = trained(llama, texts(), resumed, resume="out/checkpoint-4", **options)
    assert resumed.monitor.noise_scale == pytest.approx(smoothed([last.diary.reports[6]]))


@pytest.mark.slow
def test_a_checkpoint_without_the_callback_and_one_with_the_first_format():
    options = SAVING | {"num_train_epochs": 7, "save_steps": 12}
    plain = trained(llama, texts(), None, **options)
    callback = MonitorCallback(every=13)
    trainer = trained(llama, texts(), callback, resume="out/checkpoint-12", **options)
    trainer.diary.check([13], partial(runs.by_tokens, trainer))
    assert_same_weights(trainer.model, plain.model)

    def resume_with(saved):
        file = Path("out/checkpoint-12/trainer_state.json")
        state = json.loads(file.read_text())
        state["stateful_callbacks"]["gradvar"] = saved
        file.write_text(json.dumps(state))
        callback = MonitorCallback(every=5)
        trained(llama, texts(), callback, resume=str(file.parent), **options)
        return callback.monitor

    saved = json.loads((SAMPLES / "monitor-v1.json").read_text())
    monitor = resume_with(saved)
    assert (monitor.noise_scale, monitor.overflowed) == (40, 1)
    with pytest.raises(ValueError, match="upgrade gradvar"):
        resume_with(saved | {"version": 99})


@pytest.mark.slow
def test_a_second_run_with_model_init_and_copies():
    class Copying(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            assert_same_weights(copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
            assert pickle.loads(pickle.dumps(callback)).monitor is None

    callback = MonitorCallback(every=3, parameters=iter(["lm_head.weight"]))
    trainer = trainer_for(None, texts(), callback, keywords={"model_init": llama})
    trainer.add_callback(Copying)
    trainer.train()
    first = callback.monitor
    trainer.train()
    assert callback.monitor is not first
    assert callback.monitor.state_dict() == first.state_dict()
    assert list(copy.deepcopy(callback).report.parameters) == ["lm_head.weight"]


def test_an_error_leaves_no_hook():
    class Failing(runs.Trainer):
        def compute_loss(self, *_, **__):
            raise KeyboardInterrupt

    trainer = trainer_for(llama(), texts(), MonitorCallback(), Failing)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert_unhooked(trainer.model)
    assert not {"training_step", "save_model"} & vars(trainer).keys()


class Penalised(runs.Trainer):
    def compute_loss(self, model, *arguments, **keywords):
        penalty = model.lm_head.weight.square().sum()
        return super().compute_loss(model, *arguments, **keywords) + penalty


def test_a_training_step_with_a_backward_of_its_own():
    class OwnBackward(runs.Trainer):
        def training_step(self, model, inputs, *_):
            self.diary.note_batch(self.state.global_step, model, dict(inputs))
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    trainer = trained(bert, classes(), MonitorCallback(every=1), kind=OwnBackward)
    trainer.diary.check(range(4), partial(runs.by_class, trainer))


def test_a_refusal_warns_once_and_training_goes_on():
    callback = MonitorCallback(every=1)
    with pytest.warns(UserWarning, match="gradvar logs nothing") as caught:
        trainer = beside_a_plain_run(llama, texts(), callback, kind=Penalised)
    (message,) = [str(each.message) for each in caught if "gradvar" in str(each.message)]
    assert "lm_head.weight" in message
    assert callback.report is None
    assert (callback.monitor.state_dict()["steps"], callback.monitor.history["step"]) == (4, [])
    assert not any("gradvar/snr" in row for row in trainer.state.log_history)


@pytest.mark.parametrize(
    ("arguments", "match"),
    [({"parameters": ["nothing"]}, "nothing"), ({"scaler": torch.amp.GradScaler("cpu")}, "scaler")],
)
def test_arguments_that_do_not_fit_the_run_fail_at_its_start(arguments, match):
    trainer = trainer_for(llama(), texts(), MonitorCallback(**arguments))
    with pytest.raises(ValueError, match=match):
        trainer.train()
    assert not trainer.diary.batches


def test_deepspeed_is_refused():
    class Pretending(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            trainer.is_deepspeed_enabled = True

    trainer = trainer_for(llama(), texts(), Pretending())
    trainer.add_callback(integration.MonitorCallback)
    with pytest.raises(ValueError, match="under DeepSpeed"):
        trainer.train()


def test_the_saved_state_is_valid_json_while_the_signal_is_unresolved():
    def refuse(word):
        raise ValueError(word)

    options = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    trained(llama, texts(), callback := MonitorCallback(every=1), **options)
    state = json.loads(
        Path("out/checkpoint-1/trainer_state.json").read_text(), parse_constant=refuse
    )
    (entry,) = (each for each in state["log_history"] if "gradvar/snr" in each)
    assert callback.monitor.noise_scale_interval()[1] == float("inf")
    assert entry["gradvar/smoothed_noise_scale_high"] is None
    assert entry["gradvar/snr"] == callback.report.snr
