"""What the manual says about commands and options cannot drift from the real commands."""

import re
import subprocess
import sys

from typer.main import get_command

from sandbank_supervisor.cli import app
from support.command import ROOT


def test_the_generated_page_matches_the_commands():
    script = ROOT / "scripts/write-command-reference.py"
    check = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert check.returncode == 0, check.stderr


def exists(command, line):
    """Whether `line`, such as `dead requeue SESSION --all`, names a command and its options."""
    words = line.partition(" -- ")[0].split()
    while words and hasattr(command, "commands") and re.fullmatch(r"[a-z][a-z-]*", words[0]):
        if not (command := command.commands.get(words.pop(0))):
            return False
    options = {"--help", *(option for each in command.params for option in each.opts)}
    return set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(words))) <= options


def test_every_command_that_a_page_mentions_exists():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    mentions = set(re.findall(r"`sandbank ([^`\n]+)`", text))
    sandbank = get_command(app)
    assert "run" in mentions
    assert not exists(sandbank, "dead requeue SESSION --everything")
    assert [line for line in mentions if not exists(sandbank, line)] == []
