"""The SNR of one batch. Older pickles look for SignalToNoise in this module."""

from typing import Any

from gradvar._core import Accumulator, SignalToNoise, Tree

# Noise taken as a difference of float32 totals is good to 1e-4 up to this plug-in SNR.
TRUSTED_PLUGIN = 30


def snr(grads: Any, *, scale: Any = None) -> SignalToNoise:
    """The debiased signal-to-noise ratio of one sample's gradient, with its interval.

    `grads` is an array (N, ...), a `PerSampleGradients`, or a tree of them, with N >= 2.
    With `scale`, a tree of arrays like the parameters, each gradient is first multiplied by that.
    """
    tree = Tree(grads, scale)
    if len(tree.first) < 2:
        raise ValueError(
            f"an SNR needs at least 2 samples, and grads has {len(tree.first)}; add more"
        )

    def measured(deviations: bool) -> SignalToNoise:
        accumulator = Accumulator.empty(tree.first._device(), tree.layout.parameters, deviations)
        accumulator.update(*tree.leaves.values())
        accumulator.require_finite(tree)
        return accumulator.finish()

    result = measured(deviations=False)
    return result if result.plugin <= TRUSTED_PLUGIN else measured(deviations=True)
