"""The client that an agent uses to reach its team: messages, shared context and its result.

Names load on first use, so that `sandbank-agent` pays only for what a command needs. For the
same reason the modules on its path define TYPE_CHECKING themselves and do not import `typing`.
"""

from .errors import (
    AgentCompleted,
    ArtifactRefused,
    BudgetSpent,
    CertificateError,
    ClaimLost,
    ClientClosed,
    ConfigError,
    Conflict,
    DeadLetter,
    Forbidden,
    InboxFull,
    InvalidParams,
    InvalidPayload,
    LimitReached,
    LockLost,
    MethodNotFound,
    NotFound,
    ProtocolError,
    ProxyError,
    RecipientGone,
    RelayError,
    Reserved,
    SandbankError,
    SessionClosed,
    TaskRefused,
    TooLarge,
    Unauthorized,
    Unavailable,
    UnknownRecipient,
)

__all__ = [
    "AgentCompleted",
    "AgentInfo",
    "ArtifactRefused",
    "AsyncClient",
    "BlockingContext",
    "BlockingJob",
    "BlockingMessage",
    "BudgetSpent",
    "CertificateError",
    "Change",
    "ClaimLost",
    "Client",
    "ClientClosed",
    "Completion",
    "ConfigError",
    "Conflict",
    "Context",
    "DeadLetter",
    "Forbidden",
    "HeldLock",
    "InboxFull",
    "InvalidParams",
    "InvalidPayload",
    "Job",
    "JobInfo",
    "LimitReached",
    "LockLost",
    "Message",
    "MethodNotFound",
    "NotFound",
    "ProtocolError",
    "ProxyError",
    "RecipientGone",
    "RelayError",
    "Reserved",
    "SandbankError",
    "SessionClosed",
    "TaskRefused",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "UnknownRecipient",
    "connect",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .blocking import BlockingContext, BlockingJob, BlockingMessage, Client
    from .client import AsyncClient, connect
    from .context import Context
    from .inbox import Message
    from .jobs import Job
    from .locks import HeldLock
    from .records import AgentInfo, Change, Completion, JobInfo
else:
    _LAZY = {
        ".blocking": ("BlockingContext", "BlockingJob", "BlockingMessage", "Client"),
        ".client": ("AsyncClient", "connect"),
        ".context": ("Context",),
        ".inbox": ("Message",),
        ".jobs": ("Job",),
        ".locks": ("HeldLock",),
        ".records": ("AgentInfo", "Change", "Completion", "JobInfo"),
    }

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _LAZY.items():
            if name in names:
                return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
