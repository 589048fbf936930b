"""The progress bar of long runs."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Progress = Callable[[float], None]

_QUIET_SECONDS = 1.0


@contextmanager
def progress_bar(wanted: bool | None, label: str) -> Iterator[Progress]:
    """Yields a function that takes the finished fraction.

    With `wanted=None` the bar appears only on a terminal, once the work has lasted a second.
    """
    if wanted is not None and not isinstance(wanted, bool):
        raise TypeError(f"progress must be True, False or None, not {wanted!r}")
    shown = sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted
    show_at = time.monotonic() + (0 if wanted else _QUIET_SECONDS)
    bar: Any = None

    def report(fraction: float) -> None:
        nonlocal bar
        if not shown or time.monotonic() < show_at:
            return
        if bar is None:
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
            bar = tqdm(desc=label, total=1.0, initial=fraction, bar_format=layout, leave=False)
        bar.update(min(fraction, 1.0) - bar.n)

    try:
        report(0.0)
        yield report
    finally:
        if bar is not None:
            bar.close()


def part_of(report: Progress, start: float, width: float) -> Progress:
    """The report of a step that stands for `width` of the whole, from `start` on."""
    return lambda fraction: report(start + width * fraction)
