"""Flips some labels of scikit-learn's digits, and finds them again by their gradients.

A sample whose gradient points against that of a clean validation set is suspect.

Usage: python examples/flipped_labels.py [FIGURE]
"""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import gradvar

CLEAN, FLIPPED, STEPS = 300, 150, 50
losses = nn.CrossEntropyLoss(reduction="none")


def flips_found():
    """For each way to rank the samples: how many flips are among the first 1, 2, 3, ..."""
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.data))
    images = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
    clean_images, images = images[:CLEAN], images[CLEAN:]
    clean_labels, labels = torch.tensor(digits.target)[order].tensor_split([CLEAN])
    is_flipped = torch.randperm(len(labels)) < FLIPPED
    labels = (labels + is_flipped * torch.randint(1, 10, labels.shape)) % 10

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses(model(images), labels).mean().backward()
        optimizer.step()

    model.zero_grad()
    losses(model(clean_images), clean_labels).mean().backward()
    direction = {name: parameter.grad for name, parameter in model.named_parameters()}
    gradients = gradvar.torch.per_sample_gradients(model, losses, images, labels)
    scores = {
        "by dot with the validation gradient": gradvar.dot(gradients, direction),
        "by loss, highest first": -losses(model(images), labels).detach(),
    }
    return {name: is_flipped[score.argsort()].cumsum(0).numpy() for name, score in scores.items()}


def plot(found, path):
    figure = Figure(figsize=(5.5, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, counts in found.items():
        axes.plot(np.arange(1, len(counts) + 1), counts, label=name)
    axes.plot([0, len(counts)], [0, FLIPPED], "--", color="grey", label="by chance")
    axes.set(xlabel="samples inspected", ylabel=f"flipped labels found, of {FLIPPED}")
    axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    found = flips_found()
    for name, counts in found.items():
        chance = FLIPPED**2 / len(counts)
        print(f"{name}: {counts[FLIPPED - 1]} flips in the first {FLIPPED}; chance is {chance:.0f}")
    plot(found, sys.argv[1] if len(sys.argv) > 1 else "flipped_labels.png")
