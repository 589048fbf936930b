"""Arrays past 2^31 elements, and running out of memory. The largest takes 9 GB."""

import contextlib

import numpy as np
import pytest
from gpu_libraries import CALLS, VALUES, Cupy, Jax, Numba, Torch, check

import gradvar
from backends import GPUS, only
from gradvar import per_sample

pytestmark = only(GPUS)

ELEMENTS = 2**31 + 2**22


@pytest.fixture
def torch(backend):
    module = pytest.importorskip("torch")
    yield module
    module.cuda.empty_cache()  # other test processes share the card


def small_integers(torch, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-9, 10, shape, generator=generator).to("cuda", torch.float32)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("samples", [2**9, 2**21])
def test_an_input_past_2_to_the_31(torch, samples, transposed):
    a, b = small_integers(torch, samples).half(), small_integers(torch, ELEMENTS // samples).half()
    x = (b[:, None] * a).T if transposed else a[:, None] * b
    a, b, moments = a.double(), b.double(), gradvar.moments(x)
    assert torch.equal(gradvar.squared_norms(x), a**2 * (b**2).sum())
    torch.testing.assert_close(moments.mean, a.mean() * b, rtol=0, atol=1e-12)
    torch.testing.assert_close(moments.variance, a.var() * b**2, rtol=1e-12, atol=0)


@pytest.mark.parametrize("positions", [1, 2])
def test_a_result_past_2_to_the_31(torch, positions):
    x = small_integers(torch, ELEMENTS >> 20, positions, 1024)
    formed = per_sample.dense(x, x).materialize()
    for part, factor in zip(formed.split(64), x.split(64), strict=True):
        assert torch.equal(part, factor.mT @ factor)


@pytest.mark.parametrize("length", [2**8, 2**22])
def test_a_transform_past_2_to_the_31(torch, length):
    a, b = small_integers(torch, ELEMENTS // length), small_integers(torch, length)
    x, transformed = a[:, None] * b, gradvar.fwht(b.cpu()).cuda()
    gradvar.fwht(x, out=x)
    for part, factors in zip(x.chunk(16), a.chunk(16), strict=True):
        assert torch.equal(part, factors[:, None] * transformed)


@pytest.mark.parametrize("far_axis", [0, 1, 2])
def test_a_small_view_of_a_large_array(torch, far_axis):
    values, strides = VALUES[:3, :, :4], [64, 16, 1]
    strides[far_axis] = ELEMENTS // (values.shape[far_axis] - 1)
    memory = torch.empty(ELEMENTS + 256, dtype=torch.float16, device="cuda")
    view = memory.as_strided(values.shape, strides).copy_(torch.from_numpy(values))
    for name in CALLS:
        check(Torch(), name, view, values)


@pytest.mark.parametrize("kind", [Torch, Cupy, Jax, Numba])
def test_a_result_larger_than_the_card_leaves_it_usable(backend, kind):
    library = kind()
    wide = library.put(np.ones((2, 2**20)))
    with pytest.raises(library.out_of_memory):
        per_sample.dense(wide, wide).materialize()
    with pytest.raises(library.out_of_memory):
        gradvar.moments(per_sample.dense(wide, wide))
    for name in CALLS:
        check(library, name, library.put(VALUES))


@contextlib.contextmanager
def room_for(library, size):
    """Caps the library's allocator at what it holds now, and `size` more bytes."""
    if isinstance(library, Torch):
        cuda = library.module.cuda
        cuda.empty_cache()
        cap, lifted = cuda.set_per_process_memory_fraction, 1.0
        cap((cuda.memory_reserved() + size) / cuda.mem_get_info()[1])
    else:
        pool = library.module.get_default_memory_pool()
        pool.free_all_blocks()
        cap, lifted = pool.set_limit, 0
        cap(pool.total_bytes() + size)
    try:
        yield
    finally:
        cap(lifted)


@pytest.mark.parametrize("kind", [Torch, Cupy])
def test_an_update_that_runs_out_of_memory_changes_nothing(backend, kind):
    """With more and more room, it fails at one allocation after another, and at last goes on."""
    library, values = kind(), np.random.default_rng(1).integers(-8, 9, (3, 2, 2048)) / 4
    x = library.put(values)
    gradients = per_sample.dense(x, x)
    moments, failures = gradvar.moments(gradients), 0
    while moments.count == 3:
        try:
            with room_for(library, failures * 2**24):
                moments.update(gradients)
        except library.out_of_memory:
            failures += 1
    assert (failures > 1, moments.count) == (True, 6)
    expected = np.tile(values.mT @ values, (2, 1, 1)).var(axis=0, ddof=1)
    np.testing.assert_allclose(library.get(moments.variance), expected, atol=1e-12)
