"""Which tests a command runs. A plugin, which conftest.py loads.

pytest            the quick tier
pytest -m slow    the rest
pytest --all      both, as when files are named
pytest -m gpu     the cases that need a card, of both tiers
"""

import re

import pytest


def quick_and_slow(cases, *quick):
    """For `parametrize`: all the cases, of which those that are not named are slow."""
    assert set(quick) <= set(cases)
    return [c if c in quick else pytest.param(c, marks=pytest.mark.slow) for c in cases]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption(
        "--require-gpu", action="store_true", help="run the GPU cases too, and fail where one skips"
    )


def _marks_left_out(config):
    asked = set(re.findall(r"\w+", config.getoption("markexpr")))
    are_files = all(each.partition("::")[0].endswith(".py") for each in config.args)
    if config.getoption("--all") or are_files or "gpu" in asked:
        asked.add("slow")
    if config.getoption("--require-gpu"):
        asked.add("gpu")
    return {"slow", "gpu"} - asked


def _waits_for_a_compiler(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return backend == "emulator" or not {"emulator", "graphs"}.isdisjoint(item.fixturenames)


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    left_out, kept, dropped = _marks_left_out(config), [], []
    for item in items:
        if _waits_for_a_compiler(item):
            item.add_marker("slow")
        (dropped if any(map(item.get_closest_marker, left_out)) else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    needs_gpu = item.get_closest_marker("gpu")
    if report.skipped and needs_gpu and item.config.getoption("--require-gpu"):
        report.outcome = "failed"
        report.longrepr = f"--require-gpu: {report.longrepr[2]}"
    return report


def pytest_terminal_summary(terminalreporter, config):
    ways = {"slow": "the slow tier (--all)", "gpu": "the GPU cases (-m gpu)"}
    if left_out := [way for mark, way in ways.items() if mark in _marks_left_out(config)]:
        terminalreporter.write_line(f"Left out: {' and '.join(left_out)}")
