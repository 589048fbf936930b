"""The SNR of the first network's last weights, by plain sampling and by the pooled estimate."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import gradvar
from gradvar._core import Progress, part_of
from gradvar.experiments._lines.model import RATE, Scorer, combiner, hinge, tuples
from gradvar.experiments._lines.pooled import mean_gradient
from gradvar.experiments._networks import stepper
from gradvar.experiments._random import stream
from gradvar.experiments._record import Record, snr_metrics
from gradvar.experiments._settings import Lines

# Each block of images gives one independent pooled estimate, and their spread gives the interval.
_FEWEST_BLOCKS = 16
_LARGEST_BLOCK = 65_536  # bounds the memory
_STUDENT_95 = 2.131  # for 15 degrees of freedom, which is on the safe side for more blocks
_IMAGES_AT_ONCE = 2000

_PRETRAINING_STEPS, _PRETRAINING_BATCH = 150, 100


def pooled_metrics(estimates: NDArray[np.float64], noise: float) -> dict[str, float]:
    """The SNR and its 95% interval, from independent estimates (blocks, width) of the mean.

    `noise` is that of one tuple's gradient. It comes from thousands of tuples, so it counts as
    exact, and the interval is the jackknife's for the signal.
    """
    blocks = len(estimates)
    signal = gradvar.snr(estimates).signal
    without_one = [gradvar.snr(np.delete(estimates, block, 0)).signal for block in range(blocks)]
    margin = _STUDENT_95 * math.sqrt((blocks - 1) * np.var(without_one))
    return {
        "snr": signal / noise,
        "snr_low": (signal - margin) / noise,
        "snr_high": (signal + margin) / noise,
    }


@torch.no_grad()
def _block(first: Scorer, images: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    features, labels = [], []
    for start in range(0, images, _IMAGES_AT_ONCE):
        pictures, signs = tuples(min(_IMAGES_AT_ONCE, images - start), 1, rng)
        features.append(first.features(pictures[:, 0]))
        labels.append(signs[:, 0])
    return torch.cat(features).double(), torch.cat(labels).double()


def _per_sample(features: Tensor, scores: Tensor, losses: Tensor) -> gradvar.PerSampleGradients:
    (slopes,) = torch.autograd.grad(losses.sum(), scores)
    return gradvar.per_sample.dense(features, slopes)


def measure(
    first: Scorer, sizes: Sequence[int], images: int, seed: int, report: Progress
) -> tuple[dict[str, float], dict[int, dict[str, float]]]:
    """The metrics of one image's own loss, and those of the end-to-end loss for each k.

    Every estimate sees the same images, since scoring them is nearly all of the work.
    """
    last = first.last.double()
    seconds = {k: combiner(seed, k).double() for k in sizes}
    own, sampled = gradvar.Moments(), {k: gradvar.Moments() for k in sizes}
    pooled: dict[int, list[Tensor]] = {k: [] for k in sizes}
    blocks = max(_FEWEST_BLOCKS, math.ceil(images / _LARGEST_BLOCK))
    rng = stream(seed, "snr")
    for block in range(blocks):
        features, labels = _block(first, images // blocks, rng)
        scores = last(features)
        own.update(_per_sample(features, scores, hinge(scores[:, 0], labels)))
        for k, second in seconds.items():
            count = len(labels) // k
            inputs = features[: count * k].reshape(count, k, -1)
            signs = labels[: count * k].reshape(count, k)
            scores = last(inputs)
            losses = hinge(second(scores[..., 0])[:, 0], signs.prod(1))
            sampled[k].update(_per_sample(inputs, scores, losses))
            pooled[k].append(mean_gradient(last, second, inputs, signs))
        report((block + 1) / blocks)

    end_to_end = {}
    for k, moments in sampled.items():
        snr = moments.snr
        end_to_end[k] = {
            **pooled_metrics(torch.stack(pooled[k]).numpy(), snr.noise),
            **snr_metrics(snr, "sampled_snr"),
            "plugin_snr": snr.plugin,
            "plugin_floor": 1 / snr.count,
        }
    return snr_metrics(own.snr), end_to_end


def at_initialisation(settings: Lines, report: Progress) -> Record:
    first = Scorer(settings.seed)
    own, end_to_end = measure(first, settings.sizes, settings.images, settings.seed, report)
    record = Record()
    for k, metrics in end_to_end.items():
        record.summary |= {("decomposition", k, name): value for name, value in own.items()}
        record.summary |= {("end_to_end", k, name): value for name, value in metrics.items()}
    return record


def after_pretraining(settings: Lines, report: Progress) -> Record:
    """The check of the pooled estimate: scores that know their labels let sampling resolve too."""
    first, rng = Scorer(settings.seed), stream(settings.seed, "pretraining")

    def batch_loss() -> Tensor:
        images, labels = tuples(_PRETRAINING_BATCH, 1, rng)
        return hinge(first(images), labels).mean()

    stepper(torch.optim.Adam(first.parameters(), RATE), batch_loss)(_PRETRAINING_STEPS)
    _, end_to_end = measure(
        first, settings.sizes, settings.check_images, settings.seed, part_of(report, 0.1, 0.9)
    )
    return Record(
        {
            ("pretrained", k, name): value
            for k, metrics in end_to_end.items()
            for name, value in metrics.items()
        }
    )
