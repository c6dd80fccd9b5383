"""What Claude Code calls our tools."""

from ...specs.coding_agents import OWN_TOOLS
from ...specs.tools import RELAY_TOOLS

RELAY_SERVER, TASK_SERVER = "sandbank", "supervisor"
CLI_NAMES = {
    **{name: name for name in OWN_TOOLS},
    **{name: f"mcp__{RELAY_SERVER}__{name}" for name in RELAY_TOOLS},
    "Task": f"mcp__{TASK_SERVER}__Task",
}
_OUR_NAMES = {theirs: ours for ours, theirs in CLI_NAMES.items()}


def our_name(cli_name: str) -> str:
    return _OUR_NAMES.get(cli_name, cli_name)
