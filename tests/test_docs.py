"""The manual is true: its examples run, its links lead somewhere, and its reference is complete."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import shardwright
from shardwright.cli.main import cli as group
from tests.manual import blocks, follow, run

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
COMMANDS = {name: group.get_command(None, name) for name in group.list_commands(None)}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_examples_on_the_tiny_run(page, tmp_path):
    shutil.copytree(ROOT / "examples/tiny-run", tmp_path / "examples/tiny-run")
    for block in blocks(page, "console"):
        if page.name != "start.md":  # it starts jobs, so tests/live follows it
            follow(block, tmp_path)
    for block in blocks(page, "python"):
        if "examples/tiny-run" in block:
            done = run(tmp_path, sys.executable, "-c", block)
            assert done.returncode == 0, done.stderr
        else:
            compile(block, page.name, "exec")


@each_page
def test_every_other_command_line_parses(page):
    """These name hosts, buckets and runs that a test does not have."""
    text = "\n".join(blocks(page, "console", "sh", "bash")).replace("\\\n", "")
    for name, rest in re.findall(rf"(?:^|\$ |\$\(|-m |\d )shardwright ({'|'.join(COMMANDS)}) ([^\n|>)]*)", text, re.M):
        COMMANDS[name].make_context(name, shlex.split(rest, comments=True))


@each_page
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()
    ] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_every_flag(name):
    sections = (ROOT / "docs/reference.md").read_text()
    (row,) = re.findall(rf"^\| \[`{name} .*", sections, re.M)
    flags = {flag for each in COMMANDS[name].params if isinstance(each, click.Option) for flag in each.opts}
    assert set(re.findall(r"--[a-z-]+", row)) == {flag for flag in flags if flag.startswith("--")} - {"--json"}


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in shardwright.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_shell_completion():
    request = {"_SHARDWRIGHT_COMPLETE": "bash_complete", "COMP_WORDS": "shardwright export --str", "COMP_CWORD": "2"}
    done = subprocess.run(
        [sys.executable, "-m", "shardwright"], env=os.environ | request, capture_output=True, text=True
    )
    assert done.stdout == "plain,--strip-prefix\n"
