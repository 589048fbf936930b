"""The totals of many arrays from one call, which the monitor reads its statistics with."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from arrays import float_dtypes, laid_out, layouts, wide
from gradvar._backend import _native, describe

widths = st.integers(1, 70) | st.sampled_from([2**14, 2**14 + 1, 40001])


@given(
    st.lists(
        st.tuples(st.integers(1, 5), widths, float_dtypes, layouts, st.booleans()),
        min_size=1,
        max_size=5,
    )
)
@example(
    [
        (1 + i % 2, 17000 if i % 60 == 1 else i + 1, np.float32, "dense", i % 3 == 0)
        for i in range(170)
    ]
)
def test_against_the_definition(backend, kinds):
    generator, listed, expected = np.random.default_rng(0), [], []
    for rows, width, dtype, layout, is_linear in kinds:
        values = laid_out((1 + generator.random((rows, width))).astype(dtype), layout)
        array = describe(backend.put(values), "values")
        listed.append((array.tensor, array.device.empty((rows,), "float64"), is_linear))
        expected.append((wide(values) ** (1 if is_linear else 2)).sum(axis=1))
    _native.row_totals(array.device, listed)
    found = [array.device.download(totals) for _, totals, _ in listed]
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), rtol=1e-12)
