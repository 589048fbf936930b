"""The CuPy launcher and the choice of streams, on the stand-ins of conftest.py."""

import numpy as np
import pytest

import gradvar
from networks import make_network

VALUES = np.random.default_rng(0).standard_normal((5, 7))


class Foreign:
    """An array that has the CUDA array interface alone, as Numba's do."""

    def __init__(self, array, **entries):
        self.array = array
        self.__cuda_array_interface__ = array.values.__array_interface__ | entries


def test_a_named_device_leaves_the_callers_stream_alone(card):
    card.stream, net = 70, make_network([9, 20, 1])
    result = gradvar.parity_variance(9, net, device="cuda")
    assert result.backend == "cuda:cupy"
    assert result == pytest.approx(gradvar.parity_variance(9, net, device="cpu"), rel=1e-11)
    assert (set(card.launches + card.driver.waits), card.stream) == ({0}, 70)


def test_norms_go_to_the_current_stream_and_do_not_wait(card):
    card.stream = 70
    norms = gradvar.squared_norms(card.array(VALUES))
    np.testing.assert_allclose(norms.values, np.square(VALUES).sum(axis=1))
    assert (set(card.launches), card.driver.waits) == ({70}, [])


def test_moments_never_go_back_to_the_stream_that_filled_them(card):
    card.stream = 70
    moments = gradvar.moments(card.array(VALUES))
    card.stream, card.launches[:], card.driver.wait_count = 80, [], 0
    np.testing.assert_allclose(moments.variance.values, VALUES.var(axis=0, ddof=1))
    assert moments.snr == pytest.approx(gradvar.snr(VALUES))
    assert moments.state_dict()["count"] == len(VALUES)
    assert set(card.launches + card.driver.waits) == {80}


def test_the_stream_of_a_cuda_array_interface_is_waited_for_and_not_kept(card):
    moments = gradvar.moments(Foreign(card.array(VALUES), stream=90))
    np.testing.assert_allclose(moments.mean, VALUES.mean(axis=0))
    assert card.driver.waits[0] == 90
    assert set(card.launches + card.driver.waits[1:]) == {0}


@pytest.mark.parametrize(
    "combine",
    [
        lambda ours, other: gradvar.per_sample.dense(other, ours).materialize(),
        lambda ours, other: gradvar.squared_norms({"a": ours, "b": other}),
        lambda ours, other: gradvar.per_sample.bias(ours).sum(Foreign(other.array, shape=(5,))),
    ],
    ids=["factors", "tree", "weights"],
)
def test_an_array_on_another_stream_is_waited_for(card, combine):
    card.stream = 70
    combine(card.array(VALUES), Foreign(card.array(VALUES)))
    assert set(card.launches) == {70}
    assert 0 in card.driver.waits


def test_slopes_on_another_stream_are_waited_for(card):
    card.stream, slopes = 70, np.ascontiguousarray(VALUES.T)
    found = gradvar.target_variance(card.array(VALUES), Foreign(card.array(slopes)))
    assert found == pytest.approx(gradvar.target_variance(VALUES, slopes))
    assert set(card.launches) == {70}
    assert 0 in card.driver.waits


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
        gradvar.squared_norms(Foreign(card.array(VALUES), **entries))


def test_a_kernel_with_much_shared_memory_asks_for_it(card, emulator):
    x = np.random.default_rng(0).standard_normal((2, 40, 8)).astype(np.float16)
    found = gradvar.per_sample.dense(card.array(x), card.array(x)).materialize()
    assert emulator.launched[-1] == "product_matrix_tensor"
    np.testing.assert_allclose(found.values, x.mT.astype(float) @ x, atol=1e-4)
