"""The team file: its top-level keys, and a loader that gives each mistake a line and advice."""

import hashlib
import logging
import os
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError
from pydantic_core import ErrorDetails

from sandbank_relay.limits import AGENTS as MAX_AGENTS

from ..disk import read_regular_file
from .agent import AgentName, AgentOptions, AgentSpec, CommonOptions, members
from .base import VARIABLE, Command, KeyPath, Mistake, explain, key_of, nearest_key, not_blank
from .budget import Limits
from .jobs import JobSpec, Payload, mistakes_in
from .order import mistakes_in_order
from .services import mistakes_in_services
from .session import SharedOptions, WorkspaceOptions, WorkspaceSpec

logger = logging.getLogger("sandbank.supervisor")

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_MISTAKES_SHOWN = 20

_TOKEN = re.compile(
    r"""
      "{3} (?: [^"\\] | \\. | "(?!"") )*+ "*    # a string of several lines
    | '{3} (?: [^'] | '(?!'') )*+ '*
    | " (?: [^"\\\n] | \\. )*+ "?               # a string of one line
    | ' [^'\n]* '?
    | \# [^\n]*                                 # a comment
    | [\w-]+                                    # a bare key, or a part of a number or date
    | [][{},=\n]
    """,
    re.VERBOSE | re.DOTALL,
)


class TeamFileError(Exception):
    """A team file that cannot be run. Its text has a line for each mistake."""


def _context_key(key: str) -> str:
    if not re.fullmatch(r"[^\x00-\x1f\x7f-\x9f]{1,512}", key):
        raise ValueError("a key has 1 to 512 characters, and no control characters")
    return key


class Team(SharedOptions):
    """A Sandbank team file: the agents of a run, and what they start with."""

    agents: Mapping[AgentName, AgentOptions] = Field(min_length=1)
    """The agents, by name. All are registered before any starts."""
    context: Mapping[Annotated[str, AfterValidator(_context_key)], Payload] = {}
    """Shared context, set before any agent starts. Dates and times become ISO 8601 text."""
    jobs: Sequence[JobSpec] = ()
    """Jobs that are on the job board before any agent starts."""
    limits: Limits = Field(default_factory=Limits)
    """The budget that all agents share: their number, depth, tokens, cost, messages and time."""
    check: Command | None = None
    """A shell line that runs on everyone's merged work. If it fails, the run fails."""
    workspace: WorkspaceOptions | None = None
    """Merges the agents' edits into a workspace that outlasts the run. It may be empty."""

    def specs(self, folder: Path | None = None) -> list[AgentSpec]:
        """The agents, each to start in a private copy of `folder`, or else from the workspace."""
        files = None if self.workspace else folder
        return [AgentSpec(name, files=files, **each.given()) for name, each in self.agents.items()]

    def lead_name(self) -> str:
        """The agent that gets the user's prompt. Raises ValueError if that is unclear."""
        prompted = [name for name, agent in self.agents.items() if agent.prompt]
        leads = ["lead"] if "lead" in self.agents else prompted or list(self.agents)
        if len(leads) > 1:
            raise ValueError(
                f"the prompt could be for any of {', '.join(leads)}. Rename one of them to `lead`"
            )
        return leads[0]

    def with_prompt(self, prompt: str) -> "Team":
        """A copy whose lead has this prompt. Raises ValueError if it is unclear who the lead is."""
        name = self.lead_name()
        lead = self.agents[name].model_copy(update={"prompt": not_blank(prompt)})
        return self.model_copy(update={"agents": {**self.agents, name: lead}})

    def session_options(self, folder: Path) -> dict[str, Any]:
        """The keywords of `Session` for this team, whose file is in `folder`."""
        options = {key: getattr(self, key) for key in SharedOptions.model_fields}
        if self.workspace:
            fields = {"name": _default_workspace_name(folder), **self.workspace.given()}
            options["workspace"] = WorkspaceSpec(files=folder.resolve(), **fields)
        return options | self.limits.given()

    def contradictions(self) -> Iterator[Mistake]:
        """What is wrong with the team as a whole, though each of its values is valid."""
        for key, message in mistakes_in(self.jobs):
            yield Mistake(("jobs", *key), message)
        for table, options in self._agents_and_types().items():
            for message in mistakes_in_services(options.services, self.services):
                yield Mistake((*table, "services"), message)
        daemons = [name for name, agent in self.agents.items() if agent.daemon]
        if len(daemons) == len(self.agents):
            yield Mistake(("agents",), "every agent is a daemon, so the run would end at once")
        if self.workspace and self.workspace.consistency == "exclusive-lock":
            for name in daemons:
                message = "under exclusive-lock a daemon would block all other agents"
                yield Mistake(("agents", name, "daemon"), message)
        size = sum(agent.replicas or 1 for agent in self.agents.values())
        if size > (most := min(self.limits.max_agents or MAX_AGENTS, MAX_AGENTS)):
            key = ("limits", "max_agents") if most < MAX_AGENTS else ("agents",)
            yield Mistake(key, f"the team has {size} agents, and the limit is {most}")
            return
        taken: set[str] = set()
        for spec in self.specs():
            if twice := taken.intersection(members(spec)):
                yield Mistake(("agents", spec.name), f"two agents would be named {min(twice)!r}")
            taken.update(members(spec))
        for name, message in mistakes_in_order(self.specs()):
            yield Mistake(("agents", name, "after"), message)

    def warnings(self) -> Iterator[Mistake]:
        """What is allowed, but probably does not do what its author meant."""
        users = self._agents_and_types()
        used = {name for options in users.values() for name in options.services}
        for name in self.services.keys() - used:
            message = f'warning: the service is unused, as no agent has services = ["{name}"]'
            yield Mistake(("services", name), message)
        envs = {key: options.env for key, options in users.items()}
        envs |= {("services", name): service.env for name, service in self.services.items()}
        if self.prepare:
            envs[("prepare",)] = self.prepare.env
        for table, env in envs.items():
            for key, value in env.items():
                if variable := VARIABLE.search(value):
                    message = (
                        f"warning: ${{{variable['name']}}} is not expanded, so the sandbox gets "
                        "the literal text. To pass on a variable from your environment, write "
                        f'pass_env = ["{variable["name"]}"]'
                    )
                    if table in users:
                        message += ", or list an API key in `secrets`"
                    yield Mistake((*table, "env", key), message)

    def _agents_and_types(self) -> dict[KeyPath, CommonOptions]:
        """The options of each agent and of each type of sub-agent, by the key of their table."""
        return {
            (table, name): options
            for table, by_name in (("agents", self.agents), ("subagents", self.subagents or {}))
            for name, options in by_name.items()
        }


