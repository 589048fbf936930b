"""Each experiment's options: the paper's value, the quick one, and the checks."""

from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any

from gradvar._checks import one_of, whole_number

Sizes = tuple[int, ...]


def _option(paper: Any, quick: Any, meaning: str, least: int = 1, most: int | None = None) -> Any:
    return field(default=paper, metadata={"quick": quick, "help": meaning, "range": (least, most)})


@dataclass(frozen=True)
class Settings:
    seed: int


@dataclass(frozen=True)
class Lines(Settings):
    """End-to-end training against decomposition, on tuples of images."""

    sizes: Sizes = _option((1, 2, 3, 4), (1, 3), "images in a tuple, k", most=8)
    steps: int = _option(20_000, 600, "steps of end_to_end")
    decomposition_steps: int = _option(2500, 600, "steps of decomposition")
    batch: int = _option(200, 50, "tuples in a step")
    images: int = _option(1_920_000, 96_000, "images for the SNR at initialisation", least=8192)
    check_images: int = _option(960_000, 24_000, "images for the SNR after pretraining", least=8192)


EXPERIMENTS: dict[str, type[Settings]] = {
    "lines": Lines,
}


def options_of(name: str) -> list[Field[Any]]:
    one_of(name, "name", list(EXPERIMENTS))
    return [option for option in fields(EXPERIMENTS[name]) if option.metadata]


def _checked(option: Field[Any], value: Any) -> int | Sizes:
    name, limits = option.name, option.metadata["range"]
    if not isinstance(option.default, tuple):
        return whole_number(value, name, *limits)
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list such as {list(option.default)}, not {value!r}")
    sizes = {whole_number(size, f"each of {name}", *limits) for size in value}
    if not sizes:
        raise ValueError(f"{name} is empty; give a list such as {list(option.default)}")
    return tuple(sorted(sizes))


def settings_for(name: str, quick: bool, seed: int, given: Mapping[str, Any]) -> Settings:
    options = {option.name: option for option in options_of(name)}
    if unknown := sorted(given.keys() - options.keys()):
        raise TypeError(f"{name} has no option {unknown[0]}; it has {', '.join(options)}")
    values = {key: option.metadata["quick"] for key, option in options.items()} if quick else {}
    values |= {key: _checked(options[key], value) for key, value in given.items()}
    return EXPERIMENTS[name](whole_number(seed, "seed", 0), **values)
