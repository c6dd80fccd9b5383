"""Gives a sandbox the use of API keys, and explains what the sandbox can and cannot reach."""

import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol
from urllib.parse import urlsplit

from ..errors import SupervisorError
from ..events import NetworkRefusal, Report
from ..redaction import Redactor
from ..sandboxes import Sandbox
from ..sandboxes.gateway import Key, Refusal
from ..specs.budget import Budget, Usage
from ..specs.secrets import (
    MODEL_KEYS,
    ModelService,
    Secret,
    check_base_url,
    name_of,
    url_variable_of,
    why_unset,
)
from .metering import PATHS, Meter, load_prices

MAX_REFUSALS_SHOWN = 5

_HEADER = re.compile(r"\s*(?P<name>[\w-]+)\s*:\s*(?P<value>[ -~]*?)\s*", re.ASCII)


class Service(Protocol):
    """One of the team's services, which appears on the sandbox's loopback."""

    name: str
    port: int
    failure: str | None


class Access:
    """Connects one sandbox to the services whose keys it may use, and watches its gateway."""

    def __init__(
        self,
        sandbox: Sandbox,
        network: bool | Sequence[str] | None,
        *,
        budget: Budget,
        charge: Callable[[Usage], Awaitable[None]],
        emit: Callable[[Report], Awaitable[None]],
        redactor: Redactor,
    ) -> None:
        self.meter = Meter(budget, charge)
        self._sandbox, self._network, self._emit, self._redactor = sandbox, network, emit, redactor
        self.services: Sequence[Service] = ()
        self._secrets: list[Secret] = []
        self._refused: dict[str, None] = {}
        sandbox.on_refusal(self._note_refusal)

    async def add_secret(self, secret: Secret) -> dict[str, str]:
        """Let the sandbox's commands use a key.

        Returns two variables: a substitute for the key, and the base URL at which it works.
        """
        name, url_variable = name_of(secret), url_variable_of(secret)
        if secret not in self._secrets:
            url, key = read_secret(secret)
            key.add_to(self._redactor)
            if isinstance(secret, str):
                await load_prices()
                meter = partial(self.meter.request, MODEL_KEYS[secret].provider, _base_path(url))
                key = replace(key, meter=meter)
            inside = await self._sandbox.reach(url, key)
            self._sandbox.variables |= {name: key.substitute, url_variable: inside}
            self._secrets.append(secret)
        return {variable: self._sandbox.variables[variable] for variable in (name, url_variable)}

    def describe(self) -> str:
        """Tells a model what its sandbox can reach, so that it wastes no steps on finding out."""
        if not isinstance(self._network, bool | None):
            text = f"The sandbox can reach only these hosts: {', '.join(self._network)}."
            if not self._sandbox.has_network:
                text += " Programs are set up to use the proxy that leads to them."
        elif self._network is False or not self._sandbox.has_network:
            text = "The sandbox has no network, so it cannot download or install anything."
        else:
            text = "The sandbox can use the network."
        if not self._sandbox.provider.isolates:
            text += (
                " It is not isolated: commands run on the user's machine with the user's "
                "permissions, so change nothing outside your working folder unless you are told to."
            )
        for secret in self._secrets:
            name, url = name_of(secret), url_variable_of(secret)
            text += f" The API at ${url} can be called with ${name}, which works only there."
        for service in self.services:
            text += f" The service {service.name} listens at 127.0.0.1:{service.port}."
        return text

    def explain_failure(self, summary: str) -> str:
        """Add the gateway's refusals to `summary`, since many programs show only "403".

        Raises BudgetExhausted if a model call was refused because the budget was spent.
        """
        if self.meter.exhausted:
            raise self.meter.exhausted
        down = [f"[Meanwhile {service.failure}]" for service in self.services if service.failure]
        return "\n".join([summary, *self.take_refusals(), *down])

    def take_refusals(self) -> list[str]:
        """A line for each of the latest refusals. Each refusal is returned only once."""
        reasons, self._refused = self._refused, {}
        return [f"[The sandbox's gateway refused a request: {reason}]" for reason in reasons]

    async def _note_refusal(self, refusal: Refusal) -> None:
        self._refused[refusal.reason] = None
        if len(self._refused) > MAX_REFUSALS_SHOWN:
            del self._refused[next(iter(self._refused))]
        await self._emit(NetworkRefusal(*refusal))


def first_key_set(names: Iterable[str], secrets: Sequence[Secret]) -> str | None:
    """The first of these model keys that the supervisor has.

    A key in the agent's `secrets` goes first, because the service's base URL already leads to it.
    """
    names = sorted(names, key=lambda name: name not in secrets)
    return next((name for name in names if os.environ.get(name, "").strip()), None)


def without_keys(env: Mapping[str, str], keys: Iterable[str]) -> dict[str, str]:
    """`env` without any key for the services that the sandbox will reach through these `keys`."""
    services = [MODEL_KEYS[name] for name in keys]
    return {name: value for name, value in env.items() if MODEL_KEYS.get(name) not in services}


def read_secret(secret: Secret) -> tuple[str, Key]:
    """A secret's base URL and its key, from the supervisor's variables. Raises SupervisorError."""
    name = name_of(secret)
    if not (value := os.environ.get(name, "").strip()):
        raise SupervisorError(f"{why_unset(name)}: set it, or remove it from `secrets`")
    if not re.fullmatch(r"[!-~]+", value):
        raise SupervisorError(f"check {name}: a key has only visible ASCII characters")
    if not isinstance(secret, str):
        base = _base_path(secret.url)
        allowed = [pattern.replace(" ", f" {base}", 1) for pattern in secret.allow]
        return secret.url, Key(value, allowed, [secret.header], secret.query_parameter)

    service = MODEL_KEYS[secret]
    url = os.environ.get(service.url_variable, "").strip() or service.default_url
    try:
        base = _base_path(check_base_url(url))
    except ValueError as error:
        raise SupervisorError(f"check {service.url_variable}: {error}") from None
    allowed = [f"POST {base}{path}" for path in PATHS[service.provider]]
    return url, Key(
        value, allowed, service.key_headers, service.key_parameter, _custom_headers(service)
    )


def _base_path(url: str) -> str:
    return urlsplit(url).path.rstrip("/")


def _custom_headers(service: ModelService) -> list[tuple[str, str]]:
    lines = {
        variable: [f"{name}: {value}"]
        for name, variable in service.header_variables.items()
        if (value := os.environ.get(variable))
    }
    variable = service.custom_headers_variable
    lines[variable] = re.split(service.header_separator, os.environ.get(variable, ""))
    headers = []
    for variable in lines:
        for line in filter(str.strip, lines[variable]):
            if not (header := _HEADER.fullmatch(line)):
                raise SupervisorError(f"check {variable}: a header is `Name: value`, in ASCII")
            headers.append((header["name"], header["value"]))
    return headers
