"""Hides secrets in everything that the supervisor derives from the output of agents."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from sandbank_agent import Completion

PLACEHOLDER = "[secret]"
SHORTEST_SECRET = 8
"""Characters. A shorter value would also match ordinary text."""

_MAYBE_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL", re.IGNORECASE)
_SURELY_SECRET = re.compile(
    "((API|ACCESS|AUTH|DEPLOY|ENCRYPTION|MASTER|PRIVATE|SECRET|SIGNING)_?KEY"
    "|TOKEN|SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL)(?![A-Z])"
    # A name such as PASSWORD_FILE says where a secret is, or how it is used.
    "(?!.*_(FILE|PATH|DIR|URL|ENDPOINT|NAME|ID|FIELD|HEADER|TYPE|LIMIT|BUDGET|TTL)$)",
    re.IGNORECASE,
)
_WORD = re.compile(r"([a-z]{1,15}|[A-Z]{1,15}|[a-z]{0,15}([A-Z][a-z]{1,15}){1,4})\d{0,2}|\d{1,8}")
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^/\s]+)@")


class Redactor:
    """Knows the secrets of one run, and replaces each with `[secret]`.

    It has two strengths. `redact` is for text that people and models read, and also hides the
    secrets of the supervisor's own environment. `redact_data` is for a command's result, which a
    program may parse, and hides only the secrets that an agent of the run was given.
    """

    def __init__(self) -> None:
        # Each list has the longest first, because one secret may contain another.
        self._given: list[bytes] = []
        self._all: list[bytes] = []

    @classmethod
    def of_this_process(cls) -> "Redactor":
        """For a process that watches a run, and probably has the same secrets as its supervisor."""
        redactor = cls()
        redactor.add_environment({})
        return redactor

    def add_secret(self, value: str) -> None:
        """Hide `value` everywhere from now on, whatever it looks like."""
        self._given = _with_spellings(self._given, [value])
        self._all = _with_spellings(self._all, [value])

    def add_environment(self, variables: Mapping[str, str]) -> None:
        """Learn the secrets among an agent's variables, and among the supervisor's own."""
        for value in _secrets_in(variables):
            self.add_secret(value)
        self._all = _with_spellings(self._all, _secrets_in(os.environ))

    def redact(self, text: str) -> str:
        """Hide every known secret. The result is always valid Unicode."""
        return _hide(text.encode(errors="backslashreplace"), self._all).decode()

    def redact_data(self, value: Any) -> Any:
        """Hide the secrets that agents were given, in a text or in each string of JSON data."""
        return _map_strings(self._redact_given, value) if self._given else value

    def redact_texts(self, value: Any) -> Any:
        """As `redact`, for each string of JSON data that a person will read."""
        return _map_strings(self.redact, value)

    def _redact_given(self, text: str) -> str:
        return _hide(_encode(text), self._given).decode(errors="surrogatepass")

    def redact_summary(self, status: str, summary: str) -> str:
        """The summary of a success is a result, and any other summary is a message."""
        return str(self.redact_data(summary)) if status == "success" else self.redact(summary)

    def redact_completion(self, completion: Completion) -> Completion:
        summary = completion.summary and self.redact_summary(completion.status, completion.summary)
        return replace(completion, summary=summary, result=self.redact_data(completion.result))

    def redact_chunk(
        self, chunk: bytes, *, last: bool = False, is_data: bool = True
    ) -> tuple[bytes, bytes]:
        """Redact a part of a stream, as `redact_data` does or else as `redact` does.

        Returns the safe bytes, and the rest, which may be the beginning of a secret. Put the rest
        in front of the stream's next chunk.
        """
        secrets, end = self._given if is_data else self._all, len(chunk)
        if not last:
            end = min((_unfinished(secret, chunk) for secret in secrets), default=end)
            for secret in secrets:  # Never cut through a secret that is there in full.
                start = chunk.find(secret, max(0, end - len(secret) + 1))
                if 0 <= start < end:
                    end = start + len(secret)
        return _hide(chunk[:end], secrets), chunk[end:]


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    # `map` and `partial` add no Python frames, so data may be nested as deeply as JSON allows.
    inner = partial(_map_strings, change)
    if isinstance(value, list):
        return list(map(inner, value))
    if isinstance(value, dict):
        return dict(zip(map(inner, value), map(inner, value.values()), strict=True))
    return change(value) if isinstance(value, str) else value


def _secrets_in(variables: Mapping[str, str]) -> list[str]:
    """If a name only may be a secret's, its value decides: `SORT_KEY=created_at` is no secret."""
    found = []
    for name, value in variables.items():
        if _SURELY_SECRET.search(name) or (_MAYBE_SECRET.search(name) and not _is_words(value)):
            found.append(value)
        for password in _PASSWORD_IN_URL.findall(value):
            found += [password, unquote(password)]
    return [value for value in found if len(value.strip()) >= SHORTEST_SECRET]


def _is_words(value: str) -> bool:
    """Whether `value` consists of words and small numbers, as a name, a date or a path does."""
    return all(_WORD.fullmatch(part) for part in re.findall(r"[^\W_]+", value))


def _with_spellings(known: list[bytes], values: Iterable[str]) -> list[bytes]:
    """Add each value as it is, and as JSON, a URL and the shell's `set -x` would write it."""
    spellings = set(known)
    for value in filter(None, map(str.strip, values)):
        in_json, in_url = json.dumps(value)[1:-1], quote(_encode(value), safe="")
        spellings.update(map(_encode, (value, in_json, in_url, value.replace("'", "'\\''"))))
    return sorted(spellings, key=len, reverse=True)


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _hide(data: bytes, secrets: list[bytes]) -> bytes:
    for secret in secrets:
        data = data.replace(secret, PLACEHOLDER.encode())
    return data


def _unfinished(secret: bytes, chunk: bytes) -> int:
    """Where `secret` may begin and go on past the end of `chunk`, or else the chunk's length."""
    start = max(0, len(chunk) - len(secret) + 1)
    while (start := chunk.find(secret[:1], start)) >= 0:
        if secret.startswith(chunk[start:]):
            return start
        start += 1
    return len(chunk)
