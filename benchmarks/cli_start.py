"""Times `sandbank-agent send` against a Python that only imports json and http.client.

The two alternate, so that a busy machine slows both. Prints the ratio of their medians.
"""

import compileall
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import sandbank_agent
from sandbank_relay import EmbeddedRelay, Settings

ROUNDS = 40
BASELINE = [sys.executable, "-c", "import json, http.client"]
SEND = [str(Path(sysconfig.get_path("scripts"), "sandbank-agent")), "send", "a", "note", "{}"]


def seconds(command: list[str], env: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    compileall.compile_dir(sandbank_agent.__path__[0], quiet=1)  # as installing it does
    with tempfile.TemporaryDirectory() as home:
        store = f"sqlite:///{home}/relay.db"
        with EmbeddedRelay(Settings(port=0, home=Path(home), store=store)) as relay:
            with sandbank_agent.Client(relay.url, session_id="s", token=relay.admin_token) as boss:
                token = boss.call("session.create")["token"]
                boss.call("session.register", name="a", sandboxId="a")
            env = {
                **os.environ,
                "SANDBANK_RELAY_URL": relay.url,
                "SANDBANK_SESSION_ID": "s",
                "SANDBANK_SANDBOX_NAME": "a",
                "SANDBANK_AUTH_TOKEN": token,
            }
            times = [(seconds(BASELINE, env), seconds(SEND, env)) for _ in range(ROUNDS)]
    baseline, send = (statistics.median(column) for column in zip(*times, strict=True))
    print(f"import json, http.client  {baseline * 1000:6.1f} ms")
    print(f"sandbank-agent send       {send * 1000:6.1f} ms")
    print(f"ratio                     {send / baseline:6.2f}    (target: 1.5 at most)")


if __name__ == "__main__":
    main()
