"""The settings of one tool."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class ToolOptions(BaseModel):
    """One tool's settings. docs/tools.md says what each does."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    max_file_size: int | None = Field(default=None, ge=0)
    max_output_length: int | None = Field(default=None, ge=1)
    allowed_paths: Sequence[str] | None = None
    blocked_commands: Sequence[str] = ()
    needs_approval: bool | Callable[[dict[str, Any]], bool | Awaitable[bool]] = False
    strict: bool | None = None
    provider_options: Mapping[str, Any] = {}