def _default_workspace_name(folder: Path) -> str:
    """The folder's name, and a hash that tells it from other folders of that name."""
    folder = folder.resolve()
    words = "-".join(re.findall(r"[a-z0-9]+", folder.name.lower()))[:50] or "team"
    return f"{words}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:6]}"


def load_team(path: Path) -> Team:
    """Read and check a whole team file, or raise TeamFileError. Warnings are logged."""
    text = _read(path)
    lines = _locate_keys(path, text)
    try:
        document = tomllib.loads(text)
    except ValueError as error:  # TOMLDecodeError, or an integer too long for Python
        raise TeamFileError(_syntax_error(path, text, error)) from None
    try:
        team = Team.model_validate(document, context=path.absolute().parent)
    except ValidationError as error:
        errors = _without_consequences(error.errors())
        mistakes = (Mistake(key_of(each), _explain_in_toml(each)) for each in errors)
        raise TeamFileError(_report(path, lines, mistakes, len(errors))) from None
    if contradictions := list(team.contradictions()):
        raise TeamFileError(_report(path, lines, contradictions, len(contradictions)))
    if warnings := list(team.warnings()):
        logger.warning("%s", _report(path, lines, warnings, len(warnings)))
    return team


def _read(path: Path) -> str:
    try:
        data = read_regular_file(path, MAX_BYTES + 1)
    except FileNotFoundError:
        raise TeamFileError(f"{path}: no such file. `sandbank init` writes a team.") from None
    except OSError as error:
        raise TeamFileError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise TeamFileError(
            f"{path}: a team file has at most 1 MiB. Put large data in a file beside it: "
            "each agent gets a copy of the folder."
        )
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TeamFileError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None


