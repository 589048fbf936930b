"""The CuPy launcher and the choice of streams, with the emulator behind a stand-in for CuPy."""

import contextlib
import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gradvar
from gradvar._backend import library_gpus, runtimes
from networks import make_network

VALUES = np.random.default_rng(0).standard_normal((5, 7))


def like(real, **members):
    assert set(members) <= set(dir(real))
    return SimpleNamespace(**members)


class GpuArray:
    device = SimpleNamespace(id=0)

    def __init__(self, values):
        self.values, self.data = values, SimpleNamespace(ptr=values.ctypes.data)
        self.shape, self.strides, self.dtype = values.shape, values.strides, values.dtype


class Foreign:
    def __init__(self, values, **entries):
        self.values, self.__cuda_array_interface__ = values, values.__array_interface__ | entries


@pytest.fixture
def card(emulator, monkeypatch):
    """`stream` is CuPy's current one. `launches`, `waits` and `allocations` list those used."""
    real = pytest.importorskip("cupy")
    card = SimpleNamespace(stream=0, launches=[], waits=[], allocations=[])

    def stream_of(handle):
        return SimpleNamespace(ptr=handle, use=lambda: setattr(card, "stream", handle))

    def launch(source, name, grid, block, arguments, *, shared_mem, stream):
        (argument,) = arguments
        assert argument.size == 1
        card.launches.append(stream.ptr)
        emulator.launch(source, name, *grid, *block, shared_mem, argument.tobytes())

    def raw_module(*, code, options):
        source = code.split('"')[1]
        return SimpleNamespace(get_function=lambda name: functools.partial(launch, source, name))

    def alloc(size):
        card.allocations.append(card.stream)
        pointer, memory = emulator.allocate(0, size)
        return SimpleNamespace(ptr=pointer, memory=memory)

    runtime = like(
        real.cuda.runtime,
        getDeviceCount=lambda: 1,
        pointerGetAttributes=lambda pointer: SimpleNamespace(device=-2 if pointer == 8 else 0),
        memcpyDefault=4,
        memcpyAsync=lambda to, source, size, kind, stream: emulator.copy(0, 0, to, source, size),
        streamSynchronize=card.waits.append,
        cudaDevAttrMultiProcessorCount=16,
        deviceGetAttribute=lambda attribute, index: {(16, 0): 3}[attribute, index],
    )
    cuda = like(
        real.cuda,
        runtime=runtime,
        alloc=alloc,
        Device=contextlib.nullcontext,
        get_current_stream=lambda index=-1: stream_of(card.stream),
        Stream=SimpleNamespace(null=stream_of(0), from_external=real.cuda.Stream.from_external),
    )
    stand_in = like(
        real,
        cuda=cuda,
        RawModule=raw_module,
        ndarray=GpuArray,
        empty=lambda shape, dtype: GpuArray(np.empty(shape, dtype)),
    )
    launcher = runtimes.CupyRuntime()
    launcher._cupy = stand_in
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    monkeypatch.setitem(runtimes.RUNTIMES, "cupy", launcher)
    monkeypatch.setenv("GRADVAR_LAUNCHER", "cupy")
    yield card
    library_gpus.library_gpu.cache_clear()


def test_a_named_device_leaves_the_callers_stream_alone(card):
    card.stream, net = 70, make_network([9, 20, 1])
    result = gradvar.parity_variance(9, net, device="cuda")
    assert result.backend == "cuda:cupy"
    assert result == pytest.approx(gradvar.parity_variance(9, net, device="cpu"), rel=1e-11)
    assert (set(card.launches + card.waits + card.allocations), card.stream) == ({0}, 70)


def test_norms_go_to_the_current_stream_and_do_not_wait(card):
    card.stream = 70
    norms = gradvar.squared_norms(GpuArray(VALUES))
    np.testing.assert_allclose(norms.values, np.square(VALUES).sum(axis=1))
    assert (set(card.launches), card.waits) == ({70}, [])


def test_moments_never_go_back_to_the_stream_that_filled_them(card):
    card.stream = 70
    moments = gradvar.moments(GpuArray(VALUES))
    card.stream, card.launches[:], card.waits[:] = 80, [], []
    np.testing.assert_allclose(moments.variance.values, VALUES.var(axis=0, ddof=1))
    assert moments.snr == pytest.approx(gradvar.snr(VALUES))
    assert moments.state_dict()["count"] == len(VALUES)
    assert set(card.launches + card.waits) == {80}


def test_the_stream_of_a_cuda_array_interface_is_waited_for_and_not_kept(card):
    moments = gradvar.moments(Foreign(VALUES, stream=90))
    np.testing.assert_allclose(moments.mean, VALUES.mean(axis=0))
    assert card.waits[0] == 90
    assert set(card.launches + card.waits[1:]) == {0}


@pytest.mark.parametrize(
    "combine",
    [
        lambda ours, other: gradvar.per_sample.dense(other, ours).materialize(),
        lambda ours, other: gradvar.squared_norms([ours, other]),
        lambda ours, other: gradvar.per_sample.bias(ours).sum(Foreign(other.values[:, 0])),
    ],
    ids=["factors", "tree", "weights"],
)
def test_an_array_on_another_stream_is_waited_for(card, combine):
    card.stream = 70
    combine(GpuArray(VALUES), Foreign(VALUES))
    assert set(card.launches) == {70}
    assert 0 in card.waits


def test_slopes_on_another_stream_are_waited_for(card):
    card.stream, slopes = 70, np.ascontiguousarray(VALUES.T)
    found = gradvar.target_variance(GpuArray(VALUES), Foreign(slopes))
    assert found == pytest.approx(gradvar.target_variance(VALUES, slopes))
    assert set(card.launches) == {70}
    assert 0 in card.waits


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"mask": object()}, "masked array"),
        ({"typestr": VALUES.dtype.newbyteorder().str}, "byte order"),
        ({"data": (8, False)}, "its memory is on none"),
    ],
)
def test_an_interface_that_would_be_misread_is_refused(card, entries, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gradvar.squared_norms(Foreign(VALUES, **entries))
