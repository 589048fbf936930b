import gc
import os
from importlib import metadata

import pytest
from hypothesis import HealthCheck, settings

from backends import BACKENDS, CPUS, Backend
from emulator import Emulator
from gradvar._backend import runtimes

pytest_plugins = ["pytester", "tiers"]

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


def _quick_xla_flags():
    """XLA ends the process at a flag that it does not know."""
    installed = next(iter(metadata.distributions(name="jaxlib")), None)
    is_older = installed and installed.version.startswith(("0.8.", "0.9.", "0.10."))
    emitter = "use_fusion_emitters=false" if is_older else "opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
    return f"--xla_backend_optimization_level=0 --xla_cpu_{emitter}"


# XLA and Inductor still rewrite and fuse the programs. Polishing and vectorising their machine code
# would more than double the wait. .ci/versions sets both to what users get.
os.environ.setdefault("XLA_FLAGS", _quick_xla_flags())
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Workers share the cores, so a thread that waits must not spin."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Instruction sets of this processor: {', '.join(CPUS)}")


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
    if name not in CPUS:
        pytest.skip(f"this processor has no {name}")
    monkeypatch.setenv("GRADVAR_ISA", name)
    return Backend(name, "cpu")
