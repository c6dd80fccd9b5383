"""`run_agent`, which runs one coding agent on a folder without a team."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import SupervisorError
from ..events import Activity, Metrics
from ..sandboxes import provider_named
from ..specs.agent import DEFAULT_MAX_STEPS, AgentSpec
from ..specs.coding_agents import OWN_TOOLS, RUNNER_RULES
from .folder import InPlace
from .listeners import Listener
from .session import Session


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """What `run_agent` returns."""

    text: str
    """The agent's answer. After a failure, everything that it has said."""
    error: str | None
    """Why the agent failed, or None after a success."""
    session_id: str | None
    """The agent's own id for its session."""
    metrics: Metrics


async def run_agent(
    prompt: str,
    workdir: str | os.PathLike[str],
    *,
    runner: str = "claude-code",
    command: str | None = None,
    asks_permission: bool = False,
    model: str | None = None,
    system_prompt: str | None = None,
    max_turns: int = DEFAULT_MAX_STEPS,
    tools: Sequence[str] = OWN_TOOLS,
    sandbox: str = "bubblewrap",
    image: str | None = None,
    on_event: Listener[Activity] | None = None,
) -> RunResult:
    """Run a coding agent that edits `workdir` directly, under the provider that `sandbox` names.

    The agent uses its tools without asking. If it cannot start, this raises SupervisorError or
    NoUsableProvider. A later failure is the result's `error`. No process outlives the call.
    """
    if not os.path.isdir(workdir):
        raise ValueError(
            f"`workdir` must be a folder, and {os.path.abspath(workdir)} is not a folder"
        )
    if "workdir" not in provider_named(sandbox.lower()).honours:
        raise SupervisorError(
            f"the provider {sandbox} cannot work directly in a folder of this machine. "
            "Use a `Session`, which copies the files to the sandbox and back"
        )
    spec = AgentSpec(
        runner.removesuffix("-code"),
        command,
        runner=runner,
        asks_permission=asks_permission,
        prompt=prompt,
        model=model,
        system_prompt=system_prompt,
        max_steps=max_turns,
        tools=tools,
        image=image,
        files=InPlace(workdir),
    )
    metrics: dict[str, Any] = {}

    def keep_metrics(activity: Activity) -> None:
        if (activity.agent, activity.type) == (spec.name, Metrics.type):
            metrics.update(activity.data)

    async with Session([sandbox]) as session:
        session.on_activity(keep_metrics)
        if on_event:
            session.on_activity(on_event)
        (agent,) = await session.spawn_all([spec])
        lifecycle = agent._lifecycle
        completion = await agent.wait()
    summary = completion.summary or ""
    if not (metrics and lifecycle and lifecycle.runner):
        raise SupervisorError(f"{RUNNER_RULES[runner].title} did not finish: {summary}")
    return RunResult(
        text=lifecycle.runner.output(),
        error=None if completion.status == "success" else summary,
        session_id=metrics["session_id"],
        metrics=Metrics(**metrics),
    )
