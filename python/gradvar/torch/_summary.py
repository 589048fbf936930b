"""From a step's statistics to its report. The host waits for the device once."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvar._core import SignalToNoise, snr_from_totals
from gradvar.torch import _rounding
from gradvar.torch._collectives import all_reduce
from gradvar.torch._measure import Summed, totals_of
from gradvar.torch._messages import BY_BATCHES, UNSEEN, Refusal
from gradvar.torch._parallel import Layout
from gradvar.torch._pass import Options
from gradvar.torch._report import ParameterReport, Report, Unfinished
from gradvar.torch._stats import Statistics

# With moments, the noise is a difference of totals only where those are within this factor of it.
_MOST_CANCELLATION = 4
_NEGLIGIBLE = 1e-3  # a share of the noise
# (sum of |g|^2)^2 / sum of |g|^4 counts the samples that carry the norms: a third or more of
# Gaussian ones.
_LEAST_CARRYING_SHARE, _ENOUGH_CARRIERS = 0.2, 1000

_TOO_FEW_SAMPLES = (
    "an SNR needs at least 2 samples, and this step had {}; call step() after backward(), with a "
    "larger or an accumulated batch, or with samples= if a row holds several"
)
_TOO_FEW_BATCHES = (
    'unit="batch" needs at least 2 backward passes per step, over all ranks, and this step had {}; '
    "split the batch, and call backward() on each part"
)
_COUPLED = (
    "each term of the loss draws on the whole batch, as in a contrastive loss, so only whole "
    "batches can be measured, and that takes two; split the batch, and call backward() on each part"
)
_NO_SKETCHES = (
    "each term of the loss draws on the whole batch, as in a contrastive loss, so no sample has a "
    'gradient to sketch; leave sketch= out, or pass unit="batch" for a sketch of each backward pass'
)


class TooSmall(Exception):
    """A step with fewer than two gradients. `error` says what to do if that is no exception."""

    def __init__(self, samples: int, error: Exception) -> None:
        self.samples, self.error = samples, error


class _Figures(NamedTuple):
    """Of some gradients: |mean|^2, the sum of their squared deviations, and how much of that sum
    may be rounding."""

    mean: float
    spread: float
    blur: float


class _OnHost(NamedTuple):
    """Over all ranks. Each list has an entry for each parameter.

    Attributes:
        units: the gradients that were told apart, which are those of samples or of whole batches.
        tokens: None unless every call was on token ids.
        is_early: whether a parameter has a gradient, and the optimizer no second moment for it yet.
        energies: the sum of their squared norms.
        squares: the sum of the squares of those, and last the same for the whole model.
        totals: those of `Running.summed`.
        rounding: that of the summed gradient.
        scale: a GradScaler's.
    """

    samples: int
    units: int
    tokens: int | None
    is_early: bool
    is_finite: bool
    flagged: list[float]
    energies: list[float]
    squares: list[float]
    totals: list[list[float]]
    rounding: list[float]
    scale: float

    def snr(self, figures: _Figures, energy: float, square: float) -> SignalToNoise:
        carriers = energy * energy / square if square else math.inf
        is_heavy = carriers < min(_LEAST_CARRYING_SHARE * self.units, _ENOUGH_CARRIERS)
        mean, spread, blur = figures
        snr = snr_from_totals(self.samples, self.units, mean, spread, is_heavy)
        if blur <= _NEGLIGIBLE * spread:
            return snr
        lowest, highest = (
            snr_from_totals(self.samples, self.units, mean - gap / self.samples, own, is_heavy)
            for gap, own in ((blur, spread + blur), (-blur, max(spread - blur, 0)))
        )
        return snr._between(lowest, highest, is_rounding=blur > _rounding.EATEN * spread)

    @property
    def unevenness(self) -> float:
        """The variance of the units' mean squared norm, over that mean's square."""
        if not (energy := sum(self.energies)):
            return 0
        return max(self.units * (self.squares[-1] / energy / energy) - 1, 0) / (self.units - 1)


class Summary(NamedTuple):
    """A report, what else the history takes of its step, and the `alike` of `Options`."""

    report: Report
    unevenness: float
    noises: dict[str, float]
    alike: frozenset[str]


def _read(
    statistics: Statistics, scale: Tensor | float, group: Any, layouts: Mapping[str, Layout]
) -> tuple[_OnHost, Tensor]:
    """And the squared norms of this rank's samples, which stay on the device."""
    names, device, samples = list(statistics.parameters), statistics.device, statistics.samples
    norms, squared_sums = statistics.norms()
    whole_norms, size = norms.sum(dim=0), len(names)
    # All is filled on the device: a copy to it would wait.
    has_others: int = any(each is None for each in statistics.tokens)
    own_counts = [samples, norms.shape[1], statistics.is_early, has_others]
    own_counts.append(sum(each for each in statistics.tokens if isinstance(each, int)))
    first = len(own_counts) + 1  # after the tokens that were counted on a device
    counts = torch.zeros(first + 2 * size, dtype=torch.float64, device=device)
    if tokens := [each.to(device) for each in statistics.tokens if isinstance(each, Tensor)]:
        counts[first - 1] = functools.reduce(torch.add, tokens)
    if statistics.blank:
        no = torch.zeros((), dtype=torch.bool, device=device)
        counts[first + size :] = torch.stack(
            [statistics.blank.get(n, no).to(device) for n in names]
        )
    for row, name in enumerate(names, first):
        if name in statistics.refused:
            counts[row] = 1
        elif flags := statistics.running[name].flags:
            counts[row] = functools.reduce(torch.logical_or, (flag.to(device) for flag in flags))
    rows = [Summed(norms, is_linear=True), Summed(norms), Summed.whole(whole_norms)]
    shared = [counts, totals_of(rows, device)]
    # Small parameters are summed in float64 on one CPU.
    least = _rounding.FLOAT64 if norms.is_cpu and group is None else _rounding.FLOAT32
    rounding = [max(statistics.rounding.get(name, 0), least) for name in names]
    if group is not None:  # all ranks must come to the same, which is its mean over the samples
        shared.append(counts.new_tensor(rounding) * samples)
        for row, value in enumerate(own_counts):
            counts[row] = value
        shared = [torch.cat(shared)]
        all_reduce(shared[0], group)

    overall = shared[0][0] if group is not None else max(samples, 1)
    totalled = [name for name in names if name not in layouts]
    if group is None:
        totalled = statistics.not_in_table(totalled)
    rest = [statistics.totals(totalled, overall, group)] if totalled else []
    if layouts:
        totalled += layouts
        rest.append(statistics.totals_of_shards(layouts, int(overall), group))
    rest += [scale] if isinstance(scale, Tensor) else []
    values = torch.cat([*shared, squared_sums, *(t.to(device).reshape(-1) for t in rest)]).tolist()
    if group is None:
        values[: len(own_counts)] = own_counts

    stream = iter(values)
    count, units, is_early, has_others, *parts = map(int, itertools.islice(stream, first))
    flagged, blank, energies, squares = (
        [*itertools.islice(stream, length)] for length in (size, size, size, size + 1)
    )
    if group is not None:
        rounding = [each / max(count, 1) for each in itertools.islice(stream, size)]
    sums = [*itertools.islice(stream, size)]
    waits = bool(is_early) or any(itertools.compress(energies, blank))
    found = {
        name: [*itertools.islice(stream, 1 + statistics.has_moments(name))] for name in totalled
    }
    totals = [found.get(name, [squared]) for name, squared in zip(names, sums, strict=True)]
    is_finite, scale = all(map(math.isfinite, values)), float(next(stream, scale))
    counted = count, units, None if has_others else sum(parts)
    host = _OnHost(*counted, waits, is_finite, flagged, energies, squares, totals, rounding, scale)
    return host, whole_norms


