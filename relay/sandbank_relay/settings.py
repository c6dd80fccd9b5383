"""What an operator can set, as arguments or as `SANDBANK_*` variables."""

import ipaddress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from .home import default_home
from .limits import MIB


class StartupError(Exception):
    """The relay cannot start. The message names the cause and the way out."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _origins(value: object) -> object:
    listed = value.replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(listed, list | tuple):
        return [str(origin).rstrip("/").lower() for origin in listed]
    return listed


def _strip(value: object) -> object:
    """No header could carry the line end that a token has when it comes from a file."""
    return value.strip() if isinstance(value, str) else value


UserPath = Annotated[Path, BeforeValidator(lambda path: Path(path).expanduser())]
Token = Annotated[SecretStr, Field(min_length=16), BeforeValidator(_strip)]
CENTURY_SECONDS = 100 * 365 * 24 * 3600


class Settings(BaseSettings):
    """A relay's settings. docs/reference/relay.md describes each."""

    model_config = SettingsConfigDict(
        env_prefix="SANDBANK_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    host: str = "127.0.0.1"
    port: int = Field(default=4000, ge=0, le=65535)
    home: UserPath = Field(default_factory=default_home)
    store: str | None = Field(default=None, repr=False)
    sync: Annotated[Literal["normal", "full"], BeforeValidator(_lower)] | None = None
    redis_replicas: int | None = Field(default=None, ge=0)

    log_format: Annotated[Literal["text", "json"], BeforeValidator(_lower)] = "text"
    log_level: Annotated[Literal["info", "warning", "error"], BeforeValidator(_lower)] = "warning"

    tls_cert: UserPath | None = None
    tls_key: UserPath | None = None

    admin_token: Token | None = None
    viewer_token: Token | None = None
    allowed_origins: Annotated[list[str], NoDecode, BeforeValidator(_origins)] = []

    max_request_bytes: PositiveInt = 8 * MIB
    max_inbox_messages: PositiveInt = 10_000
    max_inbox_steer: PositiveInt = 1_000
    max_inbox_bytes: PositiveInt = 256 * MIB
    max_sessions: PositiveInt = 10_000
    max_history_events: PositiveInt = 100_000
    max_history_bytes: PositiveInt = 256 * MIB
    session_ttl: float = Field(default=CENTURY_SECONDS, gt=0, le=CENTURY_SECONDS)

    @property
    def sync_or_default(self) -> str:
        """Callers on other machines outlive a power cut here, and rely on what was confirmed."""
        return self.sync or ("normal" if is_loopback(self.host) else "full")

    @property
    def trims_dead_letters(self) -> bool:
        """Dead letters are messages that the relay has accepted, so no default removes them."""
        return not self.model_fields_set.isdisjoint(("max_history_events", "max_history_bytes"))
