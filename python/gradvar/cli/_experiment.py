"""Reproduce one of the failures in "Failures of Gradient-Based Deep Learning"."""

import argparse
from pathlib import Path
from typing import Any

from gradvar import experiments
from gradvar.experiments import _EXPERIMENTS, _options_of

NAME = "experiment"


def _as_typed(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = parser.add_subparsers(dest="name", required=True)
    for name, settings in _EXPERIMENTS.items():
        add = names.add_parser(
            name, help=settings.__doc__, description=settings.__doc__
        ).add_argument
        add("--out", type=Path, required=True, metavar="DIR", help="an unfinished run is resumed")
        add("--quick", action="store_true", help="small settings that still show the effect")
        add("--seed", type=int, default=0, metavar="S", help="for data, targets and weights")
        add("--overwrite", action="store_true", help="replace an earlier run in DIR")
        add("--progress", action=argparse.BooleanOptionalAction, help="default: on a terminal")
        for option in _options_of(name):
            full, quick = _as_typed(option.default), _as_typed(option.metadata["quick"])
            add(
                f"--{option.name.replace('_', '-')}",
                type=int,
                nargs="+" if isinstance(option.default, tuple) else None,
                metavar="N",
                help=f"{option.metadata['help']} (default: {full}; quick: {quick})",
            )


def run(options: argparse.Namespace) -> None:
    passed = ["quick", "seed", "overwrite", "progress"]
    passed += [option.name for option in _options_of(options.name)]
    given = {name: value for name in passed if (value := getattr(options, name)) is not None}
    print(experiments.run(options.name, options.out, **given))
    print(f"The tables, the settings and figure.png are in {options.out}")
