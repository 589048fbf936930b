"""Print where the C header, the library or the CMake package is installed."""

import argparse
from pathlib import Path

from gradvar._backend import _native

NAME = "config"

_FOLDERS = {"--include-dir": "include", "--library-dir": "lib", "--cmake-dir": "lib/cmake/gradvar"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group(required=True)
    for option, folder in _FOLDERS.items():
        choice.add_argument(option, dest="folder", action="store_const", const=folder)


def run(options: argparse.Namespace) -> None:
    print(Path(_native.__file__).parents[1] / options.folder)
