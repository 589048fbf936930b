import importlib
import subprocess
import sys

import pytest
import torch

FRAMEWORKS = ["transformers", "lightning"]


def test_importing_gradvar_loads_no_framework():
    code = (
        "import sys, gradvar, gradvar.integrations;"
        "print({'torch', 'transformers', 'accelerate', 'lightning', 'peft'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_missing_framework_is_named(framework, monkeypatch):
    for name in (framework, f"{framework}.pytorch"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"gradvar.integrations.{framework}", raising=False)
    with pytest.raises(ImportError, match=f"needs {framework.title()}.*pip install"):
        importlib.import_module(f"gradvar.integrations.{framework}")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_construction_checks_the_arguments_and_draws_no_random_number(framework):
    pytest.importorskip(framework)
    callback = importlib.import_module(f"gradvar.integrations.{framework}").MonitorCallback
    before = torch.get_rng_state()
    assert (callback().monitor, callback().report) == (None, None)
    assert torch.get_rng_state().equal(before)
    for name, value, error in [
        ("every", 0, ValueError),
        ("reduction", "none", ValueError),
        ("samples", 3, TypeError),
        ("varaince", True, TypeError),
    ]:
        with pytest.raises(error, match=name):
            callback(**{name: value})
