"""The errors that providers and sandboxes raise."""


class SandboxError(Exception):
    """The base class. Its message starts with the provider and the sandbox, if they are known."""

    def __init__(
        self, message: str, provider: str | None = None, sandbox_id: str | None = None
    ) -> None:
        prefix = f"{provider} sandbox {sandbox_id}" if sandbox_id else provider
        super().__init__(f"{prefix}: {message}" if prefix else message)
        self.reason = message
        """The message without the provider and the sandbox."""
        self.provider = provider
        self.sandbox_id = sandbox_id


class SandboxNotFound(SandboxError):
    """The provider has no sandbox of that id."""


class WrongState(SandboxError):
    """The sandbox is not running."""


class ExecTimeout(SandboxError, TimeoutError):
    """A command ran out of time and was killed. `stdout` and `stderr` hold what it had written."""

    stdout = ""
    stderr = ""


class RateLimited(SandboxError):
    """The provider's service is busy or full, and asks for a pause of `retry_after` seconds."""

    def __init__(
        self,
        message: str,
        provider: str | None = None,
        sandbox_id: str | None = None,
        *,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message, provider, sandbox_id)
        self.retry_after = retry_after


class ProviderError(SandboxError):
    """The provider could not do something that it normally can."""


class FileTooLarge(ProviderError):
    """A file has more bytes than the caller would accept."""


class CapabilityNotSupported(SandboxError):
    """The provider does not declare the capability that a call needs."""


class UnsupportedOption(SandboxError, ValueError):
    """The provider does not support an option, or that value of it."""


class UnknownProvider(SandboxError, ValueError):
    """No provider has that name."""


class NoUsableProvider(SandboxError):
    """None of the listed providers works on this machine."""
