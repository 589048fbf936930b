import argparse
import collections
import json
import os
import pickle
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import gradvar
from gradvar.cli import _array_files, main

VALUES = np.random.default_rng(0).integers(-9, 20, (50, 3, 4)).astype(np.float32)
SUFFIXES = [".npz", ".pt", ".safetensors"]


def save_pickle(path):
    path.write_bytes(pickle.dumps(VALUES))


def save_torch(path, content, **options):
    def tensor(value):
        if isinstance(value, dict):
            return {key: tensor(each) for key, each in value.items()}
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    torch.save(tensor(content), path, **options)


def save(path, entries):
    if path.suffix == ".npz":
        np.savez(path, **entries)
    elif path.suffix == ".pt":
        save_torch(path, entries)
    else:
        save_file({key: np.array(value, order="C") for key, value in entries.items()}, path)
    return str(path)


def replaced(old, new):
    def write(path):
        np.save(path, VALUES)
        path.write_bytes(path.read_bytes().replace(old, new, 1))

    return write


def saved_twice(store, **options):
    def write(path):
        with path.open("wb") as file:
            store(file, VALUES, **options)
            store(file, VALUES, **options)

    return write


def zeroed(store):
    def write(path):
        store(path, np.tile(VALUES, 10))
        with path.open("r+b") as file:
            file.seek(8192)
            file.write(bytes(4096))

    return write


def save_as_torchscript(path):
    """With the record by which torch.load knows it."""
    save_torch(path, VALUES)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{path.stem}/constants.pkl", pickle.dumps(()))


def numbered(parts):
    return {f"grad_{number}": part for number, part in enumerate(parts)}


def cut(write_whole, keep):
    def write(path):
        write_whole(path, VALUES)
        path.write_bytes(path.read_bytes()[:keep])

    return write


@pytest.mark.parametrize("store", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "form",
    [np.asarray, np.asfortranarray, ml_dtypes.bfloat16, np.float16, lambda a: a.astype(">f8")],
)
def test_files_are_streamed(store, form, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_array_files, "BATCH_BYTES", 700)
    path = tmp_path / ("g.npy" if store is np.save else "g.npz")
    store(
        path, *([form(VALUES)] if store is np.save else [form(VALUES[:, 0]), form(VALUES[:, 1:])])
    )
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
        ("g.npy", save_pickle, "plain pickle"),
        (
            "g.pt",
            lambda path: torch.save(torch.nn.Linear(2, 2), path),
            "pickled torch.nn.modules.linear.Linear",
        ),
        ("g.pt", cut(save_torch, -40), "truncated"),
        (
            "g.pt",
            lambda path: save_torch(path, {"a": VALUES, "run": "one"}),
            "run is a pickled str",
        ),
        (
            "g.pt",
            lambda path: save_torch(path, {"a.b": VALUES, "a": {"b": VALUES}}),
            "names are equal",
        ),
        ("g.pt", lambda path: torch.save(torch.eye(3).to_sparse(), path), "sparse"),
        ("g.pt", lambda path: torch.save(torch.eye(3) * 1j, path), "complex"),
        ("g.pt", lambda path: torch.save({}, path), "holds no arrays"),
        ("g.safetensors", cut(lambda path, a: save(path, {"a": a}), -40), "truncated"),
        (
            "g.safetensors",
            lambda path: save(path, {"a": VALUES.astype(ml_dtypes.float8_e4m3fn)}),
            "F8",
        ),
        ("g.npy", replaced(b"'descr'", b"(descr'"), "header"),
        ("g.npy", replaced(b"(50, 3,", b"(-5,-3,"), "truncated"),
        ("g.npy", lambda path: path.mkdir(), "folder"),
        ("g.npy", lambda path: np.save(path, 3.0), "single number"),
        ("g.npz", lambda path: np.savez(path, a=np.array([{1}, {2}])), "a.1 is a pickled"),
        ("g.pt", save_as_torchscript, "TorchScript"),
        ("g.pt", saved_twice(save_torch), "several calls"),
        ("g.pt", saved_twice(save_torch, _use_new_zipfile_serialization=False), "several calls"),
        ("g.npz", saved_twice(np.savez), "several calls"),
        ("g.npy", saved_twice(lambda file, a: np.save(file, {"a": a})), "holds several"),
        ("g.pt", zeroed(save_torch), "damaged (Bad CRC"),
        ("g.npz", zeroed(np.savez), "damaged (Bad CRC"),
        ("g.npy", lambda path: np.save(path, ["1", "2"]), "not numeric"),
        ("g.csv", lambda path: path.write_text("1,2\n3,4\n"), "no format that gradvar reads"),
        ("g.npy", saved_twice(np.save), "a file of its own"),
        ("g.npz", lambda path: np.savez(path, a=VALUES, step=3), "step is a single number"),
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