def _locate_keys(path: Path, text: str) -> dict[KeyPath, int]:
    """The line on which each key and list item first appears. `tomllib` keeps no positions.

    This also enforces the limits, before `tomllib` runs: it needs gigabytes for one long dotted
    key. Invalid TOML is passed over here, and reported by `tomllib`.
    """
    lines: dict[KeyPath, int] = {}
    lengths = Counter[KeyPath]()  # How many items each list has had so far.
    brackets: list[tuple[str, KeyPath]] = []  # The lists and inline tables that are open.
    table: KeyPath = ()
    key: KeyPath = ()
    line, in_key, heading = 1, True, ""

    def next_item(of_list: KeyPath) -> KeyPath:
        lengths[of_list] += 1
        return (*of_list, lengths[of_list] - 1)

    for token in _TOKEN.findall(text):
        if token == "\n" and not brackets:
            key, in_key = table, True
        elif token == "[" and in_key:
            key, heading = (), heading + token
        elif token == "]" and in_key:
            table = key = next_item(key) if heading == "[[" else key
            heading = ""
            lines.setdefault(key, line)
        elif token == "=":
            in_key = False
        elif token in ("[", "{", ","):
            if token != ",":
                lines.setdefault(key, line)
                brackets.append((token, key))
            bracket, key = brackets[-1] if brackets else ("{", table)
            key, in_key = (next_item(key), False) if bracket == "[" else (key, True)
        elif token in ("]", "}"):
            del brackets[-1:]
            in_key = False
        elif token[0] not in "\n#":
            if in_key:
                # A heading such as [jobs.payload] belongs to the last of the [[jobs]].
                last_item = (lengths[key] - 1,) if key in lengths else ()
                key = (*key, *last_item, token.strip("\"'"))
            lines.setdefault(key, line)
        if len(key) > MAX_DEPTH:
            raise TeamFileError(
                f"{path}:{line}: keys, tables and lists nest at most {MAX_DEPTH} levels deep"
            )
        if len(lines) > MAX_VALUES:
            raise TeamFileError(
                f"{path}:{line}: a team file has at most {MAX_VALUES:,} keys and list items"
            )
        line += token.count("\n")
    return lines


def _syntax_error(path: Path, text: str, error: ValueError) -> str:
    # Before Python 3.14, the position is only in the message.
    found = re.search(r"\(at line (\d+), column (\d+)", str(error))
    lines = text.split("\n")
    line, column = map(int, found.groups()) if found else (text.rstrip().count("\n") + 1, 0)
    message = f"{path}:{line}: this is not valid TOML: {error}"
    # No-break spaces and curly quotes come along with pasted text, and are hard to see.
    if not (character := lines[line - 1][column - 1 : column]).isascii():
        message += f". Retype the {unicodedata.name(character, 'odd character').lower()} there."
    return message


def _without_consequences(errors: list[ErrorDetails]) -> list[ErrorDetails]:
    """A mistyped key is one mistake, although the right key is then missing too."""
    mistyped = {
        (*error["loc"][:-1], nearest_key(Team, error["loc"]))
        for error in errors[:MAX_MISTAKES_SHOWN]
        if error["type"] == "extra_forbidden"
    }
    return [each for each in errors if each["type"] != "missing" or each["loc"] not in mistyped]


def _explain_in_toml(error: ErrorDetails) -> str:
    match error["type"], error["loc"]:
        case "extra_forbidden", (_, *_, key) if key in Team.model_fields:
            return "unknown key. This key belongs at the top of the file, before the first [table]."
        case "missing" | "too_short", ("agents",):
            return "a team needs an agent: add a table such as [agents.worker], with a command"
        case "model_type", ("agents", _):
            return "expected a table. Each agent has one of its own, such as [agents.worker]"
        case "model_type", ("subagents", _):
            return "expected a table. Each type has one of its own, such as [subagents.research]"
        case "model_type", ("services", _):
            return "expected a table. Each service has one of its own, such as [services.db]"
        case "is_instance_of" | "sequence_str" | "model_type", ("jobs",) | ("jobs", _):
            return "each job is a table of its own, headed [[jobs]] with double brackets"
        case "model_type", _:
            error = {**error, "type": "dict_type"}
    return explain(error, Team)


def _report(
    path: Path, lines: Mapping[KeyPath, int], mistakes: Iterable[Mistake], total: int
) -> str:
    """A line of text for each mistake, in the order of the file."""

    def line_of(mistake: Mistake) -> int:
        key = mistake.key
        while key and key not in lines:  # A missing key is reported at its table.
            key = key[:-1]
        return lines.get(key, 1)

    shown = sorted(islice(mistakes, MAX_MISTAKES_SHOWN), key=line_of)
    report = [f"{path}:{line_of(mistake)}: {mistake}" for mistake in shown]
    if total > len(shown):
        report.append(f"{path}: and {total - len(shown)} more mistakes")
    return "\n".join(report)
