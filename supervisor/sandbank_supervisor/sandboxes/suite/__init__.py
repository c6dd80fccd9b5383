"""The tests that every provider must pass. They need pytest and pytest-asyncio.

Subclass `ProviderSuite` as `Test...`, beside a fixture `provider` of class scope or wider.
`python -m sandbank_supervisor.sandboxes.suite NAME` runs them against the real service.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{part}" for part in ("commands", "files", "lifecycle"))
)

from .commands import Commands  # noqa: E402
from .files import Files  # noqa: E402
from .lifecycle import Lifecycle  # noqa: E402

__all__ = ["ProviderSuite"]


class ProviderSuite(Commands, Files, Lifecycle):
    """Most tests share one sandbox, and all share one event loop."""
