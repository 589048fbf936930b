"""The closed form for one ReLU layer: against sweeps, past them, and at its limits."""

import os
import re
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradvar
from arrays import seeds
from backends import GPUS, only
from gradvar._backend.devices import CPU, Cpu
from gradvar.parity._network import snapshot
from gradvar.parity._problem import Kernels, Problem
from networks import TOLERANCE, dtypes, encodings, make_network

smooth_losses = st.sampled_from(["square", "logistic"])


def awkward_network(d, dtype, ties, seed):
    """With zero weights, zero halves and units, equal weights, and units always on or off."""
    net = make_network([d, 12, 1], dtype=dtype, seed=seed, ties=ties)
    (weights, head), biases = net.weights, net.biases[0]
    weights[np.random.default_rng(seed).random(weights.shape) < 0.3] = 0
    weights[:3], biases[:3] = 0, [0, 0.5, -0.5]
    weights[3, : d // 2] = weights[4, d // 2 :] = 0
    weights[5], biases[5] = 0.25, -0.25 * (d // 2)
    weights[6], biases[6] = -0.5, 0
    head[0, 7] = 0
    return net


def closed_form(net, **options):
    d = net.weights[0].shape[1]
    result = gradvar.parity_variance(d, net, device="cpu", **{"loss": "square", **options})
    assert result.method == "exact"
    return result, result.bound


def swept(net, loss, encoding):
    """Every point through the kernels for any network, which share nothing with the closed form."""
    d = net.weights[0].shape[1]
    kernels = Kernels(Problem(snapshot(net)[0], loss, encoding), CPU)
    terms = kernels.summands(np.arange(2**d, dtype=np.uint64)[:, None], None)
    return terms[1:, 0].sum() / 4**d, terms[:, 1].sum() / 4**d


def counted(net, encoding):
    """In exact arithmetic for whole-number weights, by counting points by z and by set bits."""
    weights, head, biases = (np.int64(a).tolist() for a in (*net.weights, net.biases[0]))
    d = len(weights[0])
    clear, set_ = (0, 1) if encoding == "binary" else (1, -1)
    total, origin = 2**d, 1
    for row, outer, bias in zip(weights, head[0], biases, strict=True):
        points = {(bias, 0): 1}
        for weight in row:
            before, points = points, {}
            for (z, ones), count in before.items():
                for key in ((z + clear * weight, ones), (z + set_ * weight, ones + 1)):
                    points[key] = points.get(key, 0) + count
        for (z, ones), count in points.items():
            norm = (z > 0) * (z**2 + outer**2 * (1 + (ones if encoding == "binary" else d)))
            total, origin = total + count * norm, origin + (ones == 0) * norm
    return float(Fraction(total - origin, 4**d)), float(Fraction(total, 4**d))


@settings(max_examples=60)
@given(st.integers(1, 16), dtypes, smooth_losses, encodings, st.booleans(), seeds)
def test_against_every_point(d, dtype, loss, encoding, ties, seed):
    net = awkward_network(d, dtype, ties, seed)
    result = closed_form(net, loss=loss, encoding=encoding)
    np.testing.assert_allclose(result, swept(net, loss, encoding), rtol=TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("ties", [True, False])
def test_against_every_point_where_the_walk_has_several_blocks(ties):
    net = awkward_network(21, np.float64, ties, 0)
    np.testing.assert_allclose(closed_form(net), swept(net, "square", "binary"), rtol=1e-12)


@only(["emulator", *GPUS])
@settings(max_examples=8)
@given(st.integers(8, 13), smooth_losses, encodings, seeds)
def test_against_the_fused_sweep_of_a_gpu(backend, d, loss, encoding, seed):
    net = awkward_network(d, np.float64, True, seed)
    result = gradvar.parity_variance(d, net, loss=loss, encoding=encoding, device="cuda")
    expected = closed_form(net, loss=loss, encoding=encoding)
    np.testing.assert_allclose([result, result.bound], expected, rtol=1e-12)


@pytest.mark.parametrize("method", ["auto", "exact"])
@pytest.mark.parametrize(("d", "encoding"), [(40, "binary"), (43, "sign")])
def test_past_enumeration_against_counting(d, encoding, method):
    generator = np.random.default_rng(d)
    weights = [np.float32(generator.integers(-3, 4, shape)) for shape in ((3, d), (1, 3))]
    net = gradvar.MLP(weights, [np.float32([0, 2, -1]), np.float32([1])])
    result = closed_form(net, encoding=encoding, method=method)
    np.testing.assert_allclose(result, counted(net, encoding), rtol=1e-12)


class WorkspaceAskedError(Exception):
    pass


def workspace_bytes(monkeypatch, threads, d, **options):
    """What the first shard of the default network asks for. Nothing is allocated."""

    def tell(_, size):
        raise WorkspaceAskedError(size)

    with monkeypatch.context() as patch:
        patch.setenv("GRADVAR_NUM_THREADS", str(threads))
        patch.setattr(Cpu, "workspace", tell)
        with pytest.raises(WorkspaceAskedError) as asked:
            gradvar.parity_variance(d, loss="square", **options)
    return asked.value.args[0]


def test_auto_takes_the_default_network_to_42_bits(monkeypatch):
    assert workspace_bytes(monkeypatch, 1, 42) == pytest.approx(22.5 * 2**21, rel=0.01)
    assert gradvar.parity_variance(43, loss="square", samples=64, device="cpu").method == "sampled"


@pytest.mark.parametrize("d", [47, 48, 49, 50])
def test_memory_stays_within_2_gib_for_any_thread_count(d, monkeypatch):
    assert workspace_bytes(monkeypatch, 256, d, method="exact") < 2**31 + 2**20


@pytest.mark.parametrize("d", [51, 52])
def test_past_the_limit_the_refusal_gives_the_size(d, monkeypatch):
    with pytest.raises(ValueError, match=r"which is d=50.* method='sampled'") as refusal:
        gradvar.parity_variance(d, loss="square", method="exact")
    stated = float(re.search(r"need (\S+) GB", str(refusal.value))[1]) * 1e9
    two_bits_less = workspace_bytes(monkeypatch, 1, d - 2, method="exact")
    assert stated == pytest.approx(2 * two_bits_less, rel=0.01)


@pytest.mark.parametrize(
    ("d", "loss", "need"),
    [(10**6, "square", r"2\^500004 bytes"), (46, "hinge", r"2\^54.8 of work")],
)
def test_far_past_the_limit_no_network_is_drawn(d, loss, need, monkeypatch):
    monkeypatch.delattr(gradvar.MLP, "random")
    with pytest.raises(ValueError, match=f"would need {need}"):
        gradvar.parity_variance(d, loss=loss, method="exact", device="cpu")


def test_a_small_machine_is_refused_with_the_size(monkeypatch):
    monkeypatch.setenv("GRADVAR_NUM_THREADS", "2")
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 10**6, "SC_PAGE_SIZE": 1000}.get)
    with pytest.raises(MemoryError, match=r"would need 1\.51 GB, and this machine has 1 GB"):
        gradvar.parity_variance(50, loss="square", method="exact")
