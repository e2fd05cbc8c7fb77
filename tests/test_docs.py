"""The samples in the manual run, and its links lead somewhere."""

import re

import pytest
import tensorwire as tw

from .harness import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_samples_run_as_one_program(page):
    pytest.importorskip("torch")
    samples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert samples
    assert run_script("\n".join([*samples, "print('ran')"])).endswith("ran")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in tw.__all__ if not re.search(rf"`(tw\.)?{name}\b", manual)] == []
