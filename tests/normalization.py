"""gradvar_normalization_gradients, which Python has only inside the Monitor."""

import math

from gradvar._backend import Term, _native, describe
from gradvar._core import SCALE


def norm_gradients(inputs, grad_outputs, mean, inverse_deviation, axes, dtype, ids=None, samples=0):
    """The weight's and the bias's, as (N, entries). Without a mean there is no bias."""
    device, mask = describe(inputs, "inputs").device, sum(1 << axis for axis in axes)
    x, delta, centre, spread, ids = (
        None if each is None else describe(each, "an array").tensor
        for each in (inputs, grad_outputs, mean, inverse_deviation, ids)
    )
    term = Term(SCALE, x, delta, mask, sample_ids=ids, num_samples=samples).scaled(-2)
    shape = samples or x.shape[0], math.prod(x.shape[axis] for axis in axes)
    weight, bias = device.empty(shape, dtype), centre and device.empty(shape, dtype)
    _native.normalization_gradients(device, term, Term(SCALE, centre, spread), weight, bias)
    return [device.download(each) / -2 for each in (weight, bias) if each]
