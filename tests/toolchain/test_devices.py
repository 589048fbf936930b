"""Which GPU is used, and how its memory is, on the stand-ins of conftest.py."""

import copy
import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from test_cupy_stand_in import Foreign

import gradvar
from networks import make_network

VALUES = np.random.default_rng(0).standard_normal((5, 700))


def automatic():
    return gradvar.parity_variance(5)


def test_the_gpu_is_chosen_after_one_trial(card):
    assert automatic().backend == "cuda:cupy"
    first = len(card.launches)
    assert automatic() == pytest.approx(gradvar.parity_variance(5, device="cpu"))
    assert len(card.launches) == 2 * first - 1


@pytest.mark.parametrize("reason", ["no kernel image", "the driver refuses"])
def test_a_gpu_that_does_not_work_is_explained_once(card, reason):
    if reason == "no kernel image":
        card.fault = OSError(reason)
    else:
        card.driver.start_status = 803  # a driver that does not match the system's
    with pytest.warns(UserWarning, match=f"uses the CPU.*it was not built.*{reason}") as caught:
        backends = {automatic().backend[:3] for _ in range(3)}
    assert (backends, len(caught)) == ({"cpu"}, 1)


def test_a_machine_without_a_gpu_is_told_nothing(card):
    card.driver.start_status = 100
    with warnings.catch_warnings(action="error"):
        assert automatic().backend.startswith("cpu")


def test_a_process_on_the_second_gpu_never_starts_the_first(card):
    ours = card.array(VALUES, 1)
    for x in (ours, Foreign(ours)):
        assert gradvar.moments(x).snr == pytest.approx(gradvar.snr(VALUES))
    norms = gradvar.squared_norms(ours)
    np.testing.assert_allclose(norms.values, np.square(VALUES).sum(axis=1))
    with ThreadPoolExecutor() as pool:  # a new thread has no current GPU
        assert pool.submit(automatic).result().backend == "cuda:cupy"
    gradvar.parity_variance(5, make_network([5, 9, 1]), device="cuda")
    gc.collect()
    assert (set(card.gpus), [*card.driver.active], card.current()) == ({1}, [0, 1], None)


@pytest.mark.parametrize(("current", "other"), [(0, 1), (1, 0)])
def test_work_goes_to_its_arrays_and_leaves_the_current_gpu(card, current, other):
    with card.runtime.selected(current):
        norms = gradvar.squared_norms(card.array(VALUES, other))
        assert (set(card.gpus), norms.device.id, card.current()) == ({other}, other, current)
        card.fault = OSError("a fault")
        with pytest.raises(OSError, match="a fault"):
            gradvar.squared_norms(card.array(VALUES, other))
        card.fault, card.gpus[:] = None, []
        automatic()
        assert (set(card.gpus), card.current()) == ({current}, current)


@pytest.mark.parametrize("has_pools", [True, False])
def test_memory_comes_from_a_pool_where_the_card_has_those(card, has_pools):
    card.driver.has_pools = has_pools
    x = Foreign(card.array(VALUES))
    np.testing.assert_allclose(gradvar.moments(x).variance, VALUES.var(axis=0, ddof=1))
    gc.collect()
    assert (card.driver.live, card.driver.plain_allocations == 0) == (1, has_pools)
    assert card.driver.kept_bytes == has_pools * 2**27


def test_a_result_that_is_too_large(card):
    wide = Foreign(card.array(np.ones((2, 2**14))))
    with pytest.raises(MemoryError, match="cuda:0 has no room"):
        gradvar.per_sample.dense(wide, wide).materialize()
    assert card.current() is None


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("second", [0, 1])
def test_moments_are_copied_and_merged_without_the_host(card, clone, second):
    original = gradvar.moments(card.array(VALUES))
    merged = clone(original)
    merged.merge(gradvar.moments(card.array(2 * VALUES, second)))
    merged.update(card.array(3 * VALUES, second))
    expected = np.concatenate([VALUES, 2 * VALUES, 3 * VALUES]).var(axis=0, ddof=1)
    np.testing.assert_allclose(merged.variance.values, expected)
    np.testing.assert_allclose(original.variance.values, VALUES.var(axis=0, ddof=1))
    assert (card.driver.host_copies, card.driver.peer_copies) == (0, 6 * second)


def test_names_and_properties(card):
    assert (card.runtime.device_name(1), card.runtime.properties(1)) == ("second", (3, 86))
