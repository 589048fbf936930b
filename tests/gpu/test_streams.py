"""Work on side streams, with no synchronisation by the caller.

An input gets its values only after a long delay on its stream, so work that is not ordered after
that reads wrong ones. Each test runs its calls once beforehand, because loading a kernel or growing
a memory pool can wait for the whole GPU and hide the fault.
"""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_libraries import CALLS, VALUES, Cupy, Jax, Numba, Torch, check

import gradvar
from backends import GPUS, only

pytestmark = only(GPUS)
with_streams = pytest.mark.parametrize("kind", [Torch, Cupy])


def late(library, warm_up):
    """VALUES, once the current stream has sat out a delay."""
    x = library.put(4 * VALUES)
    x *= 0.5
    warm_up(x)
    library.delay()
    x *= 0.5
    return x


@with_streams
@pytest.mark.parametrize("name", CALLS)
def test_a_call_follows_the_current_stream(backend, kind, name):
    library, (call, expected) = kind(), CALLS[name]
    with library.side_stream():
        result = call(late(library, call))
        assert library.is_busy() == (name != "variance")  # which checks the values, and so waits
        np.testing.assert_allclose(library.get(result), expected(VALUES), rtol=1e-6)


@with_streams
def test_moments_outlive_the_stream_that_filled_them(backend, kind):
    library = kind()
    with library.side_stream():
        moments = gradvar.moments(late(library, gradvar.moments))
    gc.collect()  # CuPy's stream is destroyed by now
    with library.side_stream():
        moments.update(late(library, gradvar.moments))
    expected = np.concatenate([VALUES, VALUES]).var(axis=0, ddof=1)
    np.testing.assert_allclose(library.get(moments.variance), expected)


@pytest.mark.parametrize(("first", "second"), [(Torch, Cupy), (Cupy, Torch)])
def test_factors_of_two_libraries_on_two_streams(backend, first, second):
    producer, consumer = first(), second()
    with producer.side_stream(), consumer.side_stream():
        delta = consumer.put(VALUES)

        def call(x):
            return consumer.get(gradvar.per_sample.dense(x, delta).materialize())

        np.testing.assert_array_equal(call(late(producer, call)), VALUES.mT @ VALUES)


def test_the_stream_that_a_cuda_array_interface_names(backend):
    cupy, numba = Cupy(), Numba()

    def call(x):
        return numba.get(gradvar.squared_norms(numba.module.as_cuda_array(x, sync=False)))

    with cupy.side_stream():
        np.testing.assert_array_equal(call(late(cupy, call)), CALLS["norms"][1](VALUES))


def test_a_jax_array_that_is_still_being_computed(backend):
    library = Jax()
    jax = library.module

    @jax.jit
    def slowly(x, matrix):
        power = jax.lax.fori_loop(0, 100, lambda _, product: product @ matrix, matrix)
        return x * power[0, 0]

    identity = library.put(np.eye(4096))
    for factor in (2, 1):
        check(library, "norms", slowly(library.put(factor * VALUES), identity), factor * VALUES)


def test_a_stream_chosen_with_use_stays_current(backend):
    cuda = Cupy().module.cuda
    stream = cuda.Stream(non_blocking=True).use()
    try:
        gradvar.parity_variance(10, device="cuda")
        assert cuda.get_current_stream() == stream
    finally:
        cuda.Stream.null.use()


@with_streams
def test_threads_with_a_stream_each(backend, kind):
    library = kind()

    def work(factor):
        with library.side_stream():
            for name in [*CALLS] * 3:
                check(library, name, library.put(factor * VALUES), factor * VALUES)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 2, 4, 8]))
