import pytest

from sandbank_relay.node import presence
from sandbank_supervisor.lifecycle import place
from sandbank_supervisor.session import deadlocks


@pytest.fixture
def impatient(monkeypatch):
    """Waits count at once, and circles soon."""
    monkeypatch.setattr(presence, "_NOTABLE_WAIT_SECONDS", 0)
    monkeypatch.setattr(place, "PATIENCE", 0)
    monkeypatch.setattr(deadlocks, "POLL", 0.05)
    monkeypatch.setattr(presence, "STANDSTILL_SECONDS", 0.5)
