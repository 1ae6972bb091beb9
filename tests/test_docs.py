"""What the docs point to exists, and so do the pages that the code points to."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("web/docs/*.md")])
PACKAGES = [file.parent for file in ROOT.glob("*/__init__.py")]
FOLDERS = [*(package.name for package in PACKAGES), "benchmarks", "docs", "scripts", "tests", "web"]
SOURCE_PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./-]*[\w/]")
COMFYUI_FOLDERS = {"models/diffusion_models", "models/vae"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (anchor != "" and anchor not in anchors(target))


@each_page
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))
    assert [link for link in links if is_broken(page, link)] == []


@each_page
def test_every_source_path_exists(page):
    paths = set(SOURCE_PATH.findall(page.read_text("utf-8"))) - COMFYUI_FOLDERS
    assert sorted(path for path in paths if not (ROOT / path).exists()) == []


def test_every_page_that_the_code_names_exists():
    source = "".join(file.read_text("utf-8") for package in PACKAGES for file in package.rglob("*.py"))
    named = set(re.findall(r"\bdocs/[\w-]+\.md", source))
    assert named
    assert sorted(page for page in named if not (ROOT / page).exists()) == []
