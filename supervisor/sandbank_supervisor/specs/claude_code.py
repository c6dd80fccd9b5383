"""What Claude Code can be asked for, and what it calls our tools."""

import re
from collections.abc import Iterable

from ..policy import Policy
from .tools import CORE_TOOLS, RELAY_TOOLS

RUNNER = "claude-code"
OWN_TOOLS = (*CORE_TOOLS, "TodoWrite", "Skill")
RELAY_SERVER, TASK_SERVER = "sandbank", "supervisor"
CLI_NAMES = {
    **{name: name for name in OWN_TOOLS},
    **{name: f"mcp__{RELAY_SERVER}__{name}" for name in RELAY_TOOLS},
    "Task": f"mcp__{TASK_SERVER}__Task",
}
_OUR_NAMES = {theirs: ours for ours, theirs in CLI_NAMES.items()}


def our_name(cli_name: str) -> str:
    return _OUR_NAMES.get(cli_name, cli_name)


def cli_model(model: str) -> str:
    return model.removeprefix("anthropic:")


def check_options(model: str | None, tools: Iterable[str], policy: Policy | None) -> None:
    """Raise ValueError if Claude Code could not obey these options."""
    if model and re.match(r"(?!arn:)[a-z/-]+:", cli_model(model)):
        raise ValueError(
            f"Claude Code takes the name of a Claude model, such as 'sonnet', not {model!r}"
        )
    if lacking := [name for name in tools if name not in CLI_NAMES]:
        raise ValueError(
            f"Claude Code cannot have the tool {lacking[0]}; it can have {', '.join(CLI_NAMES)}"
        )
    if part := _unenforceable(policy):
        raise ValueError(
            f"Claude Code runs its own tools, so {part} in its policy, or in a parent's, cannot "
            "be enforced. Use `allowed_tools`, approvals by `tool`, or a model agent"
        )


def _unenforceable(policy: Policy | None) -> str | None:
    if policy is None:
        return None
    for key in ("readable_paths", "writable_paths", "grants"):
        if getattr(policy, key) is not None:
            return f"`{key}`"
    if any({rule.kind, rule.id, rule.action} - {None, "*"} for rule in policy.require_approval):
        return "an approval by `kind`, `id` or `action`"
    return _unenforceable(policy.parent)
