import pytest

from sandbank_relay.node import presence
from sandbank_supervisor.session import slots, waits


@pytest.fixture
def impatient(monkeypatch):
    """Waits count at once, and circles soon."""
    monkeypatch.setattr(presence, "_NOTABLE_WAIT_SECONDS", 0)
    monkeypatch.setattr(slots, "PATIENCE", 0)
    monkeypatch.setattr(waits, "POLL", 0.05)
    monkeypatch.setattr(presence, "STANDSTILL_SECONDS", 0.5)
