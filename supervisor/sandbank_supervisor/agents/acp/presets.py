"""How Codex, Gemini CLI and OpenCode are started, and pointed at the gateway."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What a preset needs to know to configure its program for one agent."""

    home: str
    """A folder in the sandbox for the program's settings and sessions."""
    provider: str
    model: str | None
    key_variable: str
    key: str
    """The substitute that works at the gateway."""
    base_url: str
    withheld: Sequence[str]
    """The program's own tools that the agent must not have, under the program's names."""
    asked_about: Sequence[str]
    """The tools for which the program must ask for permission, under the program's names."""
    trusts_project: bool
    """Whether the program may load the project's settings."""


@dataclass(frozen=True)
class Launch:
    """How to start the program."""

    arguments: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """The files to write below `Setting.home` first, with their text."""


@dataclass(frozen=True, kw_only=True)
class Preset:
    """One ACP agent that Sandbank knows how to configure."""

    program: str
    package: str
    """The npm package that has the program."""
    providers: Sequence[str]
    """The model providers that it can call. Without a `model`, the first with a key is taken."""
    launch: Callable[[Setting], Launch]
    sessions: Sequence[str]
    """The paths below `Setting.home` in which it stores its sessions, as shell patterns."""
    tools: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The program's names for our tools, if its settings can withhold them."""
    project_settings: str | None = None
    """A path in a project from which the program always loads settings that can run commands."""
    session_options: Mapping[str, Any] = field(default_factory=dict)
    """The `_meta` of the request that opens a session."""
    forgets_cancelled_turn: bool = False
    """Whether a cancellation while the model answers makes the program forget the whole turn."""

    @property
    def install_command(self) -> str:
        return f"npm install -g {self.package}"


WITHOUT_CODEX_SANDBOX = {"INITIAL_AGENT_MODE": "agent-full-access"}
"""Codex's own sandbox cannot start inside ours, and only its model would learn of that."""


def _codex(setting: Setting) -> Launch:
    config = {
        "model": setting.model,
        "model_provider": "gateway",
        "model_providers.gateway.name": "Sandbank's gateway",
        "model_providers.gateway.base_url": setting.base_url,
        "model_providers.gateway.wire_api": "responses",
        "model_providers.gateway.env_key": setting.key_variable,
        "web_search": "disabled",
        "analytics.enabled": False,
        "agents.enabled": False,
        "features.goals": False,
        "features.plugins": False,
    }
    toml = "".join(f"{key} = {json.dumps(v)}\n" for key, v in config.items() if v is not None)
    variables = {"CODEX_HOME": setting.home, **WITHOUT_CODEX_SANDBOX}
    return Launch([], variables, {"config.toml": toml})


def _gemini(setting: Setting) -> Launch:
    never = ["invoke_agent", "google_web_search", "web_fetch", "enter_plan_mode"]
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False},
        "advanced": {"ignoreLocalEnv": True},
        "tools": {
            "exclude": [*setting.withheld, *never],
            "confirmationRequired": setting.asked_about,
        },
    }
    variables = {
        "GEMINI_API_KEY": setting.key,
        "GEMINI_CLI_HOME": setting.home,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",  # Otherwise it offers no MCP tools.
        "GEMINI_CLI_NO_RELAUNCH": "true",
    }
    model = ["--model", setting.model] if setting.model else []
    return Launch(["--acp", *model], variables, {".gemini/settings.json": json.dumps(settings)})


def _opencode(setting: Setting) -> Launch:
    version = {"anthropic": "/v1", "google": "/v1beta"}.get(setting.provider, "")
    provider: dict[str, Any] = {
        "options": {"baseURL": setting.base_url.rstrip("/") + version, "apiKey": setting.key}
    }
    if setting.provider == "openai-chat":
        provider["npm"] = "@ai-sdk/openai-compatible"
    withheld = [*setting.withheld, "task", "question", "webfetch", "websearch"]
    config = {
        "provider": {setting.provider: provider},
        "enabled_providers": [setting.provider],
        "permission": {
            "external_directory": "allow",
            **dict.fromkeys(setting.asked_about, "ask"),
            **dict.fromkeys(withheld, "deny"),
        },
        "agent": {"title": {"disable": True}},
        "experimental": {"continue_loop_on_deny": True},
        "snapshot": False,
        "autoupdate": False,
        "share": "disabled",
    }
    if setting.model:
        provider["models"] = {setting.model: {}}
        config["model"] = f"{setting.provider}/{setting.model}"
    variables = {
        **{f"XDG_{kind}_HOME": f"{setting.home}/{kind.lower()}" for kind in _XDG_FOLDERS},
        "OPENCODE_DISABLE_MODELS_FETCH": "true",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "true",
    }
    if not setting.trusts_project:
        variables["OPENCODE_DISABLE_PROJECT_CONFIG"] = "true"
        config |= {"formatter": False, "lsp": False}
    # Without these files, it downloads a library for plugins each time that it starts.
    lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    files = {
        "config/opencode/node_modules/.keep": "",
        "config/opencode/package-lock.json": json.dumps(lock),
    }
    return Launch(["acp"], variables | {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}, files)


_XDG_FOLDERS = ("CONFIG", "DATA", "STATE", "CACHE")

PRESETS = {
    "codex": Preset(
        program="codex-acp",
        package="@agentclientprotocol/codex-acp",
        providers=["openai"],
        launch=_codex,
        sessions=["sessions"],
        session_options={"mcpStartupAwaitTimeoutMs": 60_000},
    ),
    "gemini": Preset(
        program="gemini",
        package="@google/gemini-cli",
        providers=["google"],
        launch=_gemini,
        sessions=[".gemini/projects.json", ".gemini/tmp/*/chats", ".gemini/tmp/*/.project_root"],
        tools={
            "Bash": ["run_shell_command"],
            "Read": ["read_file", "read_many_files"],
            "Write": ["write_file"],
            "Edit": ["replace"],
            "Glob": ["glob", "list_directory"],
            "Grep": ["grep_search"],
            "TodoWrite": ["write_todos"],
            "Skill": ["activate_skill"],
        },
        project_settings=".gemini",
        forgets_cancelled_turn=True,
    ),
    "opencode": Preset(
        program="opencode",
        package="opencode-ai",
        providers=["openai", "anthropic", "google", "openai-chat"],
        launch=_opencode,
        sessions=["data/opencode/*.db", "data/opencode/*.db-wal"],
        tools={
            "Bash": ["bash"],
            "Read": ["read"],
            "Write": ["edit"],
            "Edit": ["edit"],
            "Glob": ["glob", "list"],
            "Grep": ["grep"],
            "TodoWrite": ["todowrite"],
            "Skill": ["skill"],
        },
    ),
}
