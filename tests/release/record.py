"""Writes what a release promises into a folder: `python tests/release/record.py FOLDER`.

Run it once, in that release's checkout and with it installed. The tests then hold every later
version to the folder. Add a program.c that calls what the header has gained.
"""

import argparse
import dataclasses
import functools
import importlib
import inspect
import json
import pickle
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import torch

import gradvar
from gradvar import cli, experiments

ROOT = Path(__file__).parents[2]
MODULES = ["", ".per_sample", ".torch", ".jax", ".experiments"]
MODULES += [".integrations.transformers", ".integrations.lightning"]
OPERATORS = ("__enter__", "__add__", "__len__", "__getitem__")
GRADS = {"w": np.arange(15.0).reshape(5, 3) ** 2, "b": [np.array([1.0, 2, 4, 8, 16]), None]}
INPUTS = torch.arange(12.0).reshape(4, 3).cos()
NET = gradvar.MLP([np.arange(24).reshape(4, 6) % 5 - 1.75, np.ones((1, 4))], [np.ones(4), [0.5]])


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """{name that the API page shows: its parameters, or None if it is not a function}"""
    page = (ROOT / "docs/api.md").read_text()
    shown, found = {*re.findall(r"\w+", page), *OPERATORS}, {}
    for module in (importlib.import_module("gradvar" + name) for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_called = callable(value) and re.search(rf"\b{name}\(", page)
            found[path] = _parameters(value) if inspect.isfunction(value) or is_called else None
            classes = [c for c in getattr(value, "__mro__", ()) if "gradvar" in c.__module__]
            for member in shown & {member for each in classes for member in vars(each)}:
                method = getattr(value, member)
                found[f"{path}.{member}"] = _parameters(method) if callable(method) else None
    return dict(sorted(found.items()))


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
    if hasattr(value, "tolist"):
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


def save_under_lightning(model, path):
    """In the middle of a step, when the callback has hooks of its own on the model."""
    import lightning

    from gradvar.integrations.lightning import MonitorCallback

    class Module(lightning.LightningModule):
        def training_step(self, x):
            torch.save(self.model, path)
            return self.model(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=1, callbacks=[MonitorCallback()], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(INPUTS, len(INPUTS)))


def main(folder):
    folder.mkdir(exist_ok=True)
    shutil.copy(ROOT / "csrc/include/gradvar.h", folder)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1))
    monitor = gradvar.torch.Monitor(model, variance=True)
    record = experiments.run("flat", folder / "run", quick=True, steps=4, progress=False)
    shutil.rmtree(folder / "run")
    measure_in_jax = gradvar.jax.value_and_grad(lambda w, x: w @ x, variance=True)
    results = {
        "report": train(model, monitor),
        "moments": gradvar.moments(GRADS),
        "snr": gradvar.snr(GRADS),
        "targets": gradvar.target_variance(GRADS, np.arange(10.0).reshape(2, 5) % 3),
        "parity": gradvar.parity_variance(6, NET, checkpoint=folder / "checkpoint.json"),
        "network": NET,
        "signal": gradvar.parity_signal(6, [0, 3], NET),
        "alignment": gradvar.alignment(GRADS["w"], GRADS["w"][::-1, ::-1]),
        "jax report": jax.device_get(measure_in_jax(np.ones(3), GRADS["w"])[2]),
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
    monitor.close()
    save_under_lightning(model, folder / "monitored_in_lightning.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
