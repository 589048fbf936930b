"""RMSNorm with the autograd node that it has on CUDA, whose kernels are given here for the CPU."""

import torch
from torch import nn

from torch_checks import Model, check_model, perturbed


def forward(x, shape, weight, eps):
    scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * scale * weight, scale


def backward(gradient, x, shape, scale, weight, wanted):
    normalised, weighted = x * scale, gradient * weight
    along = (weighted * normalised).mean(-1, keepdim=True)
    return (weighted - normalised * along) * scale, (gradient * normalised).flatten(0, -2).sum(0)


library = torch.library.Library("aten", "IMPL")
library.impl("_fused_rms_norm", forward, "CPU")
library.impl("_fused_rms_norm_backward", backward, "CPU")


def normalise(self, x):
    result = torch._fused_rms_norm(self.a(x), [5], self.weight, 1e-5)[0]
    assert not torch.is_grad_enabled() or result.grad_fn.name() == "FusedRmsNormBackward0"
    return result


model = Model(normalise, a=nn.Linear(3, 5), weight=nn.Parameter(torch.ones(5)))
check_model(perturbed(model), torch.randn(6, 4, 3))
