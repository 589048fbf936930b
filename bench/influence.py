"""How well influence predicts retraining, and what it costs on a large memory map."""

import copy
import functools
import tempfile
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import gradvar
from bench.harness import Run, relative_error, resident_megabytes

_QUERIES = 300
_losses = functools.partial(functional.cross_entropy, reduction="none")


def _trained(images: Any, labels: Any, steps: int) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        _losses(model(images), labels).mean().backward()
        optimizer.step()
    return model


def _margins(logits: Any, labels: Any) -> Any:
    """The log odds of the right class."""
    is_right = torch.arange(logits.shape[-1]) == labels[..., None]
    return (logits * is_right).sum(-1) - logits.masked_fill(is_right, -torch.inf).logsumexp(-1)


def _by_dattri(model: nn.Module, train: Any, queries: Any, size: int, ridge: float) -> Any:
    from dattri.algorithm.trak import TRAKAttributor
    from dattri.task import AttributionTask

    def margin(parameters: Any, pair: Any) -> Any:
        return _margins(torch.func.functional_call(model, parameters, pair[0]), pair[1])

    attributor = TRAKAttributor(
        AttributionTask(margin, copy.deepcopy(model), model.state_dict()),
        lambda *given: margin(*given).sigmoid(),
        {"proj_dim": size, "device": "cpu"},
        regularization=ridge,
    )
    loaders = [
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*each), 500)
        for each in (train, queries)
    ]
    attributor.cache(loaders[0])
    return attributor.attribute(loaders[1])


def _datamodeling(run: Run) -> None:
    """The linear datamodeling score (Park et al. 2023): for each query, the rank correlation of its
    margins after retraining on random halves with the sums of those halves' scores."""
    from scipy.stats import spearmanr
    from sklearn.datasets import load_digits

    order, digits = torch.randperm(1797), load_digits()
    data = torch.tensor(digits.data).float()[order] / 16, torch.tensor(digits.target)[order]
    queries, train = zip(*(each.tensor_split([_QUERIES]) for each in data), strict=True)
    steps, count, size = (3, 3, 16) if run.quick else (200, 40, 1024)
    halves = torch.stack([torch.randperm(len(train[1])) % 2 == 0 for _ in range(count)])
    retrained = (_trained(train[0][half], train[1][half], steps) for half in halves)
    margins = torch.stack([_margins(m(queries[0]), queries[1]).detach() for m in retrained])
    model = _trained(*train, steps)

    def score(scores: Any) -> float:
        pairs = zip((halves.double() @ scores.double()).T.detach(), margins.T, strict=True)
        return float(np.mean([spearmanr(*pair).statistic for pair in pairs]))

    def gradients() -> list[Any]:
        return [gradvar.torch.per_sample_gradients(model, _losses, *d) for d in (train, queries)]

    def by_sketches(size: int) -> Any:
        return gradvar.influence(*(gradvar.sketch(each, size) for each in gradients()))

    contenders = {
        "gradvar": lambda: by_sketches(size),
        "gradvar, a quarter the size": lambda: by_sketches(size // 4),
        "gradvar, plain dot": lambda: gradvar.gram(*gradients()),
    }
    for ridge in () if run.quick else (0, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 1):
        peer = functools.partial(_by_dattri, model, train, queries, size, ridge)
        contenders[f"dattri's TRAK, ridge {ridge:g}"] = peer
    title = "influence on the digits; the error is 1 - the datamodeling score"
    run.compare(title, contenders, lambda scores: 1 - score(scores), 2)
    run.goal("the digits", "datamodeling score", score(by_sketches(size)), "", least=0.5)


def _in_memory(train: Any, query: Any) -> Any:
    """The formula as it stands, in the dtype of the sketches."""
    fisher = train.T @ train / len(train)
    ridge = 0.3 * fisher.trace() / len(fisher) * np.eye(len(fisher), dtype=train.dtype)
    return train @ np.linalg.solve(fisher + ridge, query.T)


def _large_store(run: Run) -> None:
    count, size = (300, 16) if run.quick else (10**6, 1024)
    title, generator = f"influence of {count} sketches of {size}", np.random.default_rng(0)
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        train = np.lib.format.open_memmap(file.name, "w+", np.float32, (count, size))
        generator.standard_normal(dtype=np.float32, out=train)
        query = np.array(train[:16])
        exact = torch.from_numpy(_in_memory(train.astype(float), query))
        contenders = {
            "gradvar": lambda: gradvar.influence(train, query),
            "plain NumPy, float32": lambda: _in_memory(train, query),
        }
        run.compare(title, contenders, functools.partial(relative_error, exact=exact), 1)
        setup = f"import gradvar, numpy; train = numpy.load({file.name!r}, mmap_mode='r')"
        for name, queries in () if run.quick else (("16 queries", 16), ("itself", 0)):
            work = f"gradvar.influence(train, {'train[:16]' if queries else None})"
            before, peak = resident_megabytes(setup, work)
            beyond = peak - before - 8e-6 * count * max(queries, 1)
            run.goal(title, f"memory beyond the result, {name}", beyond, "MB", most=1000)


def main(run: Run) -> None:
    if not run.on_gpu:
        torch.manual_seed(0)
        _datamodeling(run)
        _large_store(run)
