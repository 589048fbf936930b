"""Inputs that are easy to get wrong, or that come by an unusual way."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import gradvar

VALUES = np.random.default_rng(0).normal(size=(6, 4))


class Producer:
    """An array of a library that gradvar does not know."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__


class Versioned(Producer):
    def __dlpack__(self, **_):
        return self.array.__dlpack__(max_version=(1, 0))


class Negotiating(Producer):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Old(Producer):
    def __dlpack__(self, stream=None):
        return self.array.copy().__dlpack__()


@pytest.mark.parametrize("kind", [Versioned, Negotiating, Old])
def test_a_read_only_array_through_dlpack(kind):
    if kind is not Old:
        pytest.importorskip("numpy", "2.1")  # the first with versioned capsules
    array = VALUES[::2, 1:]
    array.flags.writeable = False
    np.testing.assert_allclose(gradvar.squared_norms(kind(array)), np.square(array).sum(axis=1))


SAMPLES = np.random.default_rng(0).normal(size=(32, 3, 5))


@pytest.mark.parametrize(
    "function",
    [
        gradvar.snr,
        gradvar.moments,
        gradvar.squared_norms,
        gradvar.gram,
        lambda grads: gradvar.gram(SAMPLES, grads),
        lambda grads: gradvar.alignment(SAMPLES, grads),
        lambda grads: gradvar.dot(grads, SAMPLES[0]),
        lambda grads: gradvar.weighted_sum(grads, np.ones(3)),
        lambda grads: gradvar.clipped_sum(grads, 1),
        lambda grads: gradvar.target_variance(grads, np.ones((2, 3))),
    ],
)
def test_a_list_of_samples_or_batches_is_refused(function):
    for count, grads in [
        (32, list(SAMPLES)),
        (6, tuple(VALUES)),
        (4, np.split(SAMPLES, 4)),
        (2, np.split(SAMPLES, [20])),
        (32, [{"w": each, "b": each[:, 0]} for each in SAMPLES]),
        (32, [(each, each[:, 0], None) for each in SAMPLES]),
        (32, {"w": list(SAMPLES), "b": list(SAMPLES[..., 0])}),
        (4, [gradvar.per_sample.dense(each, each) for each in np.split(SAMPLES, 4)]),
    ]:
        readings = f"{count} like entries.*samples, stack.*batches, concatenate.*parameters, use a"
        with pytest.raises(ValueError, match=readings):
            function(grads)


def test_lists_that_have_one_reading():
    first, second, third = SAMPLES.swapaxes(0, 1)
    for grads in (
        SAMPLES.tolist(),
        [SAMPLES],
        dict(enumerate([first, second, third])),
        [first, second, third[:, :2], third[:, 2:]],
        {"layers": [first, second], "head": third},
        {"a": [first, second], "b": list(third.T)},
    ):
        assert gradvar.snr(grads) == pytest.approx(gradvar.snr(SAMPLES))


def test_a_stored_accumulator_of_like_parameters_goes_on():
    columns = list(SAMPLES.reshape(32, 15).T)
    state = gradvar.moments(SAMPLES).state_dict()
    layout = "list", (), tuple((key, ("leaf", (), ())) for key in range(15))
    state["layout"] = np.frombuffer(repr(layout).encode(), np.uint8)
    moments = pickle.loads(pickle.dumps(gradvar.Moments.from_state_dict(state)))
    with pytest.raises(ValueError, match="a dict where the earlier samples had a list"):
        moments.update(dict(enumerate(columns)))  # in which 10 comes before 2
    moments.update(columns)
    assert moments.count == 64
    np.testing.assert_allclose(moments.mean, SAMPLES.mean(0).ravel())


def test_no_array_is_held_after_a_call():
    array, moments = VALUES.copy(), gradvar.Moments()
    alive = weakref.ref(array)
    gc.disable()
    try:
        moments.update({"a": array})
        del array
        assert alive() is None
    finally:
        gc.enable()
