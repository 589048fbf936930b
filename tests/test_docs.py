"""The Python examples of the README and the docs run, each page's in order."""

import importlib
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)  # or what a page draws would depend on the tests before it
    names = {}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), names)


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    header = (ROOT / "csrc/include/gradvar.h").read_text()
    names = re.findall(r"^GRADVAR_API .*?(\w+)\(", header, re.M)
    for module in ("", ".per_sample", ".torch", ".jax", ".experiments"):
        names += importlib.import_module("gradvar" + module).__all__
    for trainer in ("transformers", "lightning"):
        names += [trainer, *importlib.import_module(f"gradvar.integrations.{trainer}").__all__]
    assert set(names) - listed == set()
