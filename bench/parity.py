"""parity_variance beside NumPy, Numba and PyTorch."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any
from unittest import mock

import numpy as np
import torch

import gradvar
from bench import ceilings, parity_peers
from bench.harness import Contender, Run, resident_megabytes


def _quickest(peer: Callable[[int], float], choices: Iterable[int]) -> int:
    def seconds(bits: int) -> float:
        peer(bits)
        start = time.perf_counter()
        peer(bits)
        return time.perf_counter() - start

    return min(choices, key=seconds)


def _tuned(
    run: Run, peer: Callable[..., float], net: gradvar.MLP, choices: Iterable[int]
) -> Contender:
    """The peer at whichever block size serves it best, tried on a part of the cube."""
    d = net.weights[0].shape[1]
    choices = [bits for bits in choices if bits <= d][: 1 if run.quick else None] or [d]
    small = gradvar.MLP(
        [net.weights[0][:, : max(choices) + 6], *net.weights[1:]], net.biases, net.activation
    )
    return functools.partial(peer, net, _quickest(functools.partial(peer, small), choices))


def _widened(net: gradvar.MLP) -> gradvar.MLP:
    return gradvar.MLP([np.float64(w) for w in net.weights], net.biases, net.activation)


def _compare(run: Run, case: str, net: gradvar.MLP) -> dict[str, float]:
    d, relu = net.weights[0].shape[1], net.activation == "relu" and len(net.weights) == 2
    blocks = (20, 18) if run.on_gpu else range(9, 15)
    eager = functools.partial(parity_peers.with_torch, device=run.device)
    contenders: dict[str, Contender] = {
        "gradvar": lambda: gradvar.parity_variance(d, net, method="exact", device=run.device),
        "PyTorch": _tuned(run, eager, net, blocks),
    }
    if relu and not run.quick:
        compiled = functools.partial(parity_peers.with_compiled_torch, device=run.device)
        contenders["torch.compile"] = functools.partial(compiled, net, 20 if run.on_gpu else 12)
    if not run.on_gpu:
        contenders["NumPy"] = _tuned(run, parity_peers.with_numpy, net, range(8, 13))
        if relu:
            contenders["Numba"] = _tuned(run, parity_peers.with_numba, net, range(8, 12))

    exact = eager(_widened(net), 18 if run.on_gpu else 11)
    return run.compare(case, contenders, lambda value: abs(value / exact - 1))


def _over_networks(run: Run, d: int) -> None:
    """The sweep is slowest where half of the points lie on each side of the hinge's margin."""
    nets = [gradvar.MLP.random([d, 10 * d, 1], seed) for seed in range(8 if run.quick else 400)]
    points = np.random.default_rng(0).integers(2, size=(1000, d)).astype(np.float32)

    def imbalance(net: gradvar.MLP) -> float:
        outputs = np.maximum(points @ net.weights[0].T, 0) @ net.weights[1][0]
        return float(abs(np.mean(abs(outputs) < 1) - 0.5))

    chosen = {f"seed {seed}": net for seed, net in enumerate(nets[: 2 if run.quick else 20])}
    hardest = min(nets, key=imbalance)
    contenders: dict[str, Contender] = {
        name: functools.partial(gradvar.parity_variance, d, net, device="cpu")
        for name, net in {**chosen, "hardest": hardest}.items()
    }
    peer = _tuned(run, parity_peers.with_numba, nets[0], range(8, 12))  # whose time is fixed
    seconds = run.time(contenders | {"Numba": peer})
    case, times = f"{len(chosen)} networks, d={d}", [seconds[name] for name in chosen]
    median = float(np.median(times))
    for name, value in {
        "median": median,
        "slowest": max(times),
        **{k: seconds[k] for k in ("hardest", "Numba")},
    }.items():
        run.note(case, name, 1e3 * value, "ms")
    run.goal(case, "median over Numba", seconds["Numba"] / median, "times", least=8)
    for name, value in (("slowest", max(times)), (f"hardest of {len(nets)}", seconds["hardest"])):
        run.goal(case, f"{name} over Numba", seconds["Numba"] / value, "times", least=4)
        run.goal(case, f"{name} in medians", value / median, "times", most=1.5)
    exact = parity_peers.with_torch(_widened(hardest), 11, "cpu")
    run.note(case, "error of the hardest", abs(contenders["hardest"]() / exact - 1))


