"""The monitor on several ranks. rank_worker.py and sharded_worker.py hold the cases."""

import json
import subprocess

import pytest


@pytest.fixture
def ranks(python, tmp_path, monkeypatch):
    """What a script prints on each of so many ranks."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    started = []

    def run(script, count):
        commands = [python(script, (tmp_path / "store").as_uri(), rank) for rank in range(count)]
        started.extend(subprocess.Popen(each, stdout=subprocess.PIPE) for each in commands)
        return [json.loads(each.communicate(timeout=300)[0]) for each in started]

    yield run
    for each in started:
        each.kill()


def test_sharded_models(ranks):
    passed = ranks("sharded_worker.py", 4)
    assert len(passed[0]) == 14
    assert passed == [passed[0]] * 4


def test_two_ranks(ranks):
    results = ranks("rank_worker.py", 2)
    assert results[0].pop("weights") == results[1].pop("weights")
    for result, norms in zip(results, ([1, 9], [25, 49, 81]), strict=True):
        assert result.pop("norms") == pytest.approx(norms)
        assert "no per-sample gradients for module.weight" in result.pop("refusal")
        assert "0.bias, 0.weight, 1.bias, 1.weight: BatchNorm in training" in result.pop("synced")
        cases = ("variances", "norms only", "zeroed", "one rank is empty", "moments")
        assert result == {name: pytest.approx([5, 5, 10]) for name in cases}
