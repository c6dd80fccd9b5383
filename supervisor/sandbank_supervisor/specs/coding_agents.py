"""The coding agents that can be a `runner`, and the options that each of them supports."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..policy import Policy
from .tools import CORE_TOOLS, RELAY_TOOLS

OWN_TOOLS = (*CORE_TOOLS, "TodoWrite", "Skill")
"""The tools that a coding agent brings itself, under our names for them."""
TOOLS = (*OWN_TOOLS, *RELAY_TOOLS, "Task")


@dataclass(frozen=True)
class RunnerRules:
    """What a ready-made agent program, such as Claude Code, can be asked for."""

    title: str
    model_pattern: str | None
    """Matches the names of the models that the agent takes. None if it takes no `model`."""
    model_hint: str
    """Completes an error message that begins with "Codex takes"."""
    takes_command: bool = False
    """Whether the user chooses the program, so that Sandbank knows nothing of its settings."""
    can_withhold_tools: bool = True
    """Whether the agent's own tools can be removed, or made to wait for approval."""

    def check_options(
        self,
        model: str | None,
        tools: Sequence[str] | None,
        policy: Policy | None,
        asks_permission: bool,
    ) -> None:
        """Raise ValueError if the agent could not obey these options."""
        if model and not (self.model_pattern and re.fullmatch(self.model_pattern, model)):
            raise ValueError(f"{self.title} takes {self.model_hint}, not {model!r}")
        if lacking := [name for name in tools or () if name not in TOOLS]:
            raise ValueError(
                f"{self.title} cannot have the tool {lacking[0]}. "
                f"The tools that it can have are {', '.join(TOOLS)}"
            )
        if part := _unenforceable(policy):
            raise ValueError(
                f"{self.title} runs its own tools, so {part} in its policy, or in a parent's, "
                "cannot be enforced. Use `allowed_tools`, approvals by `tool`, or a model agent"
            )
        limited = [name for name in CORE_TOOLS if not is_unrestricted(name, tools, policy)]
        if limited and self.takes_command and not asks_permission:
            raise ValueError(
                f"`tools` or `policy` restricts {limited[0]}, but Sandbank can enforce that only "
                "if the ACP agent asks for permission before it uses a tool. If this agent does, "
                f"set `asks_permission = true`. Otherwise allow {', '.join(CORE_TOOLS)}"
            )
        if limited and not self.can_withhold_tools:
            raise ValueError(
                f"{self.title} uses its own tools without asking, so it cannot do without "
                f"{limited[0]} or wait for its approval. Allow {', '.join(CORE_TOOLS)} in its "
                "`tools` and `policy`, and in a parent's, or choose another runner"
            )


RUNNER_RULES = {
    "claude-code": RunnerRules(
        "Claude Code",
        r"(anthropic:)?(arn:.+|(?![a-z/-]+:).+)",
        "the name of a Claude model, such as 'sonnet'",
    ),
    "codex": RunnerRules(
        "Codex",
        r"(openai:)?(?![a-z/-]+:).+",
        "the name of an OpenAI model",
        can_withhold_tools=False,
    ),
    "gemini": RunnerRules("Gemini CLI", r"(google:)?[\w.-]+", "the name of a Gemini model"),
    "opencode": RunnerRules(
        "OpenCode",
        r"(openai|openai-chat|anthropic|google):.+|(?![a-z/-]+:).+",
        "a model of `openai:`, `openai-chat:`, `anthropic:` or `google:`",
    ),
    "acp": RunnerRules(
        "The ACP agent", None, "its model from its `command` or `env`", takes_command=True
    ),
}


def is_unrestricted(tool: str, tools: Sequence[str] | None, policy: Policy | None) -> bool:
    """Whether an agent with these options has the tool, and needs no approval to call it."""
    policy = policy or Policy()
    has_it = (tools is None or tool in tools) and policy.allows_tool(tool)
    return has_it and not policy.asks(tool, ())


def _unenforceable(policy: Policy | None) -> str | None:
    if policy is None:
        return None
    for key in ("readable_paths", "writable_paths", "grants"):
        if getattr(policy, key) is not None:
            return f"`{key}`"
    if any({rule.kind, rule.id, rule.action} - {None, "*"} for rule in policy.require_approval):
        return "an approval by `kind`, `id` or `action`"
    return _unenforceable(policy.parent)
