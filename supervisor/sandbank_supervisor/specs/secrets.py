"""The option `secrets`: API keys that a sandbox can use but cannot read."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PlainValidator

from .base import Spec


@dataclass(frozen=True, kw_only=True)
class ModelService:
    """A model provider whose key is known by name. The variables are those that its SDK reads."""

    provider: str
    """Its name in the price list."""
    default_url: str
    url_variable: str
    key_headers: tuple[str, ...]
    key_parameter: str | None = None
    custom_headers_variable: str
    header_separator: str = r"\n"
    """A regular expression for what stands between two custom headers."""
    header_variables: Mapping[str, str] = field(default_factory=dict)
    """Headers that each have a variable of their own."""


_ANTHROPIC = ModelService(
    provider="anthropic",
    default_url="https://api.anthropic.com",
    url_variable="ANTHROPIC_BASE_URL",
    key_headers=("x-api-key", "authorization"),
    custom_headers_variable="ANTHROPIC_CUSTOM_HEADERS",
)
_OPENAI = ModelService(
    provider="openai",
    default_url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    key_headers=("authorization", "api-key"),
    custom_headers_variable="OPENAI_CUSTOM_HEADERS",
    header_variables={
        "OpenAI-Organization": "OPENAI_ORG_ID",
        "OpenAI-Project": "OPENAI_PROJECT_ID",
    },
)
_GEMINI = ModelService(
    provider="google",
    default_url="https://generativelanguage.googleapis.com",
    url_variable="GOOGLE_GEMINI_BASE_URL",
    key_headers=("x-goog-api-key", "authorization"),
    key_parameter="key",
    custom_headers_variable="GEMINI_CLI_CUSTOM_HEADERS",
    header_separator=r"\n|,(?=\s*[\w-]+:)",
)
MODEL_KEYS = {
    "ANTHROPIC_API_KEY": _ANTHROPIC,
    "ANTHROPIC_AUTH_TOKEN": _ANTHROPIC,
    "OPENAI_API_KEY": _OPENAI,
    "GEMINI_API_KEY": _GEMINI,
    "GOOGLE_API_KEY": _GEMINI,
}


def check_base_url(url: str) -> str:
    """The sandbox sees all of the URL but its host, so the URL must not hold a credential."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[^\s?#*]+", url) or "@" in parts.netloc:
        raise ValueError(
            "expected a URL with a host, starting with http or https, and with no login or query"
        )
    return url


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or name.startswith("SANDBANK_"):
        raise ValueError("expected the name of a variable of your own, such as GITHUB_TOKEN")
    return name


def _other_than_a_model_key(name: str) -> str:
    if service := MODEL_KEYS.get(name):
        raise ValueError(
            f'write just "{name}" instead of a table, so that its use counts against the budget. '
            f"For another server, set {service.url_variable}"
        )
    return name


def _token(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
        raise ValueError("expected a name made of letters, digits, '-', '_' or '.'")
    return name


def _request_pattern(pattern: str) -> str:
    if not re.fullmatch(r"([A-Z]+|\*) /[^\s?#]*", pattern):
        raise ValueError('expected a method and a path, such as "GET /repos/me/**"')
    return pattern


class ApiSecret(Spec):
    """The key of any HTTP API. Its use does not count against the budget."""

    name: Annotated[str, AfterValidator(_variable), AfterValidator(_other_than_a_model_key)]
    """The variable that holds the key. In the sandbox, it holds a substitute."""
    url: Annotated[str, AfterValidator(check_base_url)]
    """The API's base URL. The key is sent to this URL and those below it, and nowhere else."""
    url_variable: Annotated[str, AfterValidator(_variable)]
    """The variable that tells the sandbox which base URL to use."""
    header: Annotated[str, AfterValidator(_token)] = "Authorization"
    """The header in which programs send the key."""
    query_parameter: Annotated[str, AfterValidator(_token)] | None = None
    """The parameter of the URL in which programs send the key, for an API that takes it there."""
    allow: Sequence[Annotated[str, AfterValidator(_request_pattern)]] = Field(
        default=("* /**",), min_length=1
    )
    """The requests that may pass, such as "GET /repos/me/**". The paths are relative to `url`."""


def _model_key(value: str) -> str:
    if value in MODEL_KEYS:
        return value
    # The value is never repeated, because it may be the key itself.
    if nearest := difflib.get_close_matches(value.upper(), MODEL_KEYS, n=1, cutoff=0.85):
        raise ValueError(f'this key is not known by name. Did you mean "{nearest[0]}"?')
    raise ValueError(
        f"the keys known by name are {', '.join(MODEL_KEYS)}. For any other, write a table: "
        '{ name = "GITHUB_TOKEN", url = "https://api.github.com", '
        'url_variable = "GITHUB_API_URL" }'
    )


Secret = str | ApiSecret
"""The name of a model provider's key, or a table for any other API."""


def _name_or_table(value: object) -> Secret:
    """Checks only the form that was given, where a union would report the mistakes of both."""
    if isinstance(value, str):
        return _model_key(value)
    if not isinstance(value, dict | ApiSecret):
        raise ValueError("expected a key's name, or a table")
    return ApiSecret.model_validate(value)


SecretOption = Annotated[
    ApiSecret | str, PlainValidator(_name_or_table, json_schema_input_type=ApiSecret | str)
]


def name_of(secret: Secret) -> str:
    return secret if isinstance(secret, str) else secret.name


def url_variable_of(secret: Secret) -> str:
    return MODEL_KEYS[secret].url_variable if isinstance(secret, str) else secret.url_variable


def check_variables(secrets: Sequence[Secret], env: Sequence[str], passed: Sequence[str]) -> None:
    """Raise ValueError if two options would set the same variable in the sandbox."""
    taken = dict.fromkeys(env, "`env`")
    for secret in secrets:
        if (name := name_of(secret)) in passed:
            raise ValueError(
                f"{name} is in `secrets`, which keeps it out of the sandbox: "
                "remove it from `pass_env`"
            )
        for variable in (name, url_variable_of(secret)):
            if variable in taken:
                raise ValueError(
                    f"{variable} is set by {name} in `secrets` and by {taken[variable]}"
                )
            taken[variable] = f"{name} in `secrets`"


def why_unset(name: str) -> str:
    """Says that a variable is not set, and names the one that was probably meant."""
    others = [other for other in os.environ if other != name]
    nearest = difflib.get_close_matches(name.upper(), others, n=1, cutoff=0.85)
    return f"{name} is not set" + (f" (did you mean {nearest[0]}?)" if nearest else "")