def _quantised(net: gradvar.MLP) -> dict[str, gradvar.MLP]:
    """Networks of that shape and dtype with many ties."""
    rng, dtype = np.random.default_rng(0), net.weights[0].dtype.type
    grids = {
        "ternary": np.arange(-1, 2) / 10,
        "tenths": np.arange(-3, 4) / 10,
        "twentieths": np.arange(-6, 7) / 20,
    }
    weights = {
        name: [dtype(rng.choice(grid, w.shape)) for w in net.weights]
        for name, grid in grids.items()
    }
    scales = [abs(w).max() / dtype(127) for w in net.weights]
    weights["int8"] = [np.round(w / s) * s for w, s in zip(net.weights, scales, strict=True)]
    return {name: gradvar.MLP(each, net.biases) for name, each in weights.items()}


def _ties(run: Run, widths: list[int], dtype: str) -> None:
    net, is_swept = gradvar.MLP.random(widths, dtype=dtype), len(widths) == 3
    tied = _quantised(net)
    contenders: dict[str, Contender] = {
        name: functools.partial(gradvar.parity_variance, widths[0], each, device="cpu")
        for name, each in {"random": net, **tied}.items()
    }
    if is_swept and dtype == "float32":
        contenders["Numba"] = _tuned(run, parity_peers.with_numba, net, range(8, 12))
    seconds, case = run.time(contenders), f"ties, {widths} in {dtype}"
    run.note(case, "random", 1e3 * seconds["random"], "ms")
    for name in tied:
        run.goal(case, name, seconds[name] / seconds["random"], "times", most=4 if is_swept else 10)
        if "Numba" in seconds:
            run.goal(case, f"{name} over Numba", seconds["Numba"] / seconds[name], "times", least=2)


def _sampled(run: Run, widths: list[int], samples: int) -> None:
    net = gradvar.MLP.random(widths)
    contenders: dict[str, Contender] = {
        "gradvar": lambda: gradvar.parity_variance(widths[0], net, samples=samples, device="cpu")
    }
    for name, xp in (("PyTorch", torch), ("NumPy", np)):
        peer = functools.partial(parity_peers.sampled, xp, samples, net)
        contenders[name] = functools.partial(
            peer, _quickest(peer, range(7, 8 if run.quick else 13))
        )
    exact = parity_peers.sampled(np, samples, _widened(net), 10)
    case = f"{samples} samples of {widths}"
    run.lead(case, run.compare(case, contenders, lambda value: abs(value / exact - 1)))


def _interrupt_delay(work: Contender) -> float:
    sent = []

    def interrupt() -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    timer = threading.Timer(1.0, interrupt)
    timer.start()
    try:
        work()
    except KeyboardInterrupt:
        return time.perf_counter() - sent[0]
    timer.cancel()
    raise RuntimeError("the run ended before it could be interrupted")


def _cpu_scaling(run: Run, d: int) -> None:
    def with_setting(name: str, value: str) -> Contender:
        return mock.patch.dict(os.environ, {name: value})(
            lambda: gradvar.parity_variance(d, device="cpu")
        )

    counts = sorted({ceilings.threads(), 2, 1}, reverse=True)
    run.compare(
        f"threads, d={d}",
        {f"gradvar, {n}": with_setting("GRADVAR_NUM_THREADS", str(n)) for n in counts},
    )
    isas = gradvar._backend._native.supported_isas()
    run.compare(
        f"instruction sets, d={d}",
        {f"gradvar, {isa}": with_setting("GRADVAR_ISA", isa) for isa in isas},
    )


