"""One-call statistics of per-sample gradients."""

from typing import Any

from gradvar import _native
from gradvar.statistics._moments import Moments
from gradvar.statistics._snr import SignalToNoise
from gradvar.statistics._state import State
from gradvar.statistics._trees import Tree

# Noise taken as a difference of float32 totals is good to 1e-4 up to this plug-in SNR.
TRUSTED_PLUGIN = 30


def squared_norms(grads: Any) -> Any:
    """Each sample's squared norm over the whole tree: (N,), in float64."""
    tree = Tree(grads)
    device, result = tree.first._result(tree.first.shape[:1], "float64")
    for index, leaf in enumerate(tree.leaves.values()):
        _native.squared_norms(device, leaf._terms, index > 0, result.tensor)
    return result.finish()


def moments(grads: Any) -> Moments:
    """A new `Moments` that holds this batch."""
    accumulator = Moments()
    accumulator.update(grads)
    return accumulator


def snr(grads: Any) -> SignalToNoise:
    """The debiased signal-to-noise ratio of one sample's gradient, with its interval.

    `grads` is an array (N, ...), a `PerSampleGradients`, or a tree of them, with N >= 2.
    """
    tree = Tree(grads)
    if len(tree.first) < 2:
        raise ValueError(
            f"an SNR needs at least 2 samples, and grads has {len(tree.first)}; add more"
        )

    def measured(deviations: bool) -> SignalToNoise:
        return (
            State.empty(tree.first._device(), tree.layout.parameters, deviations).filled(tree).snr()
        )

    result = measured(deviations=False)
    return result if result.plugin <= TRUSTED_PLUGIN else measured(deviations=True)
