"""Random histories, run on real relays and on a plain model, must get the same answers.

For a wider search, give pytest other seeds, as in `--model-seeds 2-51`. For more histories with
each seed, set MODEL_HISTORIES and give it --timeout=0.
"""

import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from .coordination import Coordination
from .delivery import Delivery
from .machine import HOUR, Node

QUICK = settings(
    max_examples=int(os.environ.get("MODEL_HISTORIES", 4)),
    stateful_step_count=50,
    deadline=None,
    database=None,
    phases=["generate"],  # shrinking would repeat each unanswered wait
    suppress_health_check=list(HealthCheck),
)


def pytest_generate_tests(metafunc):
    first, _, last = metafunc.config.getoption("--model-seeds").partition("-")
    metafunc.parametrize("model_seed", range(int(first), int(last or first) + 1))


@pytest.fixture
def nodes(store_url, tmp_path, monkeypatch):
    # The model knows nothing of the time that SQLite adds to leases after a pause of this process.
    monkeypatch.setattr("sandbank_relay.store.sqlite.store._PAUSE_MS", HOUR)
    with ExitStack() as stack:
        count = 2 if store_url.startswith("redis") else 1
        yield [stack.enter_context(Node(store_url, tmp_path)) for _ in range(count)]


@pytest.mark.parametrize("machine", [Delivery, Coordination])
def test_the_relay_answers_as_the_model_does(nodes, machine, model_seed):
    run_state_machine_as_test(seed(model_seed)(lambda: machine(nodes)), settings=QUICK)
