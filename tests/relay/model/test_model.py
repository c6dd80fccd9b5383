"""Random histories, run on real relays and on a plain model, must get the same answers.

For a longer search, set MODEL_HISTORIES and give pytest --timeout=0.
"""

import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from .coordination import Coordination
from .delivery import Delivery
from .machine import Node

QUICK = settings(
    max_examples=int(os.environ.get("MODEL_HISTORIES", 4)),
    stateful_step_count=50,
    deadline=None,
    database=None,
    phases=["generate"],  # shrinking would repeat each unanswered wait
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def nodes(store_url, tmp_path):
    with ExitStack() as stack:
        count = 2 if store_url.startswith("redis") else 1
        yield [stack.enter_context(Node(store_url, tmp_path)) for _ in range(count)]


@pytest.mark.parametrize("machine", [Delivery, Coordination])
def test_the_relay_answers_as_the_model_does(nodes, machine):
    run_state_machine_as_test(seed(1)(lambda: machine(nodes)), settings=QUICK)