def _figures(statistics: Statistics, host: _OnHost) -> tuple[list[_Figures], frozenset[str]]:
    """For each parameter; and those whose spread is too small to be a difference of totals."""
    names, is_whole = list(statistics.parameters), statistics.has_whole_batches
    found, cancelled = {}, []
    for name, energy, totals in zip(names, host.energies, host.totals, strict=True):
        if len(totals) == 1:
            mean = totals[0] * (statistics.running[name].factor / host.samples) ** 2
            totals = [mean, max(energy - host.samples * mean, 0)]
            if energy > _MOST_CANCELLATION * totals[1] and statistics.has_moments(name):
                cancelled.append(name)
        found[name] = totals
    if cancelled:
        pairs = statistics.totals(cancelled, host.samples, None).view(-1, 2).tolist()
        found.update(zip(cancelled, pairs, strict=True))

    figures, alike = [], []
    for (name, (mean, spread)), rounding in zip(found.items(), host.rounding, strict=True):
        # Whole batches come rounded, and gradvar adds them up in float32.
        subtracted = host.samples * mean
        blur = (min(rounding, _rounding.FLOAT32) if is_whole else rounding) * subtracted
        if blur > _rounding.WORTH_MOMENTS * spread:
            alike.append(name)
        if statistics.has_moments(name):
            blur = 0
        if is_whole:
            blur += _rounding.of_whole_batches(rounding, subtracted + spread, spread)
        figures.append(_Figures(mean, spread, blur))
    return figures, frozenset(alike)


