"""Calling a user's function, plain or async."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def call(hook: Callable[..., T | Awaitable[T]], *args: object) -> T:
    result = hook(*args)
    return await result if inspect.isawaitable(result) else result
