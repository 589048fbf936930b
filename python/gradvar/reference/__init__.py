"""The definitions in float64 NumPy: slow, plain, and independent of the kernels.

They are the tests' oracle. Nothing falls back on them, and they are not a stable interface.
"""
