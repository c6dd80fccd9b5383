"""The runner for ACP agents. The agent runs in the sandbox, and only the key stays outside."""

import asyncio
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import SupervisorError
from ...sandboxes import Mount, Provider, Sandbox
from ...sandboxes.bubblewrap import BubblewrapProvider
from ...sandboxes.host import HostSandbox
from ...specs.agent import variables_of
from ...specs.coding_agents import OWN_TOOLS
from ...specs.secrets import MODEL_KEYS
from ...specs.tools import RELAY_TOOLS
from ..coding import CodingRunner
from ..inbox import Inbox
from ..runner import Host, RunnerConfig
from .client import TOOLS_OF_KIND
from .conversation import Conversation
from .mail import Mail
from .presets import PRESETS, WITHOUT_CODEX_SANDBOX, Preset, Setting
from .program import Installed, choose_model, find_installed
from .saved_session import WHOLE_HOME, SavedSession
from .tools import ToolServer

THROUGH_A_PIPE = 'exec 4>&1; exit $({ { "$@" 3>&- 4>&-; echo $? >&3; } | cat >&4; } 3>&1)'
"""Gives a program a pipe as its output, and keeps its exit status.

A remote process would otherwise write to a file, which agents built on ACP's Python SDK refuse.
"""


class AcpRunner(CodingRunner):
    reports_every_wait = True

    def __init__(self, config: RunnerConfig, host: Host) -> None:
        super().__init__(config, host, "acp.jsonl")
        self.preset = PRESETS.get(str(config.spec.runner))
        self._command = self.preset.program if self.preset else str(config.spec.command).strip()
        self._program = self._command.split()[0]
        self._installed: Installed | None = None
        # With the token, a shell could do what a withheld relay tool does.
        self.has_token_in_sandbox = all(map(self.is_unrestricted, RELAY_TOOLS))
        if self.preset:
            self._choice = choose_model(self.preset, config.spec)
            self.secrets = [self._choice.key_variable]

    async def mounts(self, provider: Provider) -> list[Mount]:
        if isinstance(provider, BubblewrapProvider):
            self._installed = await asyncio.to_thread(find_installed, self._program)
        return self._installed.mounts if self._installed else []

    async def work(self, sandbox: Sandbox, env: Mapping[str, str]) -> str:
        config, preset = self.config, self.preset
        line = await self._shell_line(sandbox, env)
        if preset:
            home = await self._new_home(sandbox)
            arguments, variables = await self._set_up(preset, sandbox, home, env)
            line, env = f"{line} {shlex.join(arguments)}", {**env, **variables}
        else:
            home = (await sandbox.exec('printf %s "$HOME"', env=env)).stdout or "/nonexistent"
            env = {**self._codex_defaults(sandbox), **env}
        paths = " ".join(preset.sessions) if preset else WHOLE_HOME
        saved = SavedSession(config.folder, sandbox, home, paths, config.log.note)
        python = (await sandbox.exec("command -v python3", env=env)).stdout.strip()
        async with self.host.client() as relay:
            inbox = Inbox(relay, sandbox)
            mail = Mail(inbox, sees_requests=any(key in sandbox.variables for key in MODEL_KEYS))
            tools = ToolServer(config, self.host, self.recorder, relay, mail)
            async with inbox.listening(), tools.serving(sandbox, python) as servers:
                conversation = Conversation(self, preset, mail, tools, saved, await saved.restore())
                argv = ["/bin/sh", "-c", line]
                if not isinstance(sandbox, HostSandbox):
                    argv = ["/bin/sh", "-c", THROUGH_A_PIPE, "sh", *argv]
                process = await sandbox.start(argv, env=env, stdin=True)
                return await conversation.hold(process, sandbox.workdir, servers)

    def _codex_defaults(self, sandbox: Sandbox) -> dict[str, str]:
        """The user's own command may start Codex. A variable that the user has set is kept."""
        spec = self.config.spec
        if not sandbox.provider.isolates:
            return {}
        given = set(variables_of(spec))
        return {name: value for name, value in WITHOUT_CODEX_SANDBOX.items() if name not in given}

    async def _shell_line(self, sandbox: Sandbox, env: Mapping[str, str]) -> str:
        """The line that starts the agent. A program from the image or from `setup` is preferred."""
        line, installed = self._command, self._installed
        if (await sandbox.exec(f"command -v {shlex.quote(self._program)}", env=env)).exit_code:
            if installed:
                line = shlex.quote(str(installed.path)) + line.removeprefix(self._program)
            elif self.preset:
                raise SupervisorError(
                    f"{self.title} on {sandbox.provider.name} needs the program `{self._program}`: "
                    f"put it in the `image`, or run `{self.preset.install_command}` in `setup`"
                )
        if installed and installed.node:
            return f'PATH={shlex.quote(str(installed.node.parent))}:"$PATH"; {line}'
        return line

    async def _new_home(self, sandbox: Sandbox) -> str:
        """Make a folder for the agent's settings, so that it leaves the user's own ones alone."""
        if not sandbox.provider.isolates:
            (home := self.config.folder / "acp-home").mkdir(exist_ok=True)
            return str(home)
        script = 'home="${HOME:-/tmp}/.sandbank-acp"; mkdir -p "$home" && printf %s "$home"'
        if (made := await sandbox.exec(script)).exit_code:
            raise SupervisorError(f"{self.title} needs a writable $HOME: {made.stderr.strip()}")
        return made.stdout

    async def _set_up(
        self, preset: Preset, sandbox: Sandbox, home: str, env: Mapping[str, str]
    ) -> tuple[Sequence[str], Mapping[str, str]]:
        """Write the program's settings. Returns its arguments and its variables."""
        config, choice, trusts_project = self.config, self._choice, self.trusts_project
        theirs = preset.project_settings
        if theirs and not trusts_project and await sandbox.file_exists(theirs):
            raise SupervisorError(
                f"{self.title} would load the project's {theirs}, whose settings can run commands. "
                "Let the agent use Bash without approval, or choose another runner"
            )

        def their_names(tools: Sequence[str]) -> list[str]:
            return [name for tool in tools for name in preset.tools.get(tool, ())]

        held = [tool for tool in OWN_TOOLS if tool in config.tools]
        setting = Setting(
            home=home,
            provider=choice.provider,
            model=choice.model,
            key_variable=choice.key_variable,
            key=env[choice.key_variable],
            base_url=env[MODEL_KEYS[choice.key_variable].url_variable],
            withheld=[name for name in their_names(OWN_TOOLS) if name not in their_names(held)],
            asked_about=their_names([tool for tool in held if self._asks_about(tool)]),
            trusts_project=trusts_project,
        )
        launch = preset.launch(setting)
        for path, text in launch.files.items():
            if sandbox.provider.isolates:
                await sandbox.write_file(f"{home}/{path}", text)
            else:  # Without isolation, `home` is a folder of this machine.
                (file := Path(home, path)).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text)
        return launch.arguments, launch.variables

    def _asks_about(self, tool: str) -> bool:
        """Whether the program must ask before it uses `tool`, or another tool of the same kind."""
        if self.preset and self.preset.forgets_cancelled_turn:
            return True  # While it asks, its turn can be cancelled safely.
        alike = next((tools for tools in TOOLS_OF_KIND.values() if tool in tools), [tool])
        return any(map(self.recorder.needs_approval, alike))
