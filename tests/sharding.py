"""Small runs that are cut into many shards, for the tests of executors and checkpoints."""

import gradvar
from gradvar.parity import _problem
from networks import make_network

SHARD_WORK = 17

# Each is cut into 8 shards or more.
RUNS = {
    "sweep": {"d": 14, "net": gradvar.MLP.random([14, 140, 1])},
    "closed form": {"d": 12, "net": make_network([12, 37, 1]), "loss": "logistic"},
    "layers": {"d": 12, "net": make_network([12, 9, 7, 1], "tanh"), "encoding": "sign"},
}


def cut_finely(monkeypatch):
    monkeypatch.setattr(_problem, "_CPU_SHARD_WORK", SHARD_WORK)


def everything(result):
    """Compares equal only where two results are the same to the bit."""
    return float(result), vars(result)


def watch_sweeps(monkeypatch, before=lambda shard: None):
    """A list that gains each shard that this process sweeps."""
    swept, sweep = [], _problem.Kernels.sweep

    def watched(self, shard, shards, report):
        before(shard)
        part = sweep(self, shard, shards, report)
        swept.append(shard)
        return part

    monkeypatch.setattr(_problem.Kernels, "sweep", watched)
    return swept


def torch_module(scale=1.0):
    """One that the native kernels cannot take, of a class that only cloudpickle can send."""
    import torch

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.head = torch.nn.Linear(6, 8), torch.nn.Linear(4, 1)

        def forward(self, x):
            return scale * self.head(torch.nn.functional.glu(self.inner(x)))

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Gated().double()
