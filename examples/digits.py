"""Trains a small CNN on scikit-learn's digits, and plots its gradient's SNR and noise scale.

Usage: python examples/digits.py [FIGURE]
"""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import gradvar

BATCH = 128
LAYERS = {"0.weight": "convolution", "3.weight": "hidden dense", "5.weight": "output dense"}


def train(steps):
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(576, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    history = []
    with gradvar.torch.Monitor(model) as monitor:
        for _ in range(steps):
            batch = torch.randint(len(images), (BATCH,))
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            report = monitor.step()
            optimizer.step()
            history.append(
                report.to_dict() | {"loss": loss.item(), "smoothed": monitor.noise_scale}
            )
    return history


def plot(history, path, window=25):
    def smoothed(name):
        return np.convolve([row[name] for row in history], np.ones(window) / window, "valid")

    steps = np.arange(window - 1, len(history))
    figure = Figure(figsize=(10, 3.4), dpi=110, layout="constrained")
    loss, snr, scale = figure.subplots(1, 3)
    loss.plot(steps, smoothed("loss"), color="black")
    for name, label in LAYERS.items():
        snr.plot(steps, smoothed(f"signal/{name}") / smoothed(f"noise/{name}"), label=label)
    scale.plot([row["smoothed"] for row in history], color="black", label="whole model")
    scale.axhline(BATCH, linestyle="--", color="grey", label="batch size")
    loss.set(xlabel="step", ylabel="training loss")
    snr.set(xlabel="step", ylabel=f"SNR of one sample, over {window} steps", yscale="log")
    scale.set(xlabel="step", ylabel="noise scale (samples)", yscale="log")
    snr.legend()
    scale.legend()
    figure.savefig(path)


if __name__ == "__main__":
    plot(train(600), sys.argv[1] if len(sys.argv) > 1 else "digits.png")
