"""Chooses each agent's runner, and checks that this machine has what the runner needs."""

import asyncio
import logging
import os
from collections.abc import Iterable
from importlib import import_module
from typing import cast

from sandbank_agent.extras import install_command

from ..errors import SupervisorError
from ..escaping import escaped
from ..sandboxes import Needs, NoUsableProvider, Scheduler, UnsupportedOption
from ..specs.agent import AgentSpec, ContextOptions, needs_of, variables_of
from ..specs.budget import Budget
from ..specs.secrets import why_unset
from ..specs.subagents import SubagentType
from ..specs.task import TaskRequest
from .access import read_secret
from .acp.presets import PRESETS
from .acp.program import check_preset
from .claude.access import check_access
from .model.check import check_model, check_settings, check_tools
from .runner import Host, Runner, RunnerConfig
from .skills.install import Bundle

RUNNERS: dict[str, tuple[str, str, str | None]] = {
    "command": (".command", "CommandRunner", None),
    "model": (".model.runner", "ModelRunner", "agents"),
    "claude-code": (".claude.runner", "ClaudeRunner", "claude"),
    **dict.fromkeys(["acp", *PRESETS], (".acp.runner", "AcpRunner", "acp")),
}
"""Each runner's module and class, and the extra that it needs. It is imported on first use."""

logger = logging.getLogger("sandbank.supervisor")


class Runners:
    """Makes the runners of one session. Its checks raise errors that say what to install or set."""

    def __init__(self, scheduler: Scheduler, budget: Budget) -> None:
        self._scheduler, self._budget = scheduler, budget
        self._classes: dict[str, type[Runner]] = {}
        self._usable_models: set[str] = set()
        self._warned_about: set[str] = set()
        self.skills: dict[str, Bundle] = {}

    def warn_once(self, message: str, topic: str | None = None) -> None:
        """Log a warning, unless this session has had the same one, or one on the same `topic`."""
        if (topic := topic or message) not in self._warned_about:
            self._warned_about.add(topic)
            logger.warning("warning: %s", escaped(message))

    async def create(self, config: RunnerConfig, host: Host) -> Runner:
        spec = config.spec
        kind = spec.runner or ("command" if spec.model is None else "model")
        return (await self._load(kind, f"the runner {kind!r}"))(config, host)

    async def check(self, work: AgentSpec | SubagentType) -> None:
        """Find out before anything starts whether an agent, or a type of sub-agent, can work."""
        self._check_variables(work)
        if isinstance(work, AgentSpec):
            try:
                provider = (await self._scheduler.choose(needs_of(work))).provider
            except (NoUsableProvider, UnsupportedOption) as error:
                raise type(error)(f"for the agent {work.name!r}, {error}") from None
        elif work.runner:
            needs = Needs(providers=work.providers, capabilities=["exec.stream"])
            provider = (await self._scheduler.choose(needs)).provider
        if work.runner == "claude-code":
            env = variables_of(work)
            await check_access(provider, env)
        elif work.runner:
            await self._load(work.runner, f"the runner {work.runner!r}")
            if preset := PRESETS.get(work.runner):
                check_preset(preset, work, provider)
        else:
            more = work.additional_tools if isinstance(work, SubagentType) else ()
            await self._check_model(work.model, [*(work.tools or ()), *more], work.context_options)
            if work.model_settings:
                await self._load("model", "`model_settings`")
                check_settings(work.model_settings)

    async def check_request(
        self, request: TaskRequest, kind: SubagentType | None, model: object
    ) -> None:
        """Like `check`, for a Task from the orchestrator. Only a model agent's model is checked."""
        if not (kind and kind.runner):
            await self._check_model(model, request.tools)

    def _check_variables(self, work: AgentSpec | SubagentType) -> None:
        who = f"the agent {work.name!r}" if isinstance(work, AgentSpec) else "a type of sub-agent"
        try:
            for secret in work.secrets:
                read_secret(secret)
        except SupervisorError as error:
            raise SupervisorError(f"for {who}, {error}") from None
        for name in work.pass_env:
            if not (name.endswith("?") or name in os.environ):
                problem = f"{who} has {name} in `pass_env`, but {why_unset(name)}"
                self.warn_once(f'{problem}. If it is optional, write "{name}?"', topic=name)

    async def _check_model(
        self, model: object, tools: Iterable[object] | None, context: ContextOptions | None = None
    ) -> None:
        check_tools([name for name in tools or () if isinstance(name, str)])
        for name in (model, context and context.summarizer_model):
            if isinstance(name, str) and name not in self._usable_models:
                await self._load("model", f"model {name!r}")
                await check_model(name, self._budget)
                self._usable_models.add(name)

    async def _load(self, kind: str, needed_by: str) -> type[Runner]:
        if kind not in self._classes:
            module, name, extra = RUNNERS[kind]
            try:  # In a thread, because the libraries take seconds to load.
                loaded = await asyncio.to_thread(import_module, module, __package__)
            except ImportError as error:
                problem = f"{needed_by} needs the extra `{extra}` ({error})"
                raise SupervisorError(f"{problem}: {install_command(str(extra))}") from error
            self._classes[kind] = cast("type[Runner]", getattr(loaded, name))
        return self._classes[kind]