def measured(capsys, *arguments):
    assert main(["snr", *map(str, arguments), "--json"]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out)["snr"], printed.err


def refusal(capsys, *arguments):
    assert main(["snr", *map(str, arguments)]) == 1
    return capsys.readouterr().err


def test_further_files_are_further_samples(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_array_files, "BATCH_BYTES", 700)
    paths = [
        save(tmp_path / f"g{suffix}", {"a.weight": part[:, 1:], "a.bias": part[:, 0]})
        for suffix, part in zip(SUFFIXES, np.split(VALUES, [1, 30]), strict=True)
    ]
    assert measured(capsys, *paths) == (pytest.approx(gradvar.snr(VALUES)), "")
    assert "given twice" in refusal(capsys, *paths, paths[0])
    other = save(tmp_path / "other.npz", {"a.weight": VALUES})
    assert "other.npz: grads['a.bias'] is absent" in refusal(capsys, *paths, other)


@pytest.mark.parametrize("is_archive", [True, False])
def test_what_torch_saves(is_archive, tmp_path, capsys):
    values = torch.tensor(VALUES)
    nested = {
        "layers": [{"w": values[:, 1:].bfloat16()}],
        "b": values[:, 0].requires_grad_(),
        "c": None,
    }
    for content in (values, nested):
        torch.save(content, tmp_path / "g.pt", _use_new_zipfile_serialization=is_archive)
        assert measured(capsys, tmp_path / "g.pt") == (pytest.approx(gradvar.snr(VALUES)), "")
    chosen = measured(capsys, tmp_path / "g.pt", "--keys", "layers.0.*")[0]
    assert chosen == pytest.approx(gradvar.snr(VALUES[:, 1:]))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("is_archive", [True, False])
def test_whatever_else_is_pickled_in_a_pt(protocol, is_archive, tmp_path, capsys):
    marked = torch.nn.Parameter(torch.tensor(VALUES[:, 0, :2]))
    marked.note, plain = "first", torch.tensor(VALUES[:, 0, 2:])
    plain.note = "second"
    grads = collections.defaultdict(list, a=marked, b=plain)
    grads["c"] += [np.asfortranarray(VALUES[:, 1, :3]), VALUES[:, 1, 3:].astype(">f8")]
    grads[np.int64(7)] = collections.OrderedDict(
        d=VALUES[:, 2, :2].astype(ml_dtypes.bfloat16), e=VALUES[:, 2, 2:].tolist()
    )
    content = {"grads": grads, "loss": np.float32(0.5), "settings": argparse.Namespace(lr=1)}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_archive}
    torch.save(content, path := tmp_path / "g.pt", **options)
    assert measured(capsys, path, "--keys", "grads.*") == (pytest.approx(gradvar.snr(VALUES)), "")
    assert "loss is a single number; settings is a pickled argparse.Name" in refusal(capsys, path)
    assert measured(capsys, path, "--keys", "grads.7.d")[0] == gradvar.snr(VALUES[:, 2, :2])


@pytest.mark.parametrize("suffix", [".pt", ".npy"])
def test_no_code_of_a_file_is_run(suffix, tmp_path, capsys):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path, content = tmp_path / f"g{suffix}", {"a": VALUES, "b": MakesAFolder()}
    torch.save(content, path) if suffix == ".pt" else np.save(path, content)
    assert "b is a pickled posix.mkdir" in refusal(capsys, path)
    assert measured(capsys, path, "--keys", "a") == (pytest.approx(gradvar.snr(VALUES)), "")
    assert list(tmp_path.iterdir()) == [path]


def test_a_pt_without_checksums(tmp_path, capsys):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        path = save(tmp_path / "g.pt", VALUES)
    assert measured(capsys, path)[0] == gradvar.snr(VALUES)


@pytest.mark.parametrize("store", [np.save, np.savez_compressed])
def test_structured_arrays(store, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_array_files, "BATCH_BYTES", 700)
    path = tmp_path / ("g.npy" if store is np.save else "g.npz")
    store(path, np.array([(1,), (3,)], [("w", "f4")]))
    assert measured(capsys, path)[0] == 3 / 2
    records = np.zeros(50, [("label", "u1"), ("w", "f8", (2, 4)), ("inner", [("b", ">f2", 4)])])
    records["w"], records["inner"]["b"] = VALUES[:, 1:], VALUES[:, 0]
    store(path, records)
    assert "label holds integers" in refusal(capsys, path)
    assert measured(capsys, path, "--keys", "*[wb]")[0] == pytest.approx(gradvar.snr(VALUES))


