"""What the trainers' tests share: a diary of a run, and the float64 loop that judges it."""

import copy
import dataclasses
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from torch_checks import assert_report, preconditioned, stacked


class Diary:
    """By optimizer step, from 0: the weights before it, its micro-batches, its report, and what
    Adam would multiply its gradients by."""

    def __init__(self):
        self.weights, self.batches, self.reports = {}, defaultdict(list), {}
        self.scales = {}

    def note_batch(self, step, model, batch):
        weights = {name: _whole(tensor) for name, tensor in model.state_dict().items()}
        self.weights.setdefault(step, weights)
        self.batches[step].append(copy.deepcopy(batch))

    def note_scales(self, step, model, optimizer):
        optimizer = getattr(optimizer, "optimizer", optimizer)
        if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            ones = {name: 1 for name, p in model.named_parameters() if optimizer.state.get(p)}
            self.scales[step] = preconditioned(ones, model, optimizer)

    def note_report(self, step, callback):
        report = callback and callback.report
        if report is not None and not any(report is each for each in self.reports.values()):
            self.reports[step] = report

    def gradients(self, step, model, loss):
        """Of loss(model, one sample), for this rank's samples. `model` is a fresh one."""
        model.load_state_dict(self.weights[step])
        parameters = {n: p for n, p in model.double().named_parameters() if p.requires_grad}
        rows = []
        for batch in self.batches[step]:
            for n in range(len(tree_leaves(batch)[0])):
                sample = tree_map(lambda t, n=n: _widened(t[n : n + 1]), batch)
                rows.append(gradient_of(loss(model, sample), parameters))
        return stacked(parameters, rows)

    def check(self, steps, expected, variance=False, tolerance=1e-4, scaled=False):
        """Just these steps were measured, and `expected(step)` gives their gradients."""
        assert list(self.reports) == list(steps)
        for step, report in self.reports.items():
            gradients = expected(step)
            if scaled:
                gradients = {name: g * self.scales[step][name] for name, g in gradients.items()}
            if dist.is_initialized():
                ranks = gathered(gradients)
                gradients = {name: torch.cat([each[name] for each in ranks]) for name in gradients}
                norms = torch.cat(gathered(report.squared_norms))
                report = dataclasses.replace(report, squared_norms=norms)
            assert_report(report, gradients, variance, tolerance)


def gradient_of(loss, parameters):
    return torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor.clone()


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def gathered(value):
    """From each rank."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_unhooked(model):
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not any(p._backward_hooks for p in model.parameters())


def assert_events(folder, prefix, reports, parameter):
    """TensorBoard's file has each of the reports, which are given by their step in it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (file,) = Path(folder).rglob("events.out.tfevents.*")
    events = EventAccumulator(str(file)).Reload()
    for name in ("snr", "noise_scale", f"snr/{parameter}"):
        logged = [(each.step, each.value) for each in events.Scalars(f"{prefix}gradvar/{name}")]
        assert logged == [(s, pytest.approx(r.to_dict()[name])) for s, r in reports.items()]
    return events