def main(run: Run) -> None:
    def variance(d: int, **options: Any) -> Contender:
        return lambda: gradvar.parity_variance(d, device=run.device, **options)

    d = 14 if run.quick else 30 if run.on_gpu else 24
    times = _compare(run, f"default network, d={d}", gradvar.MLP.random([d, 10 * d, 1]))
    rate = 2**d * 10 * d / times["gradvar"]
    if not run.on_gpu:
        _over_networks(run, d)
    if run.on_gpu:
        run.goal(f"parity_variance({d})", "time", run.time({"": variance(d)})[""], "s", most=0.15)
        run.lead(f"parity_variance({d})", times, least=20)
        seconds = run.time({"": variance(d + 6, method="exact")}, rounds=1)[""]
        run.goal(f"parity_variance({d + 6})", "time", seconds, "s", most=10)
    run.note(f"d={d}", "unit evaluations", rate / 1e9, "G/s")
    peak = ceilings.multiply_add_rate(run)
    run.note("ceiling", "float32 multiply-adds", peak / 1e9, "G/s")
    # A unit evaluation is six float32 instructions on a GPU, and two int16 ones on a CPU.
    ceiling = peak / 6 if run.on_gpu else ceilings.lane_rate(run, "short_adds") / 2
    run.note(
        f"d={d}", "share of the ceiling", 100 * rate / ceiling, f"% of {ceiling / 1e9:.0f} G/s"
    )
    run.compare(
        f"other settings, d={d}",
        {
            "gradvar": variance(d),
            "gradvar, sign inputs": variance(d, encoding="sign"),
            "gradvar, float64": variance(
                d, net=gradvar.MLP.random([d, 10 * d, 1], dtype="float64")
            ),
            "gradvar, square loss": variance(d, loss="square"),
        },
    )

    deep_d = 10 if run.quick else 22 if run.on_gpu else 18
    for activation, hidden in product(("tanh", "relu"), ([64, 64], [64, 64, 64], [180, 180])):
        net = gradvar.MLP.random([deep_d, *hidden, 1], activation=activation)
        case = f"{activation} network {[deep_d, *hidden, 1]}"
        seconds = _compare(run, case, net)["gradvar"]
        products = 2**deep_d * 2 * sum(matrix.size for matrix in net.weights[1:-1])
        run.note(case, "share of the multiply-add ceiling", 100 * products / seconds / peak, "%")
    if not run.on_gpu:
        for widths in ([100, 1000, 1], [100, 128, 128, 1]):
            _sampled(run, widths, 256 if run.quick else 100_000)
        for widths, dtype in product(
            ([d, 10 * d, 1], [deep_d, 64, 64, 64, 1]), ("float32", "float64")
        ):
            _ties(run, widths, dtype)
    if run.quick:
        return

    if not run.on_gpu:
        seconds = run.compare("default network, d=30", {"gradvar": variance(30)})["gradvar"]
        run.note("d=30", "share of the ceiling", 100 * 2**30 * 300 / seconds / ceiling, "%")
    run.compare("sampled to 0.1%, d=100", {"gradvar": variance(100)})
    for name, work in {
        "sweep": variance(42, method="exact"),
        "sampled": variance(100, samples=10**10),
    }.items():
        run.note("Ctrl-C", name, _interrupt_delay(work), "s")
    if run.on_gpu:
        return
    run.note(
        "Ctrl-C", "closed form", _interrupt_delay(variance(50, loss="square", method="exact")), "s"
    )
    _cpu_scaling(run, 26)
    peak_size = resident_megabytes("import gradvar", "gradvar.parity_variance(30, device='cpu')")[1]
    run.note("d=30", "peak size of the whole process", peak_size, "MB")
