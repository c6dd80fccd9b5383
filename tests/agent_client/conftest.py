import pytest


@pytest.fixture(params=["http", "websocket"])
def transport(request):
    return request.param


@pytest.fixture
def lead(sandbank):
    """A blocking client, whose team also has a `worker`."""
    sandbank.register("worker")
    return sandbank.client("lead")


@pytest.fixture
def pending(sandbank):
    """Counts what the worker has not acknowledged."""
    return lambda: {a.name: a.pending for a in sandbank.orchestrator.agents()}["worker"]
