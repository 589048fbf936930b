"""Each command runs the tests that it promises, and no others."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = """
import pytest

@pytest.fixture
def emulator(): ...

def test_quick(): ...

@pytest.mark.slow
def test_marked(): ...

def test_fixture(emulator): ...

@pytest.mark.parametrize("backend", ["emulator", pytest.param("card", marks=pytest.mark.gpu)])
def test_on(backend): ...

@pytest.mark.gpu
@pytest.mark.slow
def test_no_card(): pytest.skip("there is none")
"""
SLOW = {"marked", "fixture", "on[emulator]"}


@pytest.mark.parametrize(
    ("flags", "passed", "skipped", "failed"),
    [
        ([], {"quick"}, set(), set()),
        (["-m", "slow"], SLOW, set(), set()),
        (["--all"], {"quick", *SLOW}, set(), set()),
        (["test_cases.py"], {"quick", *SLOW}, set(), set()),
        (["-m", "gpu"], {"on[card]"}, {"no_card"}, set()),
        (["-m", "gpu", "--require-gpu"], {"on[card]"}, set(), {"no_card"}),
        (["--all", "--require-gpu"], {"quick", "on[card]", *SLOW}, set(), {"no_card"}),
    ],
)
def test_what_is_run(flags, passed, skipped, failed, pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    pytester.makeini("[pytest]\nmarkers =\n slow\n gpu")
    pytester.makepyfile(test_cases=CASES)
    result = pytester.runpytest_subprocess("-p", "tiers", "-v", *flags)
    lines = [line.split()[:2] for line in result.outlines if "::test_" in line.split(" ")[0]]
    for outcome, names in {"PASSED": passed, "SKIPPED": skipped, "FAILED": failed}.items():
        assert {name.split("::test_")[1] for name, own in lines if own == outcome} == names
    assert result.ret == bool(failed)


@pytest.mark.slow
def test_require_gpu_turns_the_real_cases_skips_into_failures(request, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qm",
        "gpu",
        "-k",
        "one_bit",
        "tests/parity/test_sampled.py",
    ]
    statuses = [
        subprocess.run(
            command + switch, cwd=request.config.rootpath, capture_output=True
        ).returncode
        for switch in ([], ["--require-gpu"])
    ]
    assert statuses == [0, 1]
