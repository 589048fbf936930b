"""The two networks of `lines`, and their training."""

import numpy as np
import torch
from torch import Tensor, nn

from gradvar._core import Progress
from gradvar.experiments._data import IMAGE_SIDE, line_images
from gradvar.experiments._networks import dense_layers, initialised, stepper
from gradvar.experiments._random import stream
from gradvar.experiments._record import Record
from gradvar.experiments._schedule import even_stops, learning_curve
from gradvar.experiments._settings import Lines

RATE = 0.001
_IMAGES_IN_CACHE = 100  # on a CPU, a larger batch costs up to 1.7 times as much per image


class Scorer(nn.Module):
    """The first network, which gives each image a score."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.last = nn.Linear(100, 1)
        layers = initialised(
            stream(seed, "scorer"),
            *(nn.Conv2d(1, 16, 5, padding=2), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 16, 5, padding=2), nn.MaxPool2d(2)),
            nn.Flatten(),
            *dense_layers(16 * (IMAGE_SIDE // 4) ** 2, 50, 100),
            *(nn.ReLU(), self.last),
        )
        self.body = layers[:-1]

    def features(self, images: Tensor) -> Tensor:
        """The last layer's inputs (..., 100), for images (..., 28, 28)."""
        # Channels-last strides, which every layer then keeps, halve the time of a step.
        flat = images.reshape(-1, IMAGE_SIDE, IMAGE_SIDE, 1).permute(0, 3, 1, 2)
        features = torch.cat([self.body(part) for part in torch.split(flat, _IMAGES_IN_CACHE)])
        return features.reshape(*images.shape[:-2], -1)

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.last(self.features(images))
        return scores[..., 0]


def combiner(seed: int, k: int) -> nn.Sequential:
    """The second network, from k scores to one."""
    return initialised(stream(seed, f"combiner {k}"), nn.Sigmoid(), *dense_layers(k, 100, 1))


def hinge(outputs: Tensor, labels: Tensor) -> Tensor:
    return torch.relu(1 - outputs * labels)


def tuples(count: int, k: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    images, labels = line_images(count, k, seed=rng)
    return torch.from_numpy(images), torch.from_numpy(labels)


def train(settings: Lines, arm: str, k: int, report: Progress) -> Record:
    """Both arms start from the same weights and see the same tuples."""
    first, second = Scorer(settings.seed), combiner(settings.seed, k)
    rng = stream(settings.seed, f"training {k}")
    test_images, test_labels = tuples(settings.test_tuples, k, stream(settings.seed, f"test {k}"))
    decomposed = arm == "decomposition"

    def batch_loss() -> Tensor:
        images, labels = tuples(settings.batch, k, rng)
        scores = first(images)
        loss = hinge(second(scores)[:, 0], labels.prod(1)).mean()
        return loss + hinge(scores, labels).mean() if decomposed else loss

    @torch.no_grad()
    def accuracy() -> float:
        return float(
            ((second(first(test_images))[:, 0] > 0) == (test_labels.prod(1) > 0)).double().mean()
        )

    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], RATE)
    stops = even_stops(settings.decomposition_steps if decomposed else settings.steps)
    advance = stepper(optimizer, batch_loss)
    return learning_curve((arm, k, "accuracy"), stops, advance, accuracy, report)
