"""Sandboxes and their providers. They work without a session."""

from .choice import PROVIDER_NAMES, Choice, check_provider_name, choose, provider_named
from .errors import (
    CapabilityNotSupported,
    ExecTimeout,
    NoUsableProvider,
    ProviderError,
    RateLimited,
    SandboxError,
    SandboxNotFound,
    UnknownProvider,
    UnsupportedOption,
    WrongState,
)
from .process import ExecResult, ExitStatus, Process
from .provider import Mount, Options, Provider
from .sandbox import Sandbox

__all__ = [
    "PROVIDER_NAMES",
    "CapabilityNotSupported",
    "Choice",
    "ExecResult",
    "ExecTimeout",
    "ExitStatus",
    "Mount",
    "NoUsableProvider",
    "Options",
    "Process",
    "Provider",
    "ProviderError",
    "RateLimited",
    "Sandbox",
    "SandboxError",
    "SandboxNotFound",
    "UnknownProvider",
    "UnsupportedOption",
    "WrongState",
    "check_provider_name",
    "choose",
    "provider_named",
]
