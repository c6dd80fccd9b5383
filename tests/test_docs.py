"""Runs the code in README.md and docs/.

A guide is followed from start to end in one shell, with a scripted model. Each block with a `title`
is saved when its turn comes. Each command in a `console` block must succeed and print what the
block shows, where `...` stands for anything. See support/transcript.py.

On the other pages, a `python` block runs as a script of its own (it may `await` at the top level)
in a fresh folder, against a real relay. The `SANDBANK_*` variables make it the agent `worker` of a
fresh session that also has an agent `lead`. A `toml` block must be a valid team file, and a `json`
block must parse. Words after the language change that:

    title="worker.py"   The block is saved under this name for all blocks of its page, and is
                        checked but not run. One named test_*.py is run by pytest.
    run                 A `sh` block runs. Without the word it does not.
    fragment            An excerpt: Python is only compiled, TOML only parsed, JSON left alone.
    needs=PROGRAM       The block needs this system program.

A comment right before a block prepares its session, with the blocking clients `orchestrator`
and `lead`:

    <!-- before: lead.send("worker", "build", {"n": 1}) -->
"""

import ast
import contextlib
import itertools
import json
import os
import re
import secrets
import shlex
import subprocess
import sys
import textwrap
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from sandbank_agent import Client
from sandbank_supervisor.specs.team import load_team
from support.command import ROOT, environment
from support.models import KEY, Call, ModelServer, turns
from support.programs import require
from support.relay import RelayProcess, free_port
from support.transcript import Shell, steps_of

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
AWAIT = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
RUN_PYTHON = f"""
import asyncio, sys
with open(sys.argv.pop(), encoding="utf-8") as source:
    code = compile(source.read(), source.name, "exec", {AWAIT})
if coroutine := eval(code, {{"__name__": "__main__"}}):
    asyncio.run(coroutine)
"""


@dataclass
class Block:
    page: Path
    line: int
    language: str
    options: dict
    code: str
    before: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def command(self):
        """What runs this block when given its file, or None if it does not run."""
        if self.options.get("title", "").startswith("test_"):
            return [sys.executable, "-m", "pytest", "-q", "--basetemp=scratch"]
        if self.language == "python" and not {"title", "fragment"} & set(self.options):
            return [sys.executable, "-c", RUN_PYTHON]
        return ["bash", "-e", "-o", "pipefail"] if "run" in self.options else None


def parse(page):
    return MarkdownIt().parse(page.read_text(encoding="utf-8"))


def blocks_of(page):
    previous = ""
    for token in parse(page):
        if token.type == "fence":
            language, *words = shlex.split(token.info) or [""]
            options = dict(word.partition("=")[::2] for word in words)
            before = re.fullmatch(r"\s*<!--\s*before:(.*)-->\s*", previous, re.DOTALL)
            preparation = textwrap.dedent(before[1]).strip() if before else ""
            yield Block(page, token.map[0] + 1, language, options, token.content, preparation)
        previous = token.content if token.type == "html_block" else ""


BLOCKS = [block for page in PAGES if page not in GUIDES for block in blocks_of(page)]


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    with RelayProcess(tmp_path_factory.mktemp("relay")) as relay:
        yield relay


@pytest.fixture
def folder(block, tmp_path):
    """A working folder with the files that the block's page shows."""
    folder = tmp_path / "work"
    folder.mkdir()
    for other in BLOCKS:
        if other.page == block.page and "title" in other.options:
            path = folder / other.options["title"]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(other.code, encoding="utf-8")
    return folder


