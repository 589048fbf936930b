import runpy
from pathlib import Path

import numpy as np
import pytest

from gradvar.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"


def names_in(script):
    return runpy.run_path(str(EXAMPLES / script))  # `inspect` needs a __file__ that is a string


def test_digits(tmp_path):
    pytest.importorskip("sklearn")
    example = names_in("digits.py")
    history = example["train"](200)
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert 1 < history[-1]["smoothed"] < 10_000
    example["plot"](history, tmp_path / "digits.png")
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_hidden_progress(tmp_path):
    pytest.importorskip("torch")
    example = names_in("hidden_progress.py")
    first, last = history = example["train"](steps=1700, every=1700)
    assert last["loss"] > 0.95
    assert last["own"] > 4 * max(first["own"], last["other"])
    example["plot"](history, tmp_path / "progress.png")
    assert (tmp_path / "progress.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_numba_call():
    pytest.importorskip("numba")
    weights, norms, gradients = names_in("numba_call.py")["main"]()
    np.testing.assert_allclose(weights, [1, -2, 3], atol=1e-3)
    np.testing.assert_allclose(norms, np.square(gradients).sum(axis=1), rtol=1e-12)


@pytest.mark.parametrize(
    ("option", "file"),
    [
        ("--include-dir", "gradvar.h"),
        ("--library-dir", "libgradvar.so"),
        ("--cmake-dir", "gradvarConfig.cmake"),
    ],
)
def test_config_points_at_what_c_needs(option, file, capsys):
    main(["config", option])
    assert Path(capsys.readouterr().out.strip(), file).is_file()
