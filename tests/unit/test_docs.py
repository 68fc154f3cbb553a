"""The manual's links, and the tests, settings and messages that it names."""

import ast
import re
from pathlib import Path

import pytest

from pendra_vllm.rules.settings import DEFINITIONS

ROOT = Path(__file__).parents[2]
DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "patches/README.md", *DOCS]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(DOCS) - {file for file, _ in links(ROOT / "README.md")} == set()


def test_every_setting_is_listed_with_its_variable():
    listed = re.findall(r"^\| `(\w+)`<br>`(\w+)`", prose(ROOT / "docs/settings.md"), re.M)
    assert dict(listed) == {key: definition.variable for key, definition in DEFINITIONS.items()}


def test_each_promise_names_a_test_that_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/reliability.md").read_text()))
    sources = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    assert named
    assert named - set(re.findall(r"def (test_\w+)", sources)) == set()


def test_troubleshooting_quotes_messages_that_exist():
    """Those in the first column of each table of messages, where `…` is a part that varies."""
    page = prose(ROOT / "docs/troubleshooting.md")
    rows = "".join(re.findall(r"^\| Message \|.*\n((?:\|.*\n)+)", page, re.M))
    quotes = re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\| ([^|]+)", rows, re.M)))
    strings = "\n".join(
        node.value
        for path in ROOT.glob("pendra_vllm/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    parts = [part.strip() for quote in quotes for part in quote.split("…")]
    assert parts
    assert [part for part in parts if part not in strings] == []
