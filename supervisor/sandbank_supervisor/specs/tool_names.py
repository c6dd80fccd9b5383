"""The names of a model agent's tools."""

from sandbank_agent import tools

CORE_TOOLS = ("Bash", "Read", "Write", "Edit", "Glob", "Grep")
PLAN_SWITCHES = ("EnterPlanMode", "ExitPlanMode")
WEB_TOOLS = ("WebSearch", "WebFetch")
SANDBOX_TOOLS = (*CORE_TOOLS, "TodoWrite", "AskUser", *PLAN_SWITCHES, *WEB_TOOLS)
RELAY_TOOLS = tuple(name for name, tool in tools.RELAY_TOOLS.items() if tool.permission)
DEFAULT_TOOLS = (*CORE_TOOLS, *RELAY_TOOLS, "Task", "Skill")
ALL_TOOLS = (*SANDBOX_TOOLS, *RELAY_TOOLS, "Task", "Skill", "Remember")
