"""A coding agent on one folder, in one call."""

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
    """docs/reference/coding-agents.md describes each field."""

    text: str
    error: str | None
    session_id: str | None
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
    """Run a coding agent in `workdir` itself, under the provider that `sandbox` names.

    Its tools run without asking. Raises SupervisorError if it cannot start; a later failure is
    the result's `error`. However the call ends, no process is left.
    """
    if not os.path.isdir(workdir):
        raise ValueError(
            f"`workdir` must be a folder, and {os.path.abspath(workdir)} is not a folder"
        )
    if "workdir" not in provider_named(sandbox.lower()).honours:
        raise SupervisorError(f"a sandbox of {sandbox} cannot work in a folder here: use a Session")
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
    figures: dict[str, Any] = {}

    def keep_metrics(activity: Activity) -> None:
        if (activity.agent, activity.type) == (spec.name, Metrics.type):
            figures.update(activity.data)

    async with Session([sandbox]) as session:
        session.on_activity(keep_metrics)
        if on_event:
            session.on_activity(on_event)
        (agent,) = await session.spawn_all([spec])
        lifecycle = agent._lifecycle
        completion = await agent.wait()
    summary = completion.summary or ""
    if not (figures and lifecycle and lifecycle.runner):
        raise SupervisorError(f"{RUNNER_RULES[runner].title} did not finish: {summary}")
    return RunResult(
        text=lifecycle.runner.output(),
        error=None if completion.status == "success" else summary,
        session_id=figures["session_id"],
        metrics=Metrics(**figures),
    )
