"""The reference of commands is generated from their help texts, so it cannot drift from them."""

import subprocess
import sys

from support.command import ROOT


def test_the_page_matches_the_commands():
    script = ROOT / "scripts/write-command-reference.py"
    check = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert check.returncode == 0, check.stderr
