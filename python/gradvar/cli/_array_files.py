"""Choosing and checking a file's gradients, and reading them a few samples at a time."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gradvar._core import Layout
from gradvar.cli._formats import Entry, damage_reported, open_entries

BATCH_BYTES = 2**27
_WAY_OUT = "choose the gradients with --keys"

# Without lists, people number their samples: grad_0, grad_1. Two such names are likelier layers.
_NUMBERED, _LEAST_NUMBERED = re.compile(r"([^.]*?)(\d+)(\..*)?"), 3
_UNNAMED = re.compile(r"arr_\d+")  # by numpy.savez

Place = tuple[str | int, ...]  # the numbers are positions in lists


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _places(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Entry]]:
    if isinstance(tree, Entry):
        yield place, tree
    elif isinstance(tree, list):
        for position, child in enumerate(tree):
            yield from _places(child, (*place, position))
    else:
        for key, child in tree.items():
            yield from _places(child, (*place, str(key)))


def _layout(entries: Mapping[Place, Entry]) -> Layout:
    if () in entries:
        return Layout("leaf", entries[()].shape[1:])
    groups = defaultdict[str | int, dict[Place, Entry]](dict)
    for place, entry in entries.items():
        groups[place[0]][place[1:]] = entry
    kind = "list" if all(isinstance(key, int) for key in groups) else "dict"
    return Layout(kind, (), tuple((key, _layout(group)) for key, group in groups.items()))


def _series_length(entries: Mapping[str, Entry], places: Mapping[str, Place], is_all: bool) -> int:
    """How many samples or batches the entries could be, in place of parameters; or 0."""

    def length(of: Mapping[str, Place]) -> int:
        layout = _layout({of[name]: entry for name, entry in entries.items()})
        return max(layout.series_lengths({}), default=0)

    matches = {name: found for name in entries if (found := _NUMBERED.fullmatch(name))}
    numbered = {name: (each[1], int(each[2]), each[3] or "") for name, each in matches.items()}
    if len({*numbered.values()}) == len(entries):
        count = length(numbered)
        if all(map(_UNNAMED.fullmatch, entries)) or (is_all and count >= _LEAST_NUMBERED):
            return count
    return length(places)


def _require_one_reading(
    path: Path, entries: Mapping[str, Entry], places: Mapping[str, Place], keys: Sequence[str]
) -> None:
    if not (unnamed := [name for name in entries if name not in keys]) or len(entries) == 1:
        return
    flat = [name for name in unnamed if len(entries[name].shape) == 1]
    has_larger = any(len(entry.shape) > 1 for entry in entries.values())
    if count := _series_length(entries, places, not keys):
        is_listed = _series_length(entries, places, is_all=False)
        raise ValueError(
            f"{path} has {count} like entries ({_listed(unnamed)}), which can be read as samples, "
            "as batches or as parameters. For samples, stack each parameter's arrays into one "
            "(N, ...). For batches, concatenate them, or save a file for each. For parameters, "
            + ("save a dict, or name each with --keys" if is_listed else "pass --keys '*'")
        )
    if flat and has_larger:
        raise ValueError(
            f"in {path}, {_listed(flat)} has one number per sample, and can be read as a loss or "
            "as a scalar parameter's gradient. For a loss, leave it out: choose the gradients with "
            "--keys. For a gradient, pass its exact name to --keys too"
        )
    if flat and not keys:
        raise ValueError(
            f"in {path}, each of {_listed(flat)} can be read as one sample's gradient or as a "
            "scalar parameter's gradients. For samples, stack them into an array (N, ...). For "
            f"parameters, pass --keys '*', or {_WAY_OUT}"
        )


def _chosen(path: Path, entries: Mapping[str, Entry], keys: Sequence[str]) -> dict[str, Entry]:
    """A file's only array has the name ""."""

    def matches(name: str, key: str) -> bool:
        return name == key or fnmatchcase(name, key)  # a name may hold brackets

    for key in keys:
        if not any(name and matches(name, key) for name in entries):
            held = "one array with no name" if "" in entries else _listed(list(entries))
            raise ValueError(f"--keys {key} matches nothing in {path}, which holds {held}")
    return {n: e for n, e in entries.items() if not keys or any(matches(n, key) for key in keys)}


def _require_gradients(path: Path, entries: Mapping[str, Entry]) -> None:
    if not entries:
        raise ValueError(f"{path} holds no arrays")
    if lone := entries.get(""):
        if lone.fault or not lone.shape:
            raise ValueError(
                f"{path} {lone.fault or 'is a single number, with no axis of samples'}"
            )
        return
    faults = dict[str, list[str]]()
    for name, entry in entries.items():
        if entry.fault or not entry.shape:
            faults.setdefault(entry.fault or "is a single number", []).append(name)
        elif entry.is_integer:
            faults.setdefault("holds integers, which are no gradients", []).append(name)
    if faults:
        found = "; ".join(f"{_listed(names)} {fault}" for fault, names in faults.items())
        raise ValueError(
            f"in {path}, {found}. Its entries are {_listed(list(entries))}; {_WAY_OUT}"
        )


def _require_same_samples(path: Path, entries: Mapping[str, Entry]) -> None:
    first, *_ = entries
    for name, entry in entries.items():
        if entry.shape[0] != entries[first].shape[0]:
            raise ValueError(
                f"in {path}, {first} has shape {entries[first].shape} and {name} {entry.shape}, "
                f"but axis 0 of each must be the number of samples; {_WAY_OUT}"
            )


def read_batches(path: Path, keys: Sequence[str] = ()) -> Iterator[tuple[Any, float]]:
    """Yields an array, or a dict of them, and the share of the file that has been read."""
    with ExitStack() as files:
        found = list(_places(open_entries(path, files)))
        places = {".".join(map(str, place)): place for place, _ in found}
        if len(places) < len(found):
            raise ValueError(f"{path} has nested entries whose joined names are equal; rename them")
        entries = _chosen(path, dict(zip(places, (entry for _, entry in found), strict=True)), keys)
        _require_gradients(path, entries)
        _require_one_reading(path, entries, places, keys)
        _require_same_samples(path, entries)
        samples = next(iter(entries.values())).shape[0]
        width = sum(math.prod(entry.shape[1:]) for entry in entries.values())
        # Each update goes through the running moments, so it should bring a few samples.
        step = max(4, BATCH_BYTES // (8 * width + 1))
        for first in range(0, samples, step):
            count = min(step, samples - first)
            with damage_reported(str(path)):
                batch = {name: entry.rows(first, count) for name, entry in entries.items()}
            yield batch.get("", batch), (first + count) / samples
