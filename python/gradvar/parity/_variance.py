"""`parity_variance`: check the arguments, and choose a method and a device."""

import os
import sys
from typing import Any

from gradvar._backend.devices import CPU, Cpu, best_device, named_device
from gradvar._checks import one_of, whole_number
from gradvar._progress import progress_bar
from gradvar.parity import _exact, _sampled, _shards
from gradvar.parity._checkpoint import checkpoint_path
from gradvar.parity._executors import check_executor
from gradvar.parity._jobs import ClosedFormJob, SweepJob
from gradvar.parity._ledger import Job
from gradvar.parity._network import MLP, snapshot
from gradvar.parity._problem import ENCODINGS, LOSSES, Evaluator, Kernels, Problem, Shape
from gradvar.parity._result import ParityVariance

METHODS = ("auto", "exact", "sampled")


def parity_variance(
    d: int,
    net: Any = None,
    *,
    loss: str = "hinge",
    encoding: str = "binary",
    method: str = "auto",
    samples: int | None = None,
    seed: int = 0,
    device: str | None = None,
    executor: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> ParityVariance:
    """The variance of the gradient over all 2^d parities: E_v |grad F_v - E_v' grad F_v'|^2.

    F_v is the network's mean loss on uniform x with the labels (-1)^<x, v>.

    Args:
        d: the number of input bits.
        net: an MLP, or a torch.nn.Module that maps (N, d) to one score each. None stands for
            `MLP.random([d, 10 * d, 1], seed=seed)`.
        loss: "hinge", "square" or "logistic".
        encoding: "binary" feeds the network 0 and 1; "sign" feeds it 1 - 2 * bit.
        method: "exact", "sampled", or "auto", which is exact up to a fixed amount of work that
            includes the default network at d = 30.
        samples: how many points a sampled run draws. None draws until the relative error is 0.1%,
            or a few seconds' work is spent.
        seed: for the default network and the sampled points.
        device: "cpu", "cuda" or like "cuda:1". None is where `net` lives, and with no `net` a GPU
            if one works. With an executor it is each worker's, and None is its GPU if one works.
        executor: a concurrent.futures.Executor or a Dask client, for the shards of an exact run.
        checkpoint: a file that keeps the finished shards of an exact run; a rerun resumes from it.
        progress: None shows a bar on a terminal once the work has lasted a second.

    Returns:
        A float that also has `bound`, `log2`, `method`, `relative_error` and `backend`.
    """
    d = whole_number(d, "d", 1)
    one_of(loss, "loss", LOSSES)
    one_of(encoding, "encoding", ENCODINGS)
    one_of(method, "method", METHODS)
    seed = whole_number(seed, "seed", 0)
    if samples is not None:
        samples = whole_number(samples, "samples", 2, _sampled.MAX_SAMPLES)
        if method == "exact":
            raise ValueError("samples has no use with method='exact'; drop one of them")
    if executor is not None:
        check_executor(executor)
    path = None if checkpoint is None else checkpoint_path(checkpoint)

    # With an executor, this machine need not have the device.
    where = None if device is None or executor is not None else named_device(device)
    kernels: Evaluator | None = None
    if (torch := sys.modules.get("torch")) and isinstance(net, torch.nn.Module):
        from gradvar.torch._parity import ModuleKernels, as_mlp

        if mlp := as_mlp(net):
            net = mlp
        else:
            kernels = ModuleKernels(net, d, loss, encoding, where)
    if kernels:
        values, shape = None, kernels.shape
    elif net is None:
        values, shape = None, Shape((d, 10 * d, 1), "relu", loss)
        if executor is None:
            where = where or (CPU if shape.has_closed_form else best_device())
    elif isinstance(net, MLP):
        values, home = snapshot(net)
        shape, where = Shape(tuple(values.widths), values.activation, loss), where or home
        if shape.d != d:
            raise ValueError(f"d is {d}, but net takes {shape.d} inputs; make them agree")
    else:
        raise TypeError(
            f"net must be a gradvar.MLP, a torch.nn.Module or None, not {type(net).__name__}"
        )

    name = None if device is None else str(device)
    on_cpu = isinstance(where, Cpu) if executor is None else name in (None, "cpu")
    closed_form = shape.has_closed_form and on_cpu
    affordable = _exact.log2_work(shape, closed_form) <= _exact.AUTO_WORK
    exact = method == "exact" or (method == "auto" and affordable)
    if exact:
        _exact.check_limit(shape, closed_form)
    elif executor is not None or path:
        argument = "checkpoint" if executor is None else "executor"
        raise ValueError(
            f"{argument} serves exact runs, and method={method!r} samples at d={d}; "
            f"use method='exact', or drop {argument}"
        )

    if kernels is None:
        values = values or snapshot(MLP.random(shape.widths, seed))[0]
    with progress_bar(progress, f"parity d={d}") as report:
        if not exact:
            if values:
                kernels = Kernels(Problem(values, loss, encoding), where or CPU)
            assert kernels
            return _sampled.sampled_variance(kernels, samples, seed, report)
        job: Job
        if values and closed_form:
            job = ClosedFormJob.of(Problem(values, loss, encoding))
        else:
            job = SweepJob.of(values or net, shape, encoding)
        if executor is None:
            return _exact.exact_result(_shards.sum_here(job, where, path, report))
        return _exact.exact_result(_shards.sum_on(executor, job, name, path, report))
