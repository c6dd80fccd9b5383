import asyncio
import contextlib
import os
import subprocess
import sys

import pytest

from sandbank_supervisor.policy import Approval, Decision, Person, Question, TerminalPerson
from sandbank_supervisor.policy.person import NobodyThere

OPTIONS = [{"label": "Red", "description": "warm"}, {"label": "Blue", "description": "cold"}]
CALL = Approval("lead", "Bash", {"command": "ls"})


def question(**more):
    return Question(id="q", header="Paint", question="Which?", options=OPTIONS, **more)


class Screen:
    def __init__(self):
        self.fd, self.device = os.openpty()
        os.set_blocking(self.fd, False)
        self.person = TerminalPerson(device=os.ttyname(self.device))

    async def until(self, text):
        shown = b""
        async with asyncio.timeout(30):
            while text.encode() not in shown:
                await asyncio.sleep(0.002)
                with contextlib.suppress(BlockingIOError):
                    shown += os.read(self.fd, 1 << 16)
        return shown.decode()

    def type(self, text):
        os.write(self.fd, text.encode())


@pytest.fixture
def screen():
    screen = Screen()
    yield screen
    os.close(screen.fd)
    os.close(screen.device)


@pytest.mark.parametrize("person", [Person(), Person(ask=lambda *_: {}), TerminalPerson()])
async def test_with_nobody_there_all_is_refused(person, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "nobody is there" in await person.objection(CALL)
    with pytest.raises(NobodyThere):
        await person.ask("lead", [question()])


@pytest.mark.parametrize(
    ("keys", "yes"), [("Y\n", 1), ("\n", 0), ("yes?\n", 0), ("all wrong\n", 0), ("\x04", 0)]
)
async def test_only_a_yes_typed_after_the_question_approves(screen, keys, yes):
    screen.type("y\n")
    await screen.until("y")
    waiting = asyncio.create_task(screen.person.objection(CALL))
    assert "command: ls" in await screen.until("[y/N]")
    screen.type(keys)
    assert (await waiting is None) == yes


async def test_a_refusal_has_a_reason_and_a_yes_can_cover_the_tool(screen):
    args = {"file_path": "f", "old_string": "a", "new_string": "b"}
    edit = Approval("lead", "Edit", args, diff="-a\n+b\n")
    waiting = asyncio.create_task(screen.person.objection(edit))
    shown = await screen.until("[y/N]")
    assert "  | -a\r\n  | +b" in shown and "old_string" not in shown
    screen.type("use c\n")
    assert await waiting == "approval was denied: use c"
    waiting = asyncio.create_task(screen.person.objection(edit))
    await screen.until("[y/N]")
    screen.type("a\n")
    assert await waiting is None
    assert await asyncio.wait_for(screen.person.objection(edit), 30) is None


async def test_a_yes_covers_neither_another_tool_nor_another_plan():
    asked = []
    person = Person(lambda call: asked.append(call.tool) or Decision(True, always=True))
    for tool in ["Bash", "Edit", "ExitPlanMode"] * 2:
        assert await person.objection(Approval("lead", tool, {})) is None
    assert asked == ["Bash", "Edit", "ExitPlanMode", "ExitPlanMode"]


async def test_what_an_agent_wrote_stays_text(screen):
    args = {"command": "a\x1b[2K\r\u202e\nb" + "x" * 100_000 + "end"}
    waiting = asyncio.create_task(screen.person.objection(Approval("a\x1bc", "Bash", args)))
    shown = await screen.until("[y/N]")
    assert shown.replace("\r\n", "").isprintable()
    assert "  | bxx" in shown and "characters not shown" in shown and "xend" in shown
    screen.type("n\n")
    assert await waiting == "approval was denied"


@pytest.mark.parametrize(
    ("several", "keys", "answer"),
    [(False, "2", "Blue"), (False, "grün", "grün"), (True, "2, 1", ["Blue", "Red"])],
)
async def test_an_answer_is_a_choice_or_free_text(screen, several, keys, answer):
    waiting = asyncio.create_task(screen.person.ask("lead", [question(multiSelect=several)]))
    assert "2. Blue: cold" in await screen.until("own words")
    screen.type(keys + "\n")
    assert await waiting == {"q": answer}


async def test_questions_take_turns_and_a_cancelled_one_makes_way(screen):
    first = asyncio.create_task(screen.person.objection(CALL))
    second = asyncio.create_task(screen.person.objection(Approval("other", "Write", {})))
    assert "other" not in await screen.until("[y/N]")
    first.cancel()
    shown = await screen.until("[y/N]")
    assert "withdrawn" in shown and "other wants to call Write" in shown
    screen.type("y\n")
    assert await second is None


async def test_the_controlling_terminal_works_on_uvloop(screen):
    code = (
        "import os, uvloop; from sandbank_supervisor.policy import *\n"
        "os.login_tty(0)\n"
        "print('said', uvloop.run(TerminalPerson().objection(Approval('a', 'Bash', {}))))"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=screen.device) as process:
        try:
            await screen.until("[y/N]")
            screen.type("y\n")
            assert "said None" in await screen.until("said None")
        finally:
            process.kill()
