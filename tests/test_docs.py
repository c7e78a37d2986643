"""The manual's links, and its coverage of the options and of the public names."""

import json
import re
import runpy
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import deap_nets as dn
from deap_nets.algorithms import ALGORITHMS
from deap_nets.presets import PRESETS

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("notebooks/*.ipynb")])


def parse_page(path):
    """Return the Markdown tokens of a page, or of a notebook's text cells."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
    return MarkdownIt("commonmark").enable("table").parse(text)


def list_links(path):
    children = [child for token in parse_page(path) for child in token.children or ()]
    return [url for child in children if (url := child.attrGet("href") or child.attrGet("src"))]


def list_anchors(path):
    """Return the anchors that GitHub gives a page's headings."""
    tokens = parse_page(path)
    slugs = Counter(
        re.sub(r"[^\w -]", "", "".join(part.content for part in tokens[index + 1].children))
        .lower()
        .replace(" ", "-")
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    )
    repeated = [f"{slug}-{number}" for slug, count in slugs.items() for number in range(1, count)]
    return [*slugs, *repeated]


def find_broken_links(path):
    """Return the relative links whose file or heading does not exist."""
    broken = []
    for link in list_links(path):
        url = urlsplit(link)
        target = path.parent / unquote(url.path) if url.path else path
        if not url.scheme and not (
            target.exists() and (not url.fragment or unquote(url.fragment) in list_anchors(target))
        ):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_the_link_check_finds_missing_files_and_headings(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `ga` rule, again\n\n```sh\n# a comment\n```\n\n"
        "[a](#the-ga-rule-again) [b](page.md#a-comment) ![c](lost.png) [d](https://example.org)"
    )
    assert find_broken_links(page) == ["page.md#a-comment", "lost.png"]


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in list_links(ROOT / "README.md")}
    assert set(DOCS.glob("*.md")) - linked == set()


def test_the_option_reference_is_current():
    expected = runpy.run_path(str(DOCS / "generate_options.py"))["build_page"]()
    actual = (DOCS / "options.md").read_text(encoding="utf-8")
    assert actual == expected, "Run python docs/generate_options.py."


@pytest.mark.parametrize(
    ("page", "names"),
    [("api.md", [*dir(dn), *dn.plots.__all__]), ("algorithms.md", [*ALGORITHMS, *PRESETS])],
    ids=["api", "algorithms"],
)
def test_every_public_name_is_documented(page, names):
    text = (DOCS / page).read_text(encoding="utf-8")
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []
