"""Times a Task on bubblewrap, from the model's call to the child's first request.

Both ends are clocked by a scripted model on loopback, which the real Anthropic client talks to.
The same lead calls Grep between its Tasks, to show what any step costs on this machine.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from sandbank_supervisor import Session, SubagentType

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.models import MODELS, Call, ModelServer, Request

FILES = 50
ROUNDS = 20
TARGET_MS = 150


class Script:
    def __init__(self) -> None:
        self.milliseconds: dict[str, list[float]] = {"Task": [], "Grep": []}
        self._called: tuple[str, float] | None = None

    def __call__(self, request: Request) -> object:
        if self._called:
            tool, since = self._called
            self.milliseconds[tool].append(1000 * (time.perf_counter() - since))
            self._called = None
        steps = len(request.results)
        if request.prompt == "Child" or steps == 2 * ROUNDS:
            return "Done."
        task = Call("Task", description="Timed", prompt="Child", subagent_type="coder")
        call = task if steps % 2 else Call("Grep", pattern="x")
        self._called = call.tool, time.perf_counter()
        return call


async def main(scratch: Path) -> None:
    project = scratch / "project"
    project.mkdir()
    for n in range(FILES):
        (project / f"f{n}.py").write_text(f"value = {n}\n" * 200)
    with ModelServer(script := Script()) as server:
        os.environ.update(server.env)
        types = {"coder": SubagentType()}
        async with Session(["bubblewrap"], subagents=types, home=scratch / "home") as session:
            lead = await session.spawn(
                "lead", model=MODELS["anthropic"], prompt="Lead", files=project
            )
            await lead.wait()
    statuses = [agent.completion and agent.completion.status for agent in session.agents]
    if statuses != ["success"] * (1 + ROUNDS):
        sys.exit(f"The run failed: {session.agents}")
    tasks = script.milliseconds["Task"]
    task, step = map(statistics.median, script.milliseconds.values())
    print(f"Task: median {task:.0f} ms (target {TARGET_MS}), slowest {max(tasks):.0f} ms")
    print(f"A step with Grep: median {step:.0f} ms. Ratio: {task / step:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
