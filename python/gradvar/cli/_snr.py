"""The signal-to-noise ratio of per-sample gradients in a .npy or .npz file."""

import argparse
import json
import math
from pathlib import Path

import gradvar
from gradvar._core import details_of, progress_bar
from gradvar.cli._array_files import read_batches

NAME = "snr"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="one array (N, ...), or one per parameter"
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON, with null for infinite or undefined values"
    )


def run(options: argparse.Namespace) -> None:
    moments = gradvar.Moments()
    with progress_bar(None, options.file.name) as report:
        for batch, fraction in read_batches(options.file):
            try:
                moments.update(batch)
            except ValueError as error:
                counted = f" (counting from sample {moments.count})" if moments.count else ""
                raise ValueError(f"{options.file}: {error}{counted}") from None
            report(fraction)
    snr = moments.snr
    low, high = snr.interval()
    if options.json:
        values = {"snr": float(snr), **details_of(snr)}
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        interval = [low, high] if math.isfinite(snr) else None
        print(json.dumps({**finite, "interval": interval, "resolved": snr.resolved}, indent=2))
        return
    print(f"samples       {snr.count}")
    print(f"SNR           {snr:.4g} ({'resolved' if snr.resolved else 'not resolved from zero'})")
    doubt = " (heavy-tailed, so it may be too narrow)" if snr.heavy_tailed else ""
    print(f"95% interval  {low:.4g} to {high:.4g}{doubt}")
    print(f"signal        {snr.signal:.6g}")
    print(f"noise         {snr.noise:.6g}")
    print(f"noise scale   {snr.noise_scale:.4g}")
    print(f"plug-in SNR   {snr.plugin:.4g} (about {1 / snr.count:.2g} with no signal at all)")
