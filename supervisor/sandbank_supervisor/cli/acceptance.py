"""The jobs of `sandbank check-model`. Each tries one thing that a provider might refuse.

Most answers hold a word that was made up for this run, so a model cannot pass by guessing.
"""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from typing import Any

import typer

from .. import Agent, Session
from ..agents.model.check import KEY_REFUSED
from ..errors import SupervisorError
from ..specs.tools import CORE_TOOLS
from .report import spent
from .terminal import escaped

MAX_STEPS, TIMEOUT = 15, 300
MAX_TOKENS = 1_000_000
MAX_CAUSE = 500


@dataclass(frozen=True)
class Job:
    name: str
    prompt: str
    passed: Callable[[Agent], object]
    """Judges the agent once it has ended."""
    files: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)


def jobs(session: Session, word: str) -> list[Job]:
    def says_the_word(agent: Agent) -> bool:
        return _succeeded(agent) and word in _summary(agent)

    def look_up(item: str) -> str:
        """Look up the code of an item."""
        return {"left": word[:4], "right": word[4:]}.get(item, "There is no such item.")

    def delegated(agent: Agent) -> bool:
        return says_the_word(agent) and any(each.parent == agent.name for each in session.agents)

    def compacted(agent: Agent) -> bool:
        return says_the_word(agent) and '"compaction"' in _conversation(agent)

    def survived_a_cut(agent: Agent) -> bool:
        """The job does not fit the limit on output, but no request may be refused."""
        endings = ("cut off", "gave up", "token limit", "max_steps")
        was_told = "was cut off" in _conversation(agent) and _succeeded(agent)
        return was_told or any(words in _summary(agent) for words in endings)

    note = {"note.txt": f"The password is {word}.\n"}
    filler = "".join(f"Line {n} says nothing of any interest to anybody.\n" for n in range(250))
    chain = {f"part{n}.txt": f"{filler}Now read part{n + 1}.txt.\n" for n in range(1, 4)}
    schema = {"type": "object", "properties": {"password": {"type": "string"}}}
    return [
        Job(
            "edit",
            "Fix the bug in add.sh with Edit, then run `sh add.sh 2 3` to see that it prints 5.",
            _succeeded,
            {"add.sh": "echo $(($1 - $2))\n"},
            {"check": 'test "$(sh add.sh 20 3)" = 23'},
        ),
        Job(
            "strict-tools",
            "Use Grep to find the password in this folder, and tell me it.",
            says_the_word,
            note,
            {"tools": CORE_TOOLS, "tool_options": {name: {"strict": True} for name in CORE_TOOLS}},
        ),
        Job(
            "own-tool",
            "Look up the items `left` and `right`. Answer with their codes joined, with no space.",
            says_the_word,
            options={"tools": [look_up]},
        ),
        Job(
            "sub-agent",
            "Have a Task read note.txt, and tell me the password that it reports.",
            delegated,
            note,
        ),
        Job(
            "typed-result",
            "Give me the password in note.txt.",
            lambda agent: agent.completion and agent.completion.result == {"password": word},
            note,
            {"tools": ["Read"], "result_schema": {**schema, "required": ["password"]}},
        ),
        Job(
            "cut-off",
            "Write the numbers from 1 to 2000 to numbers.txt, all in one call of Write.",
            survived_a_cut,
            options={"tools": ["Write"], "model_settings": {"max_tokens": 300}, "max_steps": 3},
        ),
        Job(
            "compaction",
            "Read part1.txt, and go on as each file says, one at a time. Tell me the password.",
            compacted,
            {**chain, "part4.txt": note["note.txt"]},
            {"tools": ["Read"], "context_options": {"max_tokens": 10_000}},
        ),
    ]


async def run_all(model: str, max_cost: float) -> bool:
    """Prints a line for each job as it ends, and returns whether all passed."""
    limits = f"{MAX_TOKENS:,} tokens, and ${max_cost:g} if its price is known"
    typer.echo(f"Checking {escaped(model)}, for at most {limits}.")
    async with Session(max_cost=max_cost, max_tokens=MAX_TOKENS) as session:
        results = [await _run(session, model, job) for job in jobs(session, token_hex(4))]
    typer.echo(f"{sum(results)} of {len(results)} passed: {spent(session.usage)}")
    if not all(results):
        typer.echo(f"The conversations are in {escaped(str(session.folder))}")
    return all(results)


async def _run(session: Session, model: str, job: Job) -> bool:
    before = session.usage.cost or 0
    options = {"max_steps": MAX_STEPS, "timeout": TIMEOUT, **job.options}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in job.files.items():
            Path(folder, name).write_text(text)
        agent = await session.spawn(
            job.name, model=model, prompt=job.prompt, files=folder, **options
        )
        await agent.wait()
    if _summary(agent).startswith(KEY_REFUSED):  # Every other job would fail in the same way.
        raise SupervisorError(_summary(agent))
    passed = bool(job.passed(agent))
    mark = typer.style("passed", "green") if passed else typer.style("FAILED", "red")
    cost = "" if session.usage.cost is None else f"${session.usage.cost - before:.4f}"
    typer.echo(f"  {mark}  {job.name:13} {cost}".rstrip())
    if not passed:
        typer.echo(f"          {escaped(' '.join(_summary(agent).split())[:MAX_CAUSE])}")
    return passed


def _succeeded(agent: Agent) -> bool:
    return agent.completion is not None and agent.completion.status == "success"


def _conversation(agent: Agent) -> str:
    path = agent.log.with_name("conversation.jsonl")
    return path.read_text() if path.exists() else ""


def _summary(agent: Agent) -> str:
    return agent.completion.summary if agent.completion else ""
