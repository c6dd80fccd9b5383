"""The declaration of a tool, and the context that each call of it receives."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from sandbank_agent.tools import Result as Result
from sandbank_agent.tools import ToolError as ToolError

from ...policy import Need
from ...specs.tools import ToolOptions
from .executor import Executor
from .seen import SeenFiles


class Parameters(BaseModel):
    """A tool's input. An optional parameter may be null, and an unknown name is an error."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        required = {name for name, each in cls.model_fields.items() if each.is_required()}
        return {k: value for k, value in given.items() if value is not None or k in required}


P = TypeVar("P", bound=Parameters)


@dataclass
class Call:
    executor: Executor
    options: ToolOptions
    timeout: float
    seen: SeenFiles
    room: int | None = None
    """How many characters a result may have as JSON before it is cut, if there is a limit."""
    partial_result: Callable[[], Result] | None = None
    """A tool sets this to provide its partial result if the call is interrupted."""


@dataclass(frozen=True)
class Tool(Generic[P]):
    """A tool for `Tools`. `run` returns a dictionary for the model, or raises `ToolError`."""

    name: str
    description: str
    parameters: type[P]
    run: Callable[[P, Call], Awaitable[Result]]
    hint: str = field(default="", kw_only=True)
    """One line for the system prompt."""
    describe_limits: Callable[[Call], str] | None = field(default=None, kw_only=True)
    """Returns a sentence for the description, about limits that depend on the tool's options."""
    needs: Callable[[P, Executor], Awaitable[list[Need]]] | None = field(default=None, kw_only=True)
    """Returns the permissions that a policy must grant for a call."""
    diff: Callable[[P, Call], Awaitable[str]] | None = field(default=None, kw_only=True)
    """Returns what a call would change, for the person who is asked to approve it."""
    changes_files: bool = field(default=False, kw_only=True)
    """If true, the tool runs alone, is refused in plan mode, and clears cached results."""
    reads_files: bool = field(default=True, kw_only=True)
    """Whether the tool's cached results are cleared when the files change."""
    times_itself: bool = field(default=False, kw_only=True)
    """If true, `Call.timeout` is not enforced, because the tool has its own limit or needs none."""
    max_output_length: int | None = field(default=None, kw_only=True)

    def parse(self, args: Any) -> P:
        try:
            return self.parameters.model_validate(args)
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, problem['loc'])) or 'input'}: {problem['msg']}"
                for problem in error.errors()[:10]
            )
            names = ", ".join(f.alias or n for n, f in self.parameters.model_fields.items())
            raise ToolError(f"Bad input for {self.name} ({problems}). It takes: {names}.") from None

    def schema(self) -> dict[str, Any]:
        """The JSON schema of its input, in which every optional parameter accepts null."""
        schema: dict[str, Any] = json.loads(_schema_of(self.parameters))
        del schema["title"]
        for name, entry in schema["properties"].items():
            entry.pop("title", None)
            if name not in schema.get("required", ()) and "anyOf" not in entry:
                notes = {key: entry.pop(key) for key in ("description", "default") if key in entry}
                schema["properties"][name] = {"anyOf": [entry, {"type": "null"}], **notes}
        return schema


@lru_cache(maxsize=256)
def _schema_of(parameters: type[Parameters]) -> str:
    """Cached, because every agent needs the same schemas and each takes a millisecond to build."""
    return json.dumps(parameters.model_json_schema())
