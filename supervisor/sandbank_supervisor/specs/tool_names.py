"""The names of a model agent's tools."""

CORE_TOOLS = ("Bash", "Read", "Write", "Edit", "Glob", "Grep")
PLAN_SWITCHES = ("EnterPlanMode", "ExitPlanMode")
WEB_TOOLS = ("WebSearch", "WebFetch")
SANDBOX_TOOLS = (*CORE_TOOLS, "TodoWrite", "AskUser", *PLAN_SWITCHES, *WEB_TOOLS)
RELAY_TOOLS = (
    *("SendMessage", "Ask", "Reply", "Wait", "ListAgents"),
    *("ContextGet", "ContextSet", "ContextKeys"),
    *("Lock", "Unlock"),
    *("AddJob", "ListJobs", "ClaimJob", "FinishJob"),
)
DEFAULT_TOOLS = (*CORE_TOOLS, *RELAY_TOOLS, "Task", "Skill")
ALL_TOOLS = (*SANDBOX_TOOLS, *RELAY_TOOLS, "Task", "Skill", "Remember")
