"""The Python examples of the README and the docs run, each page's in order."""

import importlib
import re
from pathlib import Path

import pytest
import torch

from tiers import quick_and_slow

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))
}


# That page's examples wait for torch.compile.
@pytest.mark.parametrize("page", quick_and_slow(EXAMPLES, *EXAMPLES.keys() - {"large-models.md"}))
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)  # or what a page draws would depend on the tests before it
    names = {}
    for block in EXAMPLES[page]:
        if "import nnx" in block:  # see jax/test_nnx.py
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(compile(block, page, "exec"), names)


def test_links_lead_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (page.name, name)


def test_the_manual_names_the_versions_that_are_tested():
    from gradvar.jax import _jaxpr

    scripted = re.findall(r"(\w+)[=>]=([\d.]+)", (ROOT / ".ci/versions").read_text())
    assert ("jax", _jaxpr.OLDEST) in scripted
    page = (ROOT / "docs/install.md").read_text().lower()
    for name, version in [*scripted, ("jax", _jaxpr.NEWEST)]:
        assert f"{name} {version}" in page


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    header = (ROOT / "csrc/include/gradvar.h").read_text()
    names = re.findall(r"^GRADVAR_API .*?(\w+)\(", header, re.M)
    for module in ("", ".per_sample", ".torch", ".jax", ".experiments"):
        names += importlib.import_module("gradvar" + module).__all__
    for trainer in ("transformers", "lightning"):
        names += [trainer, *importlib.import_module(f"gradvar.integrations.{trainer}").__all__]
    assert set(names) - listed == set()
