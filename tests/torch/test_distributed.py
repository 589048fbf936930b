"""The monitor on several ranks. rank_worker.py and sharded_worker.py hold the cases."""

from pathlib import Path

import pytest

from ranks import results_of

HERE = Path(__file__).parent


@pytest.mark.slow
def test_sharded_models():
    passed = results_of(HERE / "sharded_worker.py")
    assert len(passed[0]) == 19
    assert passed == [passed[0]] * 4


def test_two_ranks():
    results = results_of(HERE / "rank_worker.py")
    assert results[0].pop("weights") == results[1].pop("weights")
    for result, norms in zip(results, ([1, 9], [25, 49, 81]), strict=True):
        assert result.pop("norms") == pytest.approx(norms)
        assert "no per-sample gradients for module.weight" in result.pop("refusal")
        assert "0.bias, 0.weight, 1.bias, 1.weight: BatchNorm in training" in result.pop("synced")
        cases = ("variances", "norms only", "zeroed", "one rank is empty", "moments")
        assert result == {name: pytest.approx([5, 5, 10]) for name in cases}
