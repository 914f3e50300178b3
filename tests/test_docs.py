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

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
COMMANDS = {name: group.get_command(None, name) for name in group.list_commands(None)}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, *languages):
    return [
        body for kind, body in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S) if kind in languages
    ]


def steps(block):
    """Each command of a console block, with the output that is shown for it."""
    return [part.partition("\n")[::2] for part in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.M)[1:]]


def without_figures(text):
    return re.sub(r"[\d.]+ s\b", "", " ".join(text.split()))


@each_page
def test_examples_on_the_tiny_run(page, tmp_path):
    shutil.copytree(ROOT / "examples/tiny-run", tmp_path / "examples/tiny-run")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, input="")

    for block in blocks(page, "console"):
        for command, shown in steps(block) if "examples/tiny-run" in block else ():
            if not command.startswith(("pip ", "make ")):
                done = run("bash", "-c", command)
                printed = without_figures(done.stdout + done.stderr)
                assert "Traceback" not in printed
                assert done.returncode == 0 or shown, printed
                for line in shown.splitlines():
                    assert all(without_figures(part) in printed for part in line.split("...")), (line, printed)
    for block in blocks(page, "python"):
        if "examples/tiny-run" in block:
            done = run(sys.executable, "-c", block)
            assert done.returncode == 0, done.stderr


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
