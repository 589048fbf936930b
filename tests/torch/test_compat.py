"""PyTorch's internals are in one package, and a version that differs is an error."""

import ast
import re
from pathlib import Path

import pytest
import torch

import gradvar
from gradvar.torch import Monitor, _compat, _self_check
from gradvar.torch._capture import plan
from gradvar.torch._compat import nodes
from torch_checks import assert_report, looped, mlp, squared_error, train_step

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/gradvar"
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(trees):
    """All that the code itself defines."""
    names = set(OF_NAMED_TUPLES)
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(getattr(node, "attr", None) or getattr(node, "id", None))
    return names


def offences(tree, own):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}".strip(".") for each in node.names]
            yield from (
                p for p in paths if p.startswith("torch") and any(map(is_private, p.split(".")))
            )
        elif isinstance(node, ast.Attribute):
            is_pytorchs = ast.unparse(node).startswith(("torch.", "nn.", "Tensor.", "dist."))
            is_foreign = is_private(node.attr) and (is_pytorchs or node.attr not in own)
            if is_foreign or (is_pytorchs and not isinstance(node.ctx, ast.Load)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in (
            "getattr",
            "hasattr",
            "setattr",
        ):
            name = re.match(r"f?'(_\w*)", ast.unparse(node.args[1]))
            if name and is_private(name[1]) and name[1] not in own:
                yield ast.unparse(node)


def test_only_compat_has_private_names_and_patches():
    trees = {
        path: ast.parse(path.read_text())
        for path in PACKAGE.rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    outside = {path: tree for path, tree in trees.items() if "_compat" not in path.parts}
    own = own_names(outside.values())
    users = (path for path in outside if re.search(r"\btorch\b", path.read_text()))
    assert [(path.name, each) for path in users for each in offences(outside[path], own)] == []


@pytest.mark.parametrize(
    "line",
    [
        "from torch.utils._pytree import tree_map",
        "torch._C.x()",
        "node._saved_alpha",
        "getattr(node, f'_saved_{name}', 1)",
        "torch.autograd.backward = mine",
    ],
)
def test_that_check_sees(line):
    assert list(offences(ast.parse(line), OF_NAMED_TUPLES))


def test_the_tested_versions_are_those_that_are_run():
    scripts = (ROOT / ".ci/versions").read_text() + (ROOT / "pyproject.toml").read_text()
    assert set(re.findall(r"torch[=>]=(\d+\.\d+)", scripts)) == set(_compat.TESTED_VERSIONS)


@pytest.fixture
def hide(monkeypatch):
    """As if this PyTorch's nodes did not have a setting."""

    def hidden(name):
        def node_type(kind, real=nodes.node_type):
            found = real(kind)
            return found._replace(
                settings=tuple("" if each == name else each for each in found.settings)
            )

        monkeypatch.setattr(nodes, "node_type", node_type)
        monkeypatch.setattr(plan, "_plans", type(plan._plans)())

    return hidden


def test_a_missing_setting_is_an_error_and_training_goes_on(hide):
    hide("alpha")
    with (
        Monitor(model := mlp()) as monitor,
        pytest.raises(RuntimeError, match="Addmm saves no alpha"),
    ):
        train_step(model, monitor, torch.randn(6, 5))
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(_compat, "TESTED_VERSIONS", ())
    _self_check.objection.cache_clear()
    yield
    _self_check.objection.cache_clear()


@pytest.mark.usefixtures("untested")
def test_an_untested_version_that_passes_the_self_check_works():
    model, inputs = mlp(), torch.randn(6, 5)
    state = torch.get_rng_state()
    with Monitor(model) as monitor:
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)
    assert _self_check.objection.cache_info().misses == 1
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.usefixtures("untested")
@pytest.mark.parametrize("name", ["padding_idx", "dilation", "dim0"])  # none of which the model has
def test_one_that_fails_it_is_refused(hide, name):
    hide(name)
    model, inputs = mlp(), torch.randn(6, 5)
    with Monitor(model) as monitor, pytest.raises(RuntimeError, match=r"self-check fails.*upgrade"):
        train_step(model, monitor, inputs)
    with pytest.raises(RuntimeError, match="self-check fails"):
        gradvar.torch.per_sample_gradients(model, lambda y, _: squared_error(y), inputs, None)
