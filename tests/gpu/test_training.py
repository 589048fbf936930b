"""The monitor on real models and training loops, on a GPU.

Where the emulator can stand in, PyTorch's CPU tensors play a GPU's.
"""

import contextlib
import copy
from typing import NamedTuple

import pytest

import gradvar
from backends import GPUS, only

torch = pytest.importorskip("torch")
checks = pytest.importorskip("torch_checks")
as_gpu = pytest.importorskip("bench.as_gpu")
nn = torch.nn

ANYWHERE, ON_CARDS = only(["emulator", *GPUS]), only(GPUS)


class Place(NamedTuple):
    device: str
    as_gpu: object  # makes the context in which its tensors are on a GPU


@pytest.fixture
def place(backend, emulator, monkeypatch):
    torch.manual_seed(0)
    if backend.name == "emulator":
        return Place("cpu", lambda: as_gpu.tensors_on(emulator))
    for kind in (torch.backends.cudnn.conv, torch.backends.cudnn.rnn):
        monkeypatch.setattr(kind, "fp32_precision", "ieee")
    return Place("cuda", contextlib.nullcontext)


def language_model(family, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 261, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        bos_token_id=1, eos_token_id=1, **sizes, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(261, (4, 24))


def images():
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.GELU(), nn.Conv2d(8, 16, 1), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(576, 5)), torch.randn(5, 3, 8, 8)


def recurrent(kind, **settings):
    cell = kind(8, 16, 2, batch_first=True, **settings)
    return checks.Model(lambda s, x: s.cell(x)[0], cell=cell), torch.randn(4, 9, 8)


def normalised():
    layers = nn.Linear(24, 40), nn.RMSNorm(40), nn.GELU(), nn.Linear(40, 24), nn.LayerNorm(24)
    return nn.Sequential(*layers), torch.randn(4, 64, 24)


MODELS = {
    "GPT-2": lambda: language_model("GPT2", n_positions=24),
    "Llama": lambda: language_model("Llama", intermediate_size=72),
    "images": images,
    "LSTM": lambda: recurrent(nn.LSTM, bidirectional=True),
    "GRU": lambda: recurrent(nn.GRU),
    "normalised": normalised,
}


def prepared(place, name):
    """The model and its batch on the device, and there too its per-sample gradients from a CPU."""
    model, inputs = MODELS[name]()
    expected = {n: each.to(place.device) for n, each in checks.looped(model, inputs).items()}
    return model.to(place.device), inputs.to(place.device), expected


def backward(model, inputs, dtype=None, scale=lambda loss: loss):
    with torch.autocast(inputs.device.type, dtype, enabled=dtype is not None):
        outputs = model(inputs)
    scale(checks.squared_error(getattr(outputs, "logits", outputs).float()).mean()).backward()


def reports_of(place, model, train, **options):
    """Of two steps: the first proves its plan, and the second follows it."""
    with place.as_gpu(), gradvar.torch.Monitor(model, **options) as monitor:
        reports = [(model.zero_grad(), train(), monitor.step())[-1] for _ in range(2)]
    assert "loop" not in monitor.routes.values()
    return reports


@ANYWHERE
@pytest.mark.parametrize(("variance", "fused"), checks.MODES)
@pytest.mark.parametrize("name", MODELS)
def test_models(place, name, variance, fused):
    model, inputs, expected = prepared(place, name)
    options = {"variance": variance, "fused": fused}
    for report in reports_of(place, model, lambda: backward(model, inputs), **options):
        checks.assert_report(report, expected, variance, 2e-4)
    for key, parameter in model.named_parameters():
        wanted = expected[key].mean(dim=0).float()
        torch.testing.assert_close(parameter.grad, wanted, rtol=1e-3, atol=1e-6)


@ANYWHERE
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["GPT-2", "normalised", "GRU"])
def test_autocast(place, name, dtype):
    model, inputs, expected = prepared(place, name)
    scaler = torch.amp.GradScaler(place.device, 1024, enabled=dtype is torch.float16)
    train = lambda: backward(model, inputs, dtype, scaler.scale)  # noqa: E731
    for report in reports_of(place, model, train, scaler=scaler):
        checks.assert_report(report, expected, False, 5e-2)


@ANYWHERE
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_fused_optimizers(place, kind):
    model, inputs, _ = prepared(place, "normalised")
    is_fused = place.device == "cpu" or kind is torch.optim.AdamW or torch.__version__ >= (2, 13)
    optimizer = kind(model.parameters(), lr=1e-3, eps=1e-3, fused=is_fused)
    backward(model, inputs)
    optimizer.step()
    plain = checks.looped(copy.deepcopy(model).cpu(), inputs.cpu())
    plain = {name: each.to(place.device) for name, each in plain.items()}
    expected = checks.preconditioned(plain, model, optimizer)
    for report in reports_of(place, model, lambda: backward(model, inputs), optimizer=optimizer):
        checks.assert_report(report, expected, False, 2e-4)


@ON_CARDS
@pytest.mark.parametrize("variance", [False, True])
@pytest.mark.parametrize("name", ["GPT-2", "images"])
def test_compiled_models(place, name, variance):
    torch.compiler.reset()
    model, inputs, expected = prepared(place, name)
    model.compile(fullgraph=True)
    for report in reports_of(place, model, lambda: backward(model, inputs), variance=variance):
        checks.assert_report(report, expected, variance, 2e-4)


@ON_CARDS
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@pytest.mark.parametrize("variance", [False, True])
def test_parameters_whose_nodes_are_on_a_side_stream(place, variance):
    """As under Lightning's DDP. That stream is held up, so the other could reuse the factors."""
    model, inputs, expected = prepared(place, "normalised")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in model.parameters()]
    for node in nodes:
        node.register_hook(lambda *_: torch.cuda._sleep(10**7))
    for report in reports_of(place, model, lambda: backward(model, inputs), variance=variance):
        checks.assert_report(report, expected, variance, 2e-4)
