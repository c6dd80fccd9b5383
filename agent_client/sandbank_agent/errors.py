"""The client's exceptions, and its warnings."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class SandbankError(Exception):
    """The base class of every error that the client raises."""


class ConfigError(SandbankError, ValueError):
    """An argument or a SANDBANK_* variable is missing or unusable."""


class InvalidPayload(SandbankError, ValueError):
    """A value cannot be written as JSON. Nothing was sent."""


class ClientClosed(SandbankError):
    """The client was closed before the call was answered."""


class ProtocolError(SandbankError):
    """The server that answered is not a relay."""


class CertificateError(SandbankError):
    """The relay's certificate cannot be trusted. Nothing was sent to it. Never retried."""


class ProxyError(SandbankError):
    """The proxy that the environment names refused the connection. Never retried."""


class LockLost(SandbankError):
    """Another agent may have held the path while the `with` block ran."""


class ClaimLost(SandbankError):
    """The job went back to the board, so this attempt's outcome does not count."""


class ArtifactRefused(SandbankError):
    """The supervisor did not move an artifact, for the reason in the message."""


class TaskRefused(SandbankError):
    """A Task did not start, because of a limit or because its caller may not request it."""


class RelayError(SandbankError):
    """The relay refused a call. Each reason that this client knows has a subclass."""

    reason: str | None = None

    def __init__(self, message: str, code: int = -32000, data: dict[str, Any] | None = None):
        super().__init__(message)
        self.code = code
        self.data = data or {}
        self.reason = self.data.get("reason", self.reason)


class Unauthorized(RelayError):
    """The session, name or token is wrong, or was revoked. Never retried."""

    reason = "unauthorized"


class Forbidden(RelayError):
    """This token may not make that call."""

    reason = "forbidden"


class Unavailable(RelayError):
    """Retrying did not help within `retry_for`. The call may or may not have taken effect."""

    reason = "unavailable"


class TooLarge(RelayError):
    """The request is larger than the relay takes."""

    reason = "too_large"


class Conflict(RelayError):
    """The name is taken, or the key has another version."""

    reason = "conflict"


class Reserved(RelayError):
    """No agent may have that name."""

    reason = "reserved"


class SessionClosed(RelayError):
    """The session is closed, and can only be read."""

    reason = "closed"


class NotFound(RelayError):
    """The call names something that never existed."""

    reason = "not_found"


class AgentCompleted(RelayError):
    """The call needs an agent that is still running."""

    reason = "completed"


class UnknownRecipient(RelayError):
    """No agent has that name."""

    reason = "unknown_recipient"

    @property
    def known(self) -> list[str]:
        """The names that do exist."""
        return list(self.data.get("known", ()))

    def __str__(self) -> str:
        message = super().__str__()
        if all(name in message for name in self.known):
            return message
        return f"{message} (known names: {', '.join(self.known)})"


class RecipientGone(RelayError):
    """The recipient has completed, or restarted without answering."""

    reason = "recipient_gone"


class DeadLetter(RelayError):
    """The question was delivered too often without an answer."""

    reason = "dead_letter"


class BudgetSpent(RelayError):
    """This agent has sent as many messages as its budget allows."""

    reason = "budget"


class InboxFull(RelayError):
    """The recipient's inbox is full. Send again after it has read some messages."""

    reason = "inbox_full"


class LimitReached(RelayError):
    """The call would exceed the limit that the message names."""

    reason = "limit"


class InvalidParams(RelayError):
    """The parameter that the message names is missing or wrong."""


class MethodNotFound(RelayError):
    """The relay has no such method."""


_BY_REASON = {kind.reason: kind for kind in RelayError.__subclasses__() if kind.reason}
_BY_CODE = {-32601: MethodNotFound, -32602: InvalidParams}


def error_from_wire(error: dict[str, Any]) -> RelayError:
    code, data = error["code"], error.get("data")
    details = data if isinstance(data, dict) else {}
    kind = _BY_REASON.get(str(details.get("reason"))) or _BY_CODE.get(code, RelayError)
    return kind(str(error.get("message")), code, details)


def warn(message: str, *args: object, exc_info: bool = False) -> None:
    """Logs a warning. `logging` is imported only now, because it is slow to load."""
    import logging

    logging.getLogger("sandbank_agent").warning(message, *args, exc_info=exc_info)
