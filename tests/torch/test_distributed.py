"""The monitor on two ranks. rank_worker.py holds the cases."""

import json
import socket
import subprocess

import pytest


def test_two_ranks(python):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = [
        subprocess.Popen(python("rank_worker.py", port, rank), stdout=subprocess.PIPE)
        for rank in (0, 1)
    ]
    try:
        results = [json.loads(rank.communicate(timeout=180)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert results[0].pop("weights") == results[1].pop("weights")
    for result, norms in zip(results, ([1, 9], [25, 49, 81]), strict=True):
        assert result.pop("norms") == pytest.approx(norms)
        assert "no per-sample gradients for module.weight" in result.pop("refusal")
        assert "0.bias, 0.weight, 1.bias, 1.weight: BatchNorm in training" in result.pop("synced")
        cases = ("variances", "norms only", "zeroed", "one rank is empty", "moments")
        assert result == {name: pytest.approx([5, 5, 10]) for name in cases}
