"""The docs' links lead somewhere, and the reference leaves out no setting, flag or name."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

import hetccl
import hetccl.training
from hetccl.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")])
REFERENCE = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_has_its_file_and_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_every_setting_is_on_the_page_of_settings():
    folders = ("hetccl", "border", "cli", "engine", "topology", "vendors")
    source = "".join(path.read_text() for name in folders for path in (ROOT / name).rglob("*.py"))
    read = set(re.findall(r'"(HETCCL_\w*[A-Z])"', source))
    internal = {"HETCCL_RUN_SPEC", "HETCCL_JOIN_ONLY"}  # From `hetccl run` to its own processes.
    page = (ROOT / "docs/reference/settings.md").read_text()
    assert len(read) > 20
    assert {name for name in read - internal if f"`{name}`" not in page} == set()


def test_every_flag_and_public_name_is_in_the_reference():
    words = set(re.findall(r"[\w-]+", REFERENCE))
    options = [
        option.opts
        for command in get_command(app).commands.values()
        for option in command.params
        if option.opts[0].startswith("-")
    ]
    assert len(options) > 50
    assert [flags for flags in options if words.isdisjoint(flags)] == []
    assert {*hetccl.__all__, *hetccl.training.__all__} - words == set()
