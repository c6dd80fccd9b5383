"""What an agent's work must pass to count as a success: its `result_schema`, then its `check`."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sandbank_agent import Completion
from sandbank_agent.quoting import cut
from sandbank_agent.wire import dumps, loads

from ..agents.runner import run_shell
from ..events import CheckRan, Report
from ..log import MAX_KEPT, Log
from ..sandboxes import Sandbox
from ..specs.agent import AgentSpec
from ..specs.results import schema_validator

MAX_RESULT = 1 << 20
"""Bytes of JSON in a typed result."""
MAX_MISTAKES = 10

_FENCED = re.compile(r"```(?:json)?\s*\n(.*)\n\s*```", re.DOTALL | re.IGNORECASE)


class Rejected(Exception):
    """The work is not good enough. The text is written for the agent, and for the user."""


class Review:
    def __init__(
        self, spec: AgentSpec, log: Log, emit: Callable[[Report], Awaitable[None]]
    ) -> None:
        self.is_needed = bool(spec.check or spec.schema_of_result is not None)
        """Whether there is anything to pass. The agent's own `success` is then only a proposal."""
        self.has_passed = False
        self.last_objection: str | None = None
        self.result: Any = None
        """The JSON value that has passed."""
        self._spec, self._log, self._emit = spec, log, emit

    async def objection(
        self, sandbox: Sandbox, env: Mapping[str, str], answer: str, result: Any = None
    ) -> str | None:
        """Why the work is not accepted, or None. Without a `result`, the `answer` stands for it."""
        self.has_passed = False
        try:
            if self._spec.schema_of_result is not None:
                result = self._valid(_parsed(answer) if result is None else result)
            if self._spec.check:
                await self._run_check(self._spec.check, sandbox, env)
        except Rejected as rejection:
            self.last_objection = str(rejection)
        else:
            self.has_passed, self.last_objection, self.result = True, None, result
        return self.last_objection

    def typed(self, completion: Completion) -> Any:
        """The completion's result, as an instance of the agent's `output_type` if it has one."""
        if self._spec.output_type is None or completion.status != "success":
            return completion.result
        try:
            return TypeAdapter(self._spec.output_type).validate_json(dumps(completion.result))
        except ValidationError:  # An operator gave the result, or a secret in it was hidden.
            return completion.result

    def _valid(self, result: Any) -> Any:
        if len(encoded := dumps(result)) > MAX_RESULT:
            raise Rejected(
                f"the result has {len(encoded):,} bytes, but the limit is {MAX_RESULT:,}"
            )
        if self._spec.output_type is None:
            errors = schema_validator(self._spec.result_schema or {}).iter_errors(result)
            mistakes = [f"{error.json_path}: {error.message}" for error in errors]
        else:
            mistakes = _mistakes_for(self._spec.output_type, encoded)
        if mistakes:
            lines = (cut(mistake, 300) for mistake in mistakes[:MAX_MISTAKES])
            raise Rejected("\n".join(["the result does not fit its schema", *lines]))
        return result

    async def _run_check(self, line: str, sandbox: Sandbox, env: Mapping[str, str]) -> None:
        # The check runs the agent's code, which could use the token to bypass the policy.
        env = {name: value for name, value in env.items() if name != "SANDBANK_AUTH_TOKEN"}
        self._log.note(f"running the check: {line}")
        status = await run_shell(sandbox, line, env, self._log)
        output = self._log.tail(MAX_KEPT)
        await self._emit(CheckRan(line, status.ok, None if status.ok else self._log.tail()))
        if not status.ok:
            raise Rejected(f"the check {line!r} failed with {status}\n{output}".rstrip())


def _parsed(answer: str) -> Any:
    """Parse an answer as JSON, without any Markdown fence or byte order mark around it."""
    text = answer.removeprefix("\ufeff").strip()
    try:
        return loads(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
    except (ValueError, RecursionError) as error:
        where = f" ({error})" if isinstance(error, json.JSONDecodeError) else ""
        raise Rejected(f"the result must be JSON alone, and is not{where}") from None


def _mistakes_for(output_type: Any, encoded: bytes) -> list[str]:
    try:
        TypeAdapter(output_type).validate_json(encoded)
    except ValidationError as failure:
        return [
            f"{'.'.join(map(str, ['$', *error['loc']]))}: {error['msg']}"
            for error in failure.errors()
        ]
    return []
