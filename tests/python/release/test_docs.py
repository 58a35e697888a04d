"""The manual's Python examples run as written."""

import re

import pytest

from processes import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_examples(page):
    assert run_python("\n".join([*examples_in(page), "print('finished')"])).endswith("finished")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_counter_is_described(store):
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    assert [name for name in store.stats() if f"`{name}`" not in manual] == []
