"""What holds for every test."""

import gc
import os
import signal

import pytest

from sandbank_supervisor.sandboxes.registry import _BUILT_IN

# `doctor` and `clean` visit every provider, so no test may inherit the way to a real one.
os.environ["DOCKER_HOST"] = "unix:///dev/null/no-engine.sock"
os.environ.pop("BOXLITE_REST_URL", None)
for entry in _BUILT_IN.values():
    for key in entry.keys:
        os.environ.pop(key, None)

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

gc.set_threshold(50_000)


@pytest.fixture
def caplog(caplog):
    """asyncio logs some objects as they are collected, so those of earlier tests go first."""
    gc.collect()
    return caplog


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--model-seeds",
        default="1",
        help="for tests/relay/model: one seed, or a range such as 2-51",
    )


def pytest_collection_modifyitems(config, items):
    gc.freeze()  # The libraries that the tests have imported are large, and stay.
    items.sort(key=lambda item: not item.get_closest_marker("timeout"))  # The longest go first.
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: make test ARGS=--slow"))
