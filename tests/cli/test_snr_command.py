import json
import pickle
import zipfile

import numpy as np
import pytest

import gradvar
from gradvar.cli import _array_files, main

VALUES = np.random.default_rng(0).integers(-9, 20, (50, 3, 4)).astype(np.float32)


def save_pickle(path):
    path.write_bytes(pickle.dumps(VALUES))


def save_like_torch(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps([]))


def save_twice(path):
    with path.open("wb") as file:
        np.save(file, VALUES)
        np.save(file, VALUES)


def cut(save, keep):
    def write(path):
        save(path, VALUES)
        path.write_bytes(path.read_bytes()[:keep])

    return write


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "form", [np.asarray, np.asfortranarray, np.int16, np.float16, lambda a: a.astype(">f8")]
)
def test_files_are_streamed(save, form, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_array_files, "BATCH_BYTES", 700)
    path = tmp_path / ("g.npy" if save is np.save else "g.npz")
    save(path, *([form(VALUES)] if save is np.save else [form(VALUES[:, 0]), form(VALUES[:, 1:])]))
    assert len(list(_array_files.read_batches(path))) > 5
    assert main(["snr", str(path), "--json"]) == 0
    printed, expected = json.loads(capsys.readouterr().out), gradvar.snr(VALUES)
    assert (printed["count"], printed["resolved"]) == (50, True)
    assert [printed["snr"], *printed["interval"]] == pytest.approx([expected, *expected.interval()])


@pytest.mark.parametrize("sigma", [0, 1.5])
def test_heavy_tails_are_shown(sigma, tmp_path, capsys):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(256, 20)) * generator.lognormal(0, sigma, (256, 1))
    np.save(tmp_path / "g.npy", rows)
    main(["snr", str(tmp_path / "g.npy")])
    assert ("heavy-tailed" in capsys.readouterr().out) == bool(sigma)
    main(["snr", str(tmp_path / "g.npy"), "--json"])
    assert json.loads(capsys.readouterr().out)["heavy_tailed"] is bool(sigma)


def test_no_signal_in_both_formats(tmp_path, capsys):
    np.save(tmp_path / "g.npy", [1, -1])
    main(["snr", str(tmp_path / "g.npy")])
    assert "-0.5 (not resolved" in capsys.readouterr().out
    main(["snr", str(tmp_path / "g.npy"), "--json"])
    assert json.loads(capsys.readouterr().out)["noise_scale"] is None


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("g.npy", cut(np.save, -9), "is truncated: it has"),
        ("g.npy", cut(np.save, 30), "truncated"),
        ("g.npy", cut(np.save, 0), "truncated"),
        ("g.npz", cut(np.savez, -40), "truncated"),
        ("g.npy", save_pickle, "pickled"),
        ("g.pt", save_like_torch, "pickled"),
        ("g.npy", lambda path: np.save(path, {"a": VALUES}), "pickled"),
        ("g.npz", lambda path: np.savez(path, a=np.array([{}, {}])), "pickled"),
        ("g.npy", lambda path: np.save(path, ["1", "2"]), "not numeric"),
        ("g.csv", lambda path: path.write_text("1,2\n3,4\n"), "not in NumPy's format"),
        ("g.npy", save_twice, "one array per"),
        ("g.npz", lambda path: np.savez(path, a=VALUES, step=3), "step.npy in"),
        ("g.npz", lambda path: np.savez(path, a=VALUES, b=VALUES[1:]), "number of samples"),
        ("g.npy", lambda path: np.save(path, [1, np.nan]), "NaN or infinity"),
        ("g.npy", lambda path: np.save(path, VALUES[:1]), "at least 2 samples"),
        ("g.npy", lambda path: None, "No such file"),
    ],
)
def test_the_cause_is_named_in_one_line(name, write, message, tmp_path, capsys):
    write(tmp_path / name)
    assert main(["snr", str(tmp_path / name)]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
