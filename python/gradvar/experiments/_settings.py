"""Each experiment's options: the paper's value, the quick one, and the checks."""

from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any

from gradvar._core import one_of, whole_number


def _option(paper: Any, quick: Any, meaning: str, least: int = 1, most: int | None = None) -> Any:
    return field(default=paper, metadata={"quick": quick, "help": meaning, "range": (least, most)})


@dataclass(frozen=True)
class Settings:
    seed: int


@dataclass(frozen=True)
class Parity(Settings):
    """Gradients that say nothing about the target."""

    sizes: tuple[int, ...] = _option((5, 10, 30), (5, 30), "input bits for training, d")
    steps: int = _option(50_000, 10_000, "steps of SGD")
    batch: int = _option(128, 128, "samples in a step")
    exact_bits: int = _option(30, 22, "largest d of the exact variance", least=2, most=40)
    periodic_sizes: tuple[int, ...] = _option(
        (2, 4, 8, 16), (2, 8), "dimensions of linear_periodic", least=2
    )
    samples: int = _option(200_000, 30_000, "points for each linear_periodic variance", least=64)


@dataclass(frozen=True)
class Lines(Settings):
    """End-to-end training against decomposition, on tuples of images."""

    sizes: tuple[int, ...] = _option((1, 2, 3, 4), (1, 3), "images in a tuple, k", most=8)
    steps: int = _option(20_000, 300, "steps of end_to_end")
    decomposition_steps: int = _option(2500, 300, "steps of decomposition")
    batch: int = _option(200, 40, "tuples in a step")
    test_tuples: int = _option(2000, 300, "tuples for each test accuracy")
    images: int = _option(1_920_000, 64_000, "images for the SNR at initialisation", least=8192)
    check_images: int = _option(960_000, 24_000, "images for the SNR after pretraining", least=8192)


@dataclass(frozen=True)
class Stocks(Settings):
    """Two unbiased estimators of one gradient, with very different noise."""

    sizes: tuple[int, ...] = _option((10, 500, 1000, 2000), (10, 500), "stocks, k", least=2)
    steps: int = _option(2500, 2500, "steps of Adam")
    batch: int = _option(100, 100, "samples in a step")
    inputs: int = _option(1000, 1000, "one-hot inputs, d")
    samples: int = _option(20_000, 5000, "samples for the noise at initialisation", least=64)


@dataclass(frozen=True)
class Conditioning(Settings):
    """Encoding piecewise-linear curves, with well and badly conditioned models."""

    sizes: tuple[int, ...] = _option(
        (25, 50, 100, 200, 400), (25, 50, 100), "lengths for the condition numbers", 4, 2000
    )
    length: int = _option(100, 100, "length of the training curves, n", least=4, most=2000)
    steps: int = _option(50_000, 3000, "steps of SGD")
    batch: int = _option(100, 100, "curves in a step")


@dataclass(frozen=True)
class Flat(Settings):
    """Learning through a staircase, whose derivative is zero."""

    sizes: tuple[int, ...] = _option((100,), (100,), "input dimensions, d")
    steps: int = _option(10_000, 1500, "steps of Adam")
    batch: int = _option(256, 256, "samples in a step")


_EXPERIMENTS: dict[str, type[Settings]] = {
    "parity": Parity,
    "lines": Lines,
    "stocks": Stocks,
    "conditioning": Conditioning,
    "flat": Flat,
}


def _options_of(name: str) -> list[Field[Any]]:
    one_of(name, "name", list(_EXPERIMENTS))
    return [option for option in fields(_EXPERIMENTS[name]) if option.metadata]


def _checked(option: Field[Any], value: Any) -> int | tuple[int, ...]:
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
    options = {option.name: option for option in _options_of(name)}
    if unknown := sorted(given.keys() - options.keys()):
        raise TypeError(f"{name} has no option {unknown[0]}; it has {', '.join(options)}")
    values = {key: option.metadata["quick"] for key, option in options.items()} if quick else {}
    values |= {key: _checked(options[key], value) for key, value in given.items()}
    return _EXPERIMENTS[name](whole_number(seed, "seed", 0), **values)
