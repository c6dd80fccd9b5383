"""The tests that every provider must pass. They need pytest and pytest-asyncio.

Subclass `ProviderSuite` as `Test...`, beside a fixture `provider` of class scope or wider.
`python -m sandbank_supervisor.sandboxes.suite NAME` runs them against the real service.
"""

import pytest

pytest.register_assert_rewrite(f"{__name__}.checks")

from .checks import ProviderSuite  # noqa: E402

__all__ = ["ProviderSuite"]
