"""Which paths a file tool may use, and what it asks of the policy for them."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from ...policy import Need
from ...policy.paths import within
from .place import Place
from .tool import Call, ToolError

WILDCARD = re.compile(r"[*?\[{]")


@dataclass(frozen=True)
class Located:
    path: str
    """Absolute, and free of `..` and links."""
    allows: Callable[[str], bool]
    """Whether the tool may use another such path."""


def split_glob(pattern: str) -> tuple[str, str]:
    """The folder before the first segment with a wildcard, and the rest."""
    parts = PurePosixPath(pattern).parts
    fixed = next((n for n, part in enumerate(parts) if WILDCARD.search(part)), len(parts))
    return str(PurePosixPath(*parts[:fixed])), "/".join(parts[fixed:])


async def locate(path: str, call: Call, *, to_search: bool = False) -> Located:
    """Resolve `path`, and refuse it outside `allowed_paths`.

    A search may start in any folder that can hold allowed files, and must then filter its finds.
    """
    allowed = call.options.allowed_paths
    globs = [split_glob(pattern) for pattern in allowed or ()]
    real, *folders = await call.place.resolve(path, *(folder for folder, _ in globs))
    rules = [(folder, rest) for folder, (_, rest) in zip(folders, globs, strict=True)]

    def allows(found: str) -> bool:
        return allowed is None or any(within(found, [rest or "."], base) for base, rest in rules)

    may_hold = to_search and any(
        PurePosixPath(base).is_relative_to(real)
        or (rest and PurePosixPath(real).is_relative_to(base))
        for base, rest in rules
    )
    if not (allows(real) or may_hold):
        raise ToolError(
            f"{path} is outside the allowed paths ({', '.join(allowed or ['there are none'])})."
        )
    return Located(real, allows)


def needs_path(action: str, parameter: str) -> Callable[[Any, Place], Awaitable[list[Need]]]:
    async def needs(args: Any, place: Place) -> list[Need]:
        (real,) = await place.resolve(getattr(args, parameter))
        return [Need(kind="workspace.path", action=action, scope=real)]

    return needs
