"""`doctor` and `clean` visit every provider, so no test may inherit the way to a real one."""

import os

from sandbank_supervisor.sandboxes.registry import _BUILT_IN

os.environ["DOCKER_HOST"] = "unix:///dev/null/no-engine.sock"
os.environ.pop("BOXLITE_REST_URL", None)
for entry in _BUILT_IN.values():
    for key in entry.keys:
        os.environ.pop(key, None)