@pytest.fixture
def as_worker(block, relay):
    """The variables of `worker`, in a session that the block's comment has prepared."""
    session = secrets.token_hex(8)
    tokens = {name: secrets.token_hex(16) for name in (None, "lead", "worker")}
    with (
        Client(relay.url, session_id=session, token=tokens[None]) as orchestrator,
        Client(relay.url, session_id=session, name="lead", token=tokens["lead"]) as lead,
    ):
        orchestrator.call("session.create", token=tokens[None])
        for name in ("lead", "worker"):
            orchestrator.call("session.register", name=name, sandboxId=name, token=tokens[name])
        exec(block.before, {"orchestrator": orchestrator, "lead": lead})
    return {
        "SANDBANK_RELAY_URL": relay.url,
        "SANDBANK_WS_URL": relay.ws_url,
        "SANDBANK_SESSION_ID": session,
        "SANDBANK_SANDBOX_NAME": "worker",
        "SANDBANK_AUTH_TOKEN": tokens["worker"],
    }


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.command], ids=str)
def test_block_runs(block, folder, as_worker, tmp_path):
    if "needs" in block.options:
        require(block.options["needs"])
    script = folder / block.options.get("title", "documented")
    script.write_text(block.code, encoding="utf-8")
    done = subprocess.run(
        [*block.command, script],
        cwd=folder,
        env=environment(tmp_path / "home", **as_worker),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "block",
    [b for b in BLOCKS if b.language in ("python", "toml", "json") and not b.command],
    ids=str,
)
def test_block_is_well_formed(block, folder):
    match block.language, "fragment" in block.options:
        case "python", _:
            compile(block.code, str(block), "exec", AWAIT)
        case "toml", True:
            tomllib.loads(block.code)
        case "toml", False:
            (folder / "documented.toml").write_text(block.code, encoding="utf-8")
            load_team(folder / "documented.toml")
        case "json", False:
            json.loads(block.code)


def answer_from_the_handbook(request):
    assert "30 days a year" in str(request.results[0])
    return "You have 30 days a year."


CONVERSATIONS = {
    "The average of an empty basket": [
        Call("Task", subagent_type="coder", prompt="Make average([]) return 0."),
        "The average of an empty basket is now 0.",
    ],
    "Make average([]) return 0.": [
        Call("Read", file_path="prices.py"),
        Call(
            "Edit",
            file_path="prices.py",
            old_string="len(prices)",
            new_string="len(prices) if prices else 0",
        ),
        Call("Bash", command="python -m unittest && git commit -am 'Average an empty basket as 0'"),
        "Fixed, tested and committed.",
    ],
    "How many holidays": [
        Call("Read", file_path="holidays.txt"),
        answer_from_the_handbook,
        "That is six working weeks.",
    ],
}
"""The scripted model's replies to the prompts in the guides."""


@pytest.mark.timeout(400)
@pytest.mark.parametrize("page", GUIDES, ids=os.path.basename)
def test_guide_can_be_followed(page, tmp_path):
    blocks = list(blocks_of(page))
    for program in [
        "git",
        *(block.options["needs"] for block in blocks if "needs" in block.options),
    ]:
        require(program)
    if "python3-venv" in page.read_text() and not os.environ.get("CI"):
        pytest.importorskip("ensurepip", reason="needs ensurepip: apt-get install python3-venv")
    home = tmp_path / "me"
    home.mkdir()
    (home / ".gitconfig").write_text("[user]\nname = Me\nemail = me@example.com\n")
    stand_ins = {"/home/me": str(home), "your-key": KEY}
    stand_ins |= {port: str(free_port()) for port in ("4000", "8000")}
    with ModelServer(turns(CONVERSATIONS)) as model:
        env = environment(home / ".local/share/sandbank", HOME=str(home), no_proxy="*")
        env |= {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": ""}
        with contextlib.closing(Shell(home, env, stand_ins)) as shell:
            for block in blocks:
                if "title" in block.options:
                    shell.save(block.options["title"], block.code)
                elif block.language == "console":
                    for command, shown in steps_of(block.code):
                        shell.run(command, shown)


def test_no_block_has_a_mistyped_option():
    known = {"title", "run", "fragment", "needs"}
    blocks = (block for page in PAGES for block in blocks_of(page))
    assert [str(block) for block in blocks if set(block.options) - known] == []


def links_of(page):
    """Those that stay within the repository."""
    inline = (child for token in parse(page) for child in token.children or ())
    links = (token.attrs["href"] for token in inline if token.type == "link_open")
    return [link for link in links if ":" not in link]


@pytest.mark.parametrize("page", PAGES, ids=os.path.basename)
def test_links_to_files_lead_somewhere(page):
    files = (link.partition("#")[0] for link in links_of(page))
    assert [file for file in files if not (page.parent / file).exists()] == []


def anchors(page):
    titles = (b.content for a, b in itertools.pairwise(parse(page)) if a.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=os.path.basename)
def test_links_to_sections_lead_somewhere(page):
    targets = (link.partition("#") for link in links_of(page) if "#" in link)
    assert [
        f"{file}#{anchor}"
        for file, _, anchor in targets
        if anchor not in anchors(page.parent / (file or page.name))
    ] == []


def test_the_readme_lists_every_page():
    listed = links_of(ROOT / "README.md")
    assert [page.name for page in MANUAL if str(page.relative_to(ROOT)) not in listed] == []