def _too_few(statistics: Statistics, units: int, by_batches: bool) -> Exception:
    if statistics.has_whole_batches and not by_batches:
        return Refusal(dict.fromkeys(statistics.parameters, _COUPLED))
    return ValueError((_TOO_FEW_BATCHES if by_batches else _TOO_FEW_SAMPLES).format(units))


def summary_of(
    statistics: Statistics,
    factor: float,
    scale: Tensor | float,
    group: Any,
    layouts: Mapping[str, Layout],
    options: Options,
) -> Summary | None:
    """None if it is early on any rank, or a gradient is not finite. The gradients still lack
    `factor`, and have a scaler's `scale` too many."""
    host, whole_norms = _read(statistics, scale, group, layouts)
    names, way_out = list(statistics.parameters), "" if options.by_batches else BY_BATCHES
    statistics.is_early = host.is_early
    if statistics.refused:
        do_serve = all(each.batches_serve for each in statistics.refused.values())
        raise Refusal(statistics.refused, way_out if do_serve else "")
    if host.is_early or not host.is_finite:
        return None
    if short := list(itertools.compress(names, host.flagged)):
        raise Refusal(dict.fromkeys(short, UNSEEN + (", on some rank" if group else "")), way_out)
    if options.sketch and host.units != host.samples and not options.by_batches:
        raise Refusal(dict.fromkeys(names, _NO_SKETCHES))
    if host.units < 2:
        raise TooSmall(host.samples, _too_few(statistics, host.units, options.by_batches))

    factor /= host.scale
    found, alike = _figures(statistics, host)
    square = factor**2
    found = [
        _Figures(mean * square, spread * square, blur * square) for mean, spread, blur in found
    ]
    parameters = {}
    for name, own, energy, squares in zip(names, found, host.energies, host.squares, strict=False):
        moments = None
        if options.variance:
            wrap = layouts[name].like_the_parameter if name in layouts else None
            factors = [factor, square / (host.units - 1)]
            moments = Unfinished(statistics.running[name].finished, factors, wrap)
        snr = functools.partial(host.snr, own, energy, squares)
        parameters[name] = ParameterReport(snr, moments)
    total = _Figures(*map(sum, zip(*found, strict=True)))
    whole = host.snr(total, sum(host.energies), host.squares[-1])
    has_norms = not (statistics.has_whole_batches or options.by_batches)
    norms = whole_norms * square if has_norms else None
    report = Report(whole, norms, parameters, host.tokens, statistics.sketches(factor))
    noises = {name: each.spread for name, each in zip(names, found, strict=True)}
    return Summary(report, host.unevenness, noises, alike)
