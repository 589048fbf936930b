"""Living in someone else's process: imports, threads, forks, signals and terminals."""

import os
import pty
import signal
import subprocess
import sys
import termios
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradvar

# Each of these would run for many minutes.
LONG_RUNS = {
    "sweep": "gradvar.parity_variance(42, method='exact', device='cpu')",
    "closed form": "gradvar.parity_variance(48, loss='square', method='exact')",
    "layers": "gradvar.parity_variance(28, gradvar.MLP.random([28, 2000, 2000, 1]), "
    "method='exact')",
    "sampled": "gradvar.parity_variance(200, samples=10**10)",
}


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=120, check=True
    ).stdout


def test_import_and_a_cpu_run_load_no_heavy_package():
    loaded = python(
        "import sys, gradvar; gradvar.parity_variance(5, device='cpu');"
        "print({'cupy', 'numba', 'torch', 'matplotlib', 'jax'} & set(sys.modules))"
    )
    assert loaded == "set()\n"


def test_a_forked_child_repeats_threaded_work():
    code = """
import os, gradvar
os.environ["GRADVAR_NUM_THREADS"] = "3"
run = lambda: gradvar.parity_variance(18, device="cpu")
before = run()
if (child := os.fork()) == 0:
    os._exit(int(run() != before))
print(os.waitpid(child, 0)[1], run() == before)
"""
    assert python(code) == "0 True\n"


# An OpenMP runtime from before omp_pause_resource_all, made of the system's.
OLD_RUNTIME = """
#include <dlfcn.h>
static void* real(const char* name) { return dlsym(dlopen(REAL, RTLD_NOW | RTLD_DEEPBIND), name); }
int omp_get_thread_num(void) { return ((int (*)(void))real(__func__))(); }
int omp_get_max_threads(void) { return ((int (*)(void))real(__func__))(); }
void GOMP_parallel(void* body, void* data, unsigned threads, unsigned flags) {
  ((void (*)(void*, void*, unsigned, unsigned))real(__func__))(body, data, threads, flags);
}
"""


def test_after_another_package_has_loaded_an_old_libgomp(tmp_path):
    real = subprocess.check_output(["gcc", "-print-file-name=libgomp.so.1"], text=True).strip()
    (tmp_path / "old.c").write_text(OLD_RUNTIME)
    (tmp_path / "old.map").write_text("OMP_1.0 { omp_*; }; GOMP_4.0 { GOMP_*; };")
    options = [
        "-shared",
        "-fPIC",
        f'-DREAL="{real}"',
        "-Wl,-soname=libgomp.so.1,--version-script=old.map",
    ]
    subprocess.run(["gcc", "old.c", *options, "-o", "old.so"], cwd=tmp_path, check=True)
    code = f"""
import ctypes, os
ctypes.CDLL({str(tmp_path / "old.so")!r}, ctypes.RTLD_GLOBAL)
os.environ["GRADVAR_NUM_THREADS"] = "3"
import gradvar
run = lambda: gradvar.parity_variance(18, device="cpu")
threads = lambda: gradvar._backend._native.cpu_settings()[1]
before = run()
if (child := os.fork()) == 0:
    os._exit(threads() if run() == before else 9)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), threads())
"""
    assert python(code) == "1 3\n"


def test_calls_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(gradvar.parity_variance, [18] * 12))
    assert results == [gradvar.parity_variance(18)] * 12


def test_the_gil_is_released(monkeypatch):
    # With switching turned off, this thread runs again only if the native call lets go.
    entered, returned = threading.Event(), threading.Event()
    native = gradvar._backend._native.parity_variance

    def watched(*arguments):
        entered.set()
        native(*arguments)
        returned.set()

    monkeypatch.setattr(gradvar._backend._native, "parity_variance", watched)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(
            target=gradvar.parity_variance, args=(27,), kwargs={"device": "cpu"}
        )
        worker.start()
        entered.wait()
        ran_meanwhile = not returned.is_set()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG_RUNS)
def test_a_terminal_gets_a_bar_and_ctrl_c_stops_the_run(name):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    # A shell's background jobs ignore SIGINT, and the child would inherit that.
    code = "import gradvar, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    with subprocess.Popen([sys.executable, "-c", code + LONG_RUNS[name]], stderr=theirs) as child:
        os.close(theirs)
        try:
            seen = b""
            while b"%|" not in seen:
                seen += os.read(ours, 1024)
            child.send_signal(signal.SIGINT)
            assert child.wait(20) == -signal.SIGINT
        finally:
            child.kill()
            os.close(ours)


@pytest.mark.parametrize(("progress", "shown"), [(None, False), (False, False), (True, True)])
def test_off_a_terminal_the_bar_needs_asking_for(progress, shown, capsys):
    gradvar.parity_variance(10, progress=progress)
    assert ("parity d=10" in capsys.readouterr().err) == shown
