"""The sweep against which the benchmarks set the noise scale."""

import numpy as np
import pytest

pytest.importorskip("sklearn")

from bench.critical_sweep import critical_size, sweep
from bench.critical_tasks import TASKS


def test_the_fit_recovers_a_known_curve():
    sizes = np.array([64, 512])
    assert critical_size(sizes, 7 * (1 + 50 / sizes)) == pytest.approx((50, 7), rel=0.01)


@pytest.mark.slow
def test_a_sweep_of_the_digits():
    sizes = np.array([512, 64])
    tuned = sweep(TASKS["Digits, Adam"]._replace(sizes=tuple(sizes.tolist())), 0.05)
    steps = [np.mean(each.steps) for each in tuned]
    assert steps[1] > 2 * steps[0]
    critical, fewest = critical_size(sizes, steps)
    assert fewest * (1 + critical / sizes) == pytest.approx(steps, rel=0.01)
