import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from backends import BACKENDS, Backend
from emulator import Emulator
from gradvar._backend import _native, runtimes

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=500
)
settings.load_profile("seeded")

# With the frameworks loaded, a full collection has millions of objects to go through.
gc.set_threshold(50_000, 20, 20)

# Or the first process to touch JAX would take three quarters of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# XLA still rewrites and fuses the programs. Polishing their machine code would double the wait.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Workers share the cores, so a thread that waits must not spin."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where a GPU test would skip")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and "gpu" in item.keywords and item.config.getoption("--require-gpu"):
        report.outcome = "failed"
        report.longrepr = f"--require-gpu: {report.longrepr[2]}"
    return report


@pytest.fixture
def graphs(monkeypatch):
    """Starts the compiler afresh. It counts what Dynamo has traced, and what Inductor lowered."""
    import torch
    from torch._dynamo.utils import counters
    from torch._inductor import compile_fx

    torch.compiler.reset()
    counters.clear()
    lowered, lower = [], compile_fx._compile_fx_inner
    monkeypatch.setattr(
        compile_fx, "_compile_fx_inner", lambda *a, **k: lowered.append(1) or lower(*a, **k)
    )
    yield lambda: (counters["stats"]["unique_graphs"], len(lowered))
    torch.compiler.reset()


@pytest.fixture(scope="session")
def emulator(request, tmp_path_factory):
    cache = getattr(request.config, "cache", None)
    return Emulator(cache.mkdir("emulator") if cache else tmp_path_factory.mktemp("emulator"))


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Forces one instruction set or one launcher."""
    name = request.param
    if name == "emulator":
        monkeypatch.setitem(runtimes.RUNTIMES, name, request.getfixturevalue("emulator"))
    if name in runtimes.RUNTIMES:
        monkeypatch.setenv("GRADVAR_LAUNCHER", name)
        try:
            runtimes.working_runtime()
        except RuntimeError as error:
            pytest.skip(str(error))
        return Backend(name, "cuda")
    if name not in _native.supported_isas():
        pytest.skip(f"this processor has no {name}")
    monkeypatch.setenv("GRADVAR_ISA", name)
    return Backend(name, "cpu")