@pytest.mark.parametrize(
    ("name", "write", "way_out"),
    [
        ("g.pt", lambda path, parts: torch.save(parts, path), "name each"),
        ("g.pt", lambda path, parts: torch.save([{"w": each} for each in parts], path), "name"),
        ("g.pt", lambda path, parts: torch.save({"w": parts, "v": parts}, path), "name each"),
        ("g.npz", lambda path, parts: np.savez(path, *parts), "name each"),
        ("g.npz", lambda path, parts: save(path, numbered(parts)), "--keys '*'"),
        ("g.safetensors", lambda path, parts: save(path, numbered(parts)), "--keys '*'"),
    ],
)
@pytest.mark.parametrize("parts", [list(VALUES), np.split(VALUES, [20, 40]), list(VALUES[:, 0])])
def test_a_list_of_samples_or_batches_is_refused(name, write, way_out, parts, tmp_path, capsys):
    write(tmp_path / name, parts)
    error = refusal(capsys, tmp_path / name)
    for words in (f"{len(parts)} like entries", "samples, stack", "batches, concatenate", way_out):
        assert words in error
    if "name" in way_out:
        assert "like entries" in refusal(capsys, tmp_path / name, "--keys", "*")


def test_like_entries_as_parameters(tmp_path, capsys):
    parts, expected = list(VALUES.swapaxes(0, 1)), (pytest.approx(gradvar.snr(VALUES)), "")
    assert measured(capsys, save(tmp_path / "g.npz", numbered(parts)), "--keys", "*") == expected
    torch.save(parts, tmp_path / "g.pt")
    assert measured(capsys, tmp_path / "g.pt", "--keys=0", "--keys=1", "--keys=2") == expected
    halves = np.split(VALUES, 2, axis=2)
    for names in (["fc1", "fc2"], ["h.0.w", "h.1.w"]):
        path = save(tmp_path / "g.pt", dict(zip(names, halves, strict=True)))
        assert measured(capsys, path) == expected
    path = save(tmp_path / "g.pt", dict(zip("abcdefghijkl", VALUES.reshape(50, 12).T, strict=True)))
    assert "For samples, stack them" in refusal(capsys, path)
    assert measured(capsys, path, "--keys", "*") == expected


def test_bfloat16_safetensors_in_a_new_process(tmp_path):
    path = save(tmp_path / "g.safetensors", {"a": VALUES.astype(ml_dtypes.bfloat16)})
    printed = subprocess.check_output([sys.executable, "-m", "gradvar", "snr", path, "--json"])
    assert json.loads(printed)["snr"] == pytest.approx(gradvar.snr(VALUES))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_entries_that_are_no_gradients(suffix, tmp_path, capsys):
    entries = {
        "grads": VALUES,
        "labels": np.arange(50),
        "loss": np.linspace(90, 99, 50),
        "step": np.array(3.0),
    }
    path = save(tmp_path / f"g{suffix}", entries)
    error = refusal(capsys, path)
    for part in ("labels holds integers", "step is a single number", "loss", "--keys"):
        assert part in error
    assert measured(capsys, path, "--keys", "gr*") == (pytest.approx(gradvar.snr(VALUES)), "")
    both = pytest.approx(gradvar.snr({"a": VALUES, "b": entries["loss"]}))
    for keys in (["--keys", "grads", "--keys", "lo*"], []):
        other = save(tmp_path / f"h{suffix}", {name: entries[name] for name in ("grads", "loss")})
        assert "loss has one number per sample" in refusal(capsys, other, *keys)
    assert measured(capsys, path, "--keys", "grads", "--keys", "loss") == (both, "")
    assert "--keys w* matches nothing" in refusal(capsys, path, "--keys", "grads", "--keys", "w*")


@pytest.mark.parametrize("suffix", [".npy", *SUFFIXES])
def test_damage_anywhere_in_a_header_is_never_a_traceback(suffix, tmp_path, capsys):
    path = tmp_path / f"g{suffix}"
    np.save(path, VALUES) if suffix == ".npy" else save(path, {"a": VALUES})
    whole, refusals = path.read_bytes(), 0
    for place in (*range(0, 200, 3), *range(-100, 0, 3)):
        damaged = bytearray(whole)
        damaged[place] ^= 0x55
        path.write_bytes(damaged)
        refusals += main(["snr", str(path)])
        assert "Traceback" not in capsys.readouterr().err
    assert refusals > 15


@pytest.mark.parametrize(("suffix", "library"), [(".pt", "torch"), (".safetensors", "safetensors")])
def test_a_missing_library_is_named(suffix, library, tmp_path, capsys, monkeypatch):
    path = save(tmp_path / f"g{suffix}", {"a": VALUES})
    monkeypatch.setitem(sys.modules, library, None)
    assert f"pip install {library}" in refusal(capsys, path)
