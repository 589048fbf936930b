"""Benchmarks. Run `python -m bench --help` in a checkout."""

# In the order in which `check_gpu` runs them.
GPU_SUITES = (
    "reductions",
    "parity",
    "per_sample",
    "fused",
    "normalization",
    "fwht",
    "monitor",
    "classes",
    "targets",
    "sketch",
)
