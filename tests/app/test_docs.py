"""Runs each page's Python blocks and commands, in order, in an empty folder, but no console blocks."""

import os
import re
from pathlib import Path

import pytest
from helpers import BLOCK, run_examples

from derand_torch.app.settings.overrides import config_keys

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(text(page))], ids=lambda page: page.name
)
def test_the_examples_run(page, derand):
    if "from_pretrained" in text(page) and not os.environ.get("DERAND_TEST_FULL"):
        pytest.skip("downloads a model; set DERAND_TEST_FULL=1")
    run_examples(page, derand)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_setting_and_public_name_is_documented():
    import derand_torch as dr

    settings, api = text(ROOT / "docs" / "configuration.md"), text(ROOT / "docs" / "api.md")
    assert [key for key in config_keys() if f"`{key}`" not in settings] == []
    assert [name for name in dr.__all__ if not re.search(rf"`{name}\b", api)] == []
