"""Writes what a release promises into a folder: `python tests/release/record.py FOLDER`.

Run it once, with that release installed. The tests then hold every later version to the folder.
"""

import argparse
import dataclasses
import functools
import importlib
import inspect
import json
import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import gradvar
from gradvar import cli, experiments

MODULES = ["gradvar", "gradvar.per_sample", "gradvar.torch", "gradvar.experiments"]
GRADS = {"w": np.arange(15.0).reshape(5, 3) ** 2, "b": [np.array([1.0, 2, 4, 8, 16]), None]}
INPUTS = torch.arange(12.0).reshape(4, 3).cos()
NET = gradvar.MLP([np.arange(24).reshape(4, 6) % 5 - 1.75, np.ones((1, 4))], [np.ones(4), [0.5]])


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """{public name: its parameters, or None if it is not a function}"""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _parameters(value) if inspect.isfunction(value) else None
            for member in vars(value) if inspect.isclass(value) else ():
                if member[0] != "_" or member in ("__enter__", "__add__", "__len__", "__init__"):
                    method = getattr(value, member)
                    found[f"{path}.{member}"] = _parameters(method) if callable(method) else None
    del found["gradvar.PerSampleGradients.__init__"]  # only the builders call it
    return found


def flags():
    """{"gradvar COMMAND --flag": [how many values it takes, default, required, choices]}"""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        cli.main([])
    parsers, found = [parse.call_args.args[0]], {}
    for parser in parsers:
        for place, action in enumerate(parser._actions):
            if isinstance(action, argparse._SubParsersAction):
                parsers += action.choices.values()
                continue
            before = sum(not other.option_strings for other in parser._actions[:place])
            for flag in action.option_strings or [f"argument {before}"]:
                settings = [action.nargs, repr(action.default), action.required]
                found[f"{parser.prog} {flag}"] = [*settings, list(action.choices or ())]
    return found


def contents(value):
    """All that a user can read from a result, as JSON values."""
    if isinstance(value, dict):
        return {str(key): contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [contents(item) for item in value]
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.tolist()
    if not type(value).__module__.startswith("gradvar"):
        return value
    names = [name for name in dir(value) if name[0] != "_" and not hasattr(float, name)]
    members = {name: getattr(value, name) for name in names}
    read = {name: member for name, member in members.items() if not callable(member)}
    read |= {name: members[name]() for name in ("interval", "to_dict") if name in members}
    return contents(read | ({"value": float(value)} if isinstance(value, float) else {}))


def train(model, monitor):
    model(INPUTS).square().mean().backward()
    return monitor.step()


def main(folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1))
    monitor = gradvar.torch.Monitor(model, variance=True)
    record = experiments.run("flat", folder / "run", quick=True, steps=4, progress=False)
    shutil.rmtree(folder / "run")
    results = {
        "report": train(model, monitor),
        "moments": gradvar.moments(GRADS),
        "snr": gradvar.snr(GRADS),
        "targets": gradvar.target_variance(GRADS, np.arange(10.0).reshape(2, 5) % 3),
        "parity": gradvar.parity_variance(6, NET, checkpoint=folder / "checkpoint.json"),
        "network": NET,
        "experiment": dataclasses.replace(record, curves=dict([*record.curves.items()][:1])),
    }
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
    np.savez(folder / "moments.npz", **results["moments"].state_dict())
    torch.save(model, folder / "monitored_model.pt")
    line = functools.partial(json.dumps, sort_keys=True)
    for name, values in {
        "signatures": signatures(),
        "flags": flags(),
        "results": contents(results),
        "monitor": {"state": monitor.state_dict(), "noise_scale": monitor.noise_scale},
    }.items():
        entries = ",\n".join(f"{line(key)}: {line(value)}" for key, value in values.items())
        (folder / f"{name}.json").write_text(f"{{\n{entries}\n}}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
