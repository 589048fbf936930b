"""The callbacks on two ranks. trainer_rank_worker.py holds the cases."""

from pathlib import Path

import pytest

from ranks import results_of

pytestmark = pytest.mark.slow


def passed_with(framework):
    pytest.importorskip(framework)
    first, second = results_of(Path(__file__).with_name("trainer_rank_worker.py"), framework)
    assert first == second
    return first


def test_transformers():
    shards = pytest.importorskip("transformers").__version__ >= "5"
    assert len(passed_with("transformers")) == (5 if shards else 4)


def test_lightning():
    shards = not pytest.importorskip("lightning").__version__.startswith("2.2.")
    assert len(passed_with("lightning")) == (4 if shards else 3)
