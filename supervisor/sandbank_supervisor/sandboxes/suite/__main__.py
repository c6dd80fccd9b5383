"""`python -m sandbank_supervisor.sandboxes.suite NAME [PYTEST OPTIONS]`, on the real service."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

from .. import SandboxError, choose


async def _check(name: str) -> None:
    await (await choose([name])).provider.close()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(f"usage: python -m {__package__} PROVIDER [PYTEST OPTIONS]")
    try:
        asyncio.run(_check(sys.argv[1]))
    except SandboxError as error:
        sys.exit(str(error))
    os.environ["SANDBANK_SUITE_PROVIDER"] = sys.argv[1]
    alone = ["-c", os.devnull, "--noconftest", "-p", "no:cacheprovider", "--import-mode=importlib"]
    sys.exit(pytest.main([str(Path(__file__).with_name("real.py")), *alone, *sys.argv[2:]]))
