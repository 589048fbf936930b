"""What `print(monitor)` says."""

import math
from collections.abc import Mapping

from gradvar.torch._history import LEVEL, History

# In bench/critical_batch.py the critical batch size is typically twice the plain gradient's noise
# scale, and about equal to that of an optimizer's.
_PLAIN_FACTOR = 2
_MORE_SAMPLES = "accumulate twice the samples in each step"


def _short(number: float) -> str:
    """Three digits, and no exponent for any batch size."""
    return f"{float(f'{number:.3g}'):.9g}"


def _verdict(history: History, low: float, high: float) -> str:
    batch_size, factor = history.batch_size, 1 if history.power else _PLAIN_FACTOR
    if batch_size < low:
        return "below the noise scale: a larger batch would save steps"
    if batch_size > factor * high:
        return "above the noise scale: a smaller batch would save compute"
    if batch_size > high:
        return "a little above the noise scale, where the critical size typically is: keep it"
    return "within that interval"


def _way_to_resolve(history: History) -> str:
    window = history.window
    if window.capped.interval(LEVEL, window.steps - 1)[1] < math.inf:
        cause = "a step is far larger than those before it"
        return f"{cause}; " + ("wait until it leaves" if history.length else "set a window")
    if window.capped.interval(LEVEL, None)[1] < math.inf:
        return f"the signal is falling; wait until it settles, or {_MORE_SAMPLES}"
    is_full = window.steps == history.length
    more = f"pass window={4 * window.steps}" if is_full else "measure more steps"
    return f"{more}, or {_MORE_SAMPLES}"


def _lines(texts: Mapping[str, str]) -> str:
    return "\n".join(f"{label:<14}{text}" for label, text in texts.items() if text)


def describe(history: History, settings: Mapping[str, str]) -> str:
    window = history.window
    if math.isnan(estimate := window.noise_scale):
        unknown = {"noise scale": "unknown: no step with a gradient has been measured"}
        return _lines(unknown | {"latest step": settings["latest step"]})
    low, high = window.interval(LEVEL)
    is_open = high == math.inf
    size = estimate if estimate < math.inf else low
    value = f"{'' if estimate < math.inf else 'at least '}{_short(size)} samples"
    if (per_sample := window.tokens_per_sample) > 0:
        value += f", or {_short(size * per_sample)} tokens"
    top = "and up: the signal is not resolved yet" if is_open else f"to {_short(high)}"
    tail = " (heavy-tailed)" if 2 * window.capped.heavy > window.capped.weight else ""
    lines = {"noise scale": value, f"{LEVEL:.0%} interval": f"{_short(low)} {top}{tail}"}
    if history.batch_size:
        lines["batch size"] = f"{history.batch_size:.0f}, {_verdict(history, low, high)}"
    if is_open:
        lines["to resolve it"] = _way_to_resolve(history)
    shares = history.layer_shares()
    for name, share in shares.items():
        if share > 0.5 and len(shares) > 1:
            lines["noise"] = f"{share:.0%} of it is in {name!r}"
    return _lines(lines | dict(settings))
