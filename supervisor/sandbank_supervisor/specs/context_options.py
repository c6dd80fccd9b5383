"""The settings of an agent's context."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class ContextOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    global_path: str | None = None
    """A file on the host whose instructions come before the project's."""
    max_bytes: int = Field(default=32768, ge=0, le=1 << 20)
    environment: dict[str, str] = {}
    """More fields for `<environment_context>`."""
    skill_paths: tuple[str, ...] | None = None
    """Folders of skills: relative ones in the sandbox, absolute ones on the host."""
    prompt_cache: bool = True
    max_tokens: int | None = Field(default=None, ge=1)
    """The size of the context window, where the model's own is unknown or too large."""
    compaction_threshold: float = Field(default=0.85, gt=0, le=1)
    protect_recent_messages: int = Field(default=10, ge=1)
    summarizer_model: Any = None
    """A pydantic-ai model or its name. By default the agent's own."""
    prune: bool = False
    target_tokens: int = Field(default=40_000, ge=0)
