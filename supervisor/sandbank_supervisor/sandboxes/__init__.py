"""Sandboxes and their providers. They work without a session."""

from .choice import Choice, Needs, Scheduler, choose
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
from .options import Mount, Options, Overlay
from .process import ExecResult, ExitStatus, Process, Terminal
from .registry import provider_named, provider_names
from .sandbox import Provider, Sandbox

__all__ = [
    "CapabilityNotSupported",
    "Choice",
    "ExecResult",
    "ExecTimeout",
    "ExitStatus",
    "Mount",
    "Needs",
    "NoUsableProvider",
    "Options",
    "Overlay",
    "Process",
    "Provider",
    "ProviderError",
    "RateLimited",
    "Sandbox",
    "SandboxError",
    "SandboxNotFound",
    "Scheduler",
    "Terminal",
    "UnknownProvider",
    "UnsupportedOption",
    "WrongState",
    "choose",
    "provider_named",
    "provider_names",
]
