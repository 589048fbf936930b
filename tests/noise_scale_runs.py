"""Monitors that are fed given per-sample gradients."""

import torch
from torch import nn

from gradvar.torch import Monitor

COUNT = 32


def fed(monitor, layer, batches):
    """The rows of each batch are its samples' gradients."""
    reports = []
    for rows in batches:
        layer(rows).mean().backward()
        reports.append(monitor.step())
    return reports


def gradients(snr, rank, steps, count=COUNT):
    """The noise has a trace of 1."""
    return (snr**0.5 + torch.randn(steps, count, rank)) / rank**0.5


def monitored(batches, state=None, width=None, **options):
    layer = nn.Linear(width or batches[0].shape[-1], 1, bias=False)
    with Monitor(layer, **options) as monitor:
        if state:
            monitor.load_state_dict(state)
        return monitor, fed(monitor, layer, batches)
