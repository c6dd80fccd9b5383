"""The methods that a relay serves, and who may call each."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from .params import Reader


class Access(enum.Enum):
    WATCH = "everyone, the viewer included"
    AUDIT = "the orchestrator and the viewer"
    ACT = "agents and the orchestrator"
    MANAGE = "the orchestrator"
    OWN = "the method checks the token itself"


class Transport(enum.Flag):
    HTTP = enum.auto()
    SOCKET = enum.auto()
    BOTH = HTTP | SOCKET


@dataclass(frozen=True, slots=True)
class Method:
    name: str
    handler: Callable[[Any, Any], Any]
    params: Reader[Any]
    access: Access
    transport: Transport
    is_plan: bool  # the handler is no coroutine: it returns its one step
    group_handler: Callable[[Any, list[Any]], Any] | None = None


Handler = TypeVar("Handler", bound=Callable[[Any, Any], Any])

METHODS: dict[str, Method] = {}  # filled by importing the package `methods`


def method(
    name: str,
    access: Access,
    transport: Transport = Transport.BOTH,
    group_handler: Callable[[Any, list[Any]], Any] | None = None,
) -> Callable[[Handler], Handler]:
    """Registers `handler(call, params)`. The annotation of `params` says how to read them.

    `group_handler(call, [params, ...])` may serve consecutive calls of one batch together. It
    returns a plan whose answer lists, for each call, its result as JSON or its `RpcError`. If
    it returns None, the calls go to `handler` one by one.
    """

    def register(handler: Handler) -> Handler:
        _, params = inspect.signature(handler).parameters
        reader = Reader(get_type_hints(handler)[params])
        is_plan = not inspect.iscoroutinefunction(handler)
        METHODS[name] = Method(name, handler, reader, access, transport, is_plan, group_handler)
        return handler

    return register
