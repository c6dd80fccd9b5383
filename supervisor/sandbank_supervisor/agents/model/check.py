"""Checks, before anything starts, that a model agent can work."""

import asyncio
import difflib
import os
import pkgutil
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from ...errors import SupervisorError
from ...specs.budget import Budget
from ...specs.tools import WEB_KEY, WEB_TOOLS

if TYPE_CHECKING:
    from pydantic_ai.exceptions import ModelAPIError
    from pydantic_ai.models import Model

KEY_REFUSED = "the model's provider refused the key"
_KEY_VARIABLES = {
    "google": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "gateway": ("PYDANTIC_AI_GATEWAY_API_KEY",),
}
"""The providers that do not simply read PROVIDER_API_KEY."""


async def check_model(name: str, budget: Budget) -> None:
    """Raise SupervisorError if the model is unknown, or lacks its package, its key or a price."""
    from ...pricing import require_price

    async with await load_model(name) as model:
        await asyncio.to_thread(
            require_price, budget, model.system, model.model_name, model.base_url
        )


def explain_refused_key(model: object, error: "ModelAPIError") -> str:
    """Names the key's variable, unless the user made the model in code and gave it its key."""
    variable = None
    if isinstance(model, str) and model.endswith(error.model_name):
        provider = re.split("[-/:]", model)[0]
        names = _KEY_VARIABLES.get(provider, (f"{provider.upper()}_API_KEY",))
        variable = next(filter(os.environ.get, names), None)
    answer = error.body or error.message
    for key in ("error", "message"):
        answer = answer.get(key, answer) if isinstance(answer, dict) else answer
    which = f"in {variable}" if variable else f"for {error.model_name}"
    return f"{KEY_REFUSED} {which}. Set a valid key, and try again. The provider said: {answer}"


def check_tools(names: Collection[str]) -> None:
    for tool in WEB_TOOLS:
        if tool in names and not os.environ.get(WEB_KEY):
            raise SupervisorError(f"{tool} needs a key for Parallel's API: set {WEB_KEY}")


def check_settings(settings: Mapping[str, object]) -> None:
    """Refuses mistyped keys, which pydantic-ai would ignore. A provider's own keys all pass."""
    from pydantic_ai.settings import ModelSettings

    types = get_type_hints(ModelSettings)
    for key, value in settings.items():
        if key in types:
            adapter = TypeAdapter[Any](types[key] | None, config={"arbitrary_types_allowed": True})
            try:
                adapter.validate_python(value, strict=True)
            except ValidationError as error:
                problems = " or ".join(
                    each["msg"].removeprefix("Input ") for each in error.errors()
                )
                raise SupervisorError(f"`model_settings.{key}` {problems}") from None
        elif not _names_a_provider(key):
            nearest = difflib.get_close_matches(key.lower(), types, n=1)
            advice = (
                f"Did you mean {nearest[0]!r}?" if nearest else f"The keys are: {', '.join(types)}"
            )
            raise SupervisorError(f"`model_settings` has the unknown key {key!r}. {advice}")


def _names_a_provider(key: str) -> bool:
    from pydantic_ai import models

    return any(key.startswith(f"{each.name}_") for each in pkgutil.iter_modules(models.__path__))


async def load_model(name: str) -> "Model":
    """This sends no request. The imports take seconds, so they run in a thread."""
    return await asyncio.to_thread(_load, name)


def _load(name: str) -> "Model":
    os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")
    from pydantic_ai.models import infer_model

    try:
        return infer_model(name)
    except Exception as error:  # Each provider's SDK has errors of its own for a missing key.
        # What follows the name of the variable is advice for callers of pydantic-ai.
        cause = str(error).partition(" or pass it via ")[0]
        form = "" if ":" in name else ". A name has the form PROVIDER:MODEL"
        raise SupervisorError(f"model {name!r} cannot be used: {cause}{form}") from error
