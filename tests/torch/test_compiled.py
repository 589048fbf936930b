"""Models under torch.compile with Inductor: right numbers, and no compiling after the warm-up."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import FxGraphCache
from torch.utils.checkpoint import checkpoint

import gradvar
from gradvar.torch import Monitor
from gradvar.torch._capture.fx import program
from torch_checks import (
    Model,
    assert_gradients,
    assert_report,
    looped,
    mlp,
    perturbed,
    squared_error,
    train_step,
)

pytestmark = pytest.mark.usefixtures("graphs")


def named_as(monitor, expected):
    """A wrapper puts "_orig_mod." into the names."""
    return dict(zip(monitor.routes, expected.values(), strict=True))


def gradients_of(model):
    return [p.grad for p in model.parameters()]


@pytest.mark.parametrize("is_builtin", [True, False])  # whose call is traced, with its hooks
@pytest.mark.parametrize("on_wrapper", [True, False])
@pytest.mark.parametrize("when", ["before compiling", "before the first call", "after it"])
def test_any_way_to_attach(when, on_wrapper, is_builtin, graphs):
    model = mlp() if is_builtin else Model(lambda s, x: s.net(x), net=mlp())
    plain = copy.deepcopy(model)
    monitor = Monitor(model, every=2) if when == "before compiling" else None
    compiled = torch.compile(model, fullgraph=True)
    if when == "after it":
        compiled(torch.randn(6, 5)).sum().backward()
    monitor = monitor or Monitor(compiled if on_wrapper else model, every=2, sketch=24)
    warm = None
    for step in range(5):
        inputs = torch.randn(6, 5)
        model.zero_grad()
        report, expected = train_step(compiled, monitor, inputs), looped(plain, inputs)
        assert (report is None) == (step % 2 == 1)
        if report:
            assert_report(report, named_as(monitor, expected), False)
            assert set(monitor.routes.values()) == {"factors"}
        means = [each.mean(0).float() for each in expected.values()]
        torch.testing.assert_close(gradients_of(model), means)
        assert graphs() == (warm := warm or graphs())
    is_traced_again = when == "after it" and is_builtin and not on_wrapper
    assert warm[0] == 1 + is_traced_again
    torch.save(model, io.BytesIO()) if is_builtin else None
    monitor.close()
    assert "forward" not in vars(model)


def test_new_monitors_compile_nothing(graphs):
    model, inputs = mlp(), torch.randn(6, 5)
    compiled, counts = torch.compile(model, fullgraph=True), []
    for _ in range(3):
        compiled(inputs).sum().backward()
        with Monitor(model) as monitor:
            assert_report(train_step(compiled, monitor, inputs), looped(model, inputs), False)
        counts.append(graphs())
    assert counts[0] == counts[-1]


def test_a_graph_from_the_compilers_cache():
    """With dropout, whose mask only Inductor can make again."""
    model = Model(
        lambda s, x: checkpoint(s.net, x, use_reentrant=False),
        net=nn.Sequential(nn.Linear(5, 8), nn.Dropout(), nn.Linear(8, 2)),
    )
    inputs = torch.randn(6, 5)
    for _ in range(2):
        torch.compiler.reset()
        compiled, rows = torch.compile(model, fullgraph=True), []
        for sample in range(6):
            torch.manual_seed(1)
            loss = squared_error(compiled(inputs))[sample]
            rows.append(torch.autograd.grad(loss, list(model.parameters())))
        stacks = [torch.stack(each).double() for each in zip(*rows, strict=True)]
        with Monitor(compiled, variance=True) as monitor:
            torch.manual_seed(1)
            report = train_step(compiled, monitor, inputs)
        assert_report(report, dict(zip(report.parameters, stacks, strict=True)), True)
    assert counters["aot_autograd"]["autograd_cache_hit"]


@pytest.mark.parametrize("dynamic", [True, None])
def test_new_lengths_and_batch_sizes(dynamic, graphs, monkeypatch):
    def key_of(module, *arguments, key_of=FxGraphCache.prepare_key):
        """A later process would read the guards of such a graph wrongly."""
        is_dynamic = any(isinstance(each, torch.SymInt) for each in arguments[0])
        assert not (is_dynamic and "gradvar.tap" in module.code)
        return key_of(module, *arguments)

    monkeypatch.setattr(FxGraphCache, "prepare_key", key_of)
    table, head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
    head.weight = table.weight
    model = perturbed(nn.Sequential(table, nn.Linear(8, 8), nn.LayerNorm(8), head))
    compiled, counts = torch.compile(model, fullgraph=True, dynamic=dynamic), []
    with Monitor(model, sketch=24, variance=True, every=2) as monitor:
        for shape in [(3, 5), (3, 5), (4, 7), (9, 2), (6, 6), (2, 3), (17, 4), (5, 9), (2, 13)]:
            tokens = torch.randint(11, shape)
            if report := train_step(compiled, monitor, tokens):
                assert_report(report, looped(model, tokens), True)
            counts.append(graphs())
    assert len(set(counts[0 if dynamic else 2 :])) == 1


def test_a_language_model_that_computes_its_own_loss(graphs):
    sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    model = perturbed(transformers.GPT2LMHeadModel(config).eval())
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
    compiled, counts = torch.compile(model, fullgraph=True), []
    with Monitor(model, sketch=24, variance=True) as monitor:
        for _ in range(2):
            tokens = torch.randint(50, (5, 5))
            batch = {"input_ids": tokens, "labels": tokens}
            expected = looped(model, batch, lambda outputs: outputs.loss)
            model.zero_grad()
            with monitor.paused():
                compiled(**batch).loss.backward()
            plain = gradients_of(model)
            model.zero_grad()
            compiled(**batch).loss.backward()
            assert_report(monitor.step(), expected, True)
            assert set(monitor.routes.values()) == {"factors"}
            torch.testing.assert_close(gradients_of(model), plain, rtol=1e-5, atol=1e-7)
            counts.append(graphs())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_compiled_function_that_calls_the_model(whole_step, graphs):
    model, counts = mlp(), []
    monitor = Monitor(model, every=2)

    def loss_of(inputs):
        return squared_error(model(inputs)).mean()

    def step(inputs):
        (loss_of if whole_step else torch.compile(loss_of, fullgraph=True))(inputs).backward()
        return monitor.step()

    for _ in range(3):
        inputs = torch.randn(6, 5)
        if report := (torch.compile(step) if whole_step else step)(inputs):
            assert_report(report, looped(model, inputs), False)
        counts.append(graphs())
    assert counts == [(1, counts[0][1])] * 3


def test_graph_breaks_and_compiled_blocks_with_a_weight_in_several():
    def forward(self, x):
        hidden = self.block(self.tied(x))
        torch._dynamo.graph_break()
        return self.tied(hidden.tanh()), hidden

    model = Model(
        forward, tied=nn.Linear(5, 5), block=Model(lambda s, x: s.a(x).sin(), a=nn.Linear(5, 5))
    )
    inputs = torch.randn(5, 5)
    expected = looped(model, inputs, lambda outputs: squared_error(outputs[0]))
    for called in (torch.compile(model), model):
        model.block.compile() if called is model else None
        with (
            Monitor(model, sketch=24, variance=True) as one,
            Monitor(model, parameters="tied.bias") as other,
        ):
            for half in (inputs[:2], inputs[2:]):
                squared_error(called(half)[0]).mean().backward()
            assert_report(one.step(), expected, True)
            assert_report(other.step(), {"tied.bias": expected["tied.bias"]}, False)


def test_autocast_and_a_scaler():
    model, inputs, scaler = mlp(), torch.randn(6, 3, 5), torch.amp.GradScaler("cpu")
    compiled = torch.compile(model, fullgraph=True)
    with Monitor(model, scaler=scaler, sketch=24) as monitor:
        with torch.autocast("cpu", torch.bfloat16):
            scaler.scale(squared_error(compiled(inputs).float()).mean()).backward()
        assert_report(monitor.step(), looped(model, inputs), False, tolerance=3e-2)


def test_per_sample_gradients_outlive_the_compiled_codes_memory():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4)))
    inputs, compiled = torch.randn(6, 5), torch.compile(model, fullgraph=True)
    found = gradvar.torch.per_sample_gradients(
        compiled, lambda y, _: squared_error(y), inputs, None
    )
    assert_gradients(found, dict(zip(found, looped(model, inputs).values(), strict=True)), 1e-5)


def test_a_pass_for_some_parameters_leaves_the_others_at_zero():
    model, inputs = mlp(), torch.randn(6, 5)
    expected = {n: g * (n == "0.weight") for n, g in looped(model, inputs).items()}
    with Monitor(model) as monitor:
        loss = squared_error(torch.compile(model, fullgraph=True)(inputs)).mean()
        loss.backward(inputs=[model[0].weight])
        assert_report(monitor.step(), expected, False)


def test_a_failure_to_compile_is_a_refusal_and_training_goes_on(monkeypatch):
    attempts = []
    monkeypatch.setattr(program.Program, "_lowered", lambda *_: attempts.append(1) or 1 / 0)
    model, inputs = mlp(), torch.randn(6, 5)
    compiled = torch.compile(model, fullgraph=True)
    means = [each.mean(0).float() for each in looped(model, inputs).values()]
    with Monitor(model) as monitor:
        for _ in range(2):
            model.zero_grad()
            with pytest.raises(RuntimeError, match=r"ZeroDivisionError.*uncompiled model"):
                train_step(compiled, monitor, inputs)
            torch.testing.assert_close(gradients_of(model), means)
    assert len(attempts) == 1


def test_compiled_autograd_is_refused_and_training_goes_on():
    model, inputs = mlp(), torch.randn(6, 5)
    means = [each.mean(0).float() for each in looped(model, inputs).values()]
    with torch._dynamo.config.patch(compiled_autograd=True), Monitor(model) as monitor:
        step = torch.compile(lambda x: squared_error(model(x)).mean().backward(), backend="eager")
        for _ in range(2):
            model.zero_grad()
            step(inputs)
            torch.testing.assert_close(gradients_of(model), means)
            with pytest.raises(RuntimeError, match="compiled autograd"):
                monitor.step()
    assert counters["compiled_autograd"]["captures"]
