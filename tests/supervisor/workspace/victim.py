"""For each number N that it reads, forks a process that is killed at step N of an operation.

A step is a call that renames or flushes a file or talks to the database. Prints how the
process ended.
"""

import asyncio
import itertools
import os
import signal
import sys
from pathlib import Path

import psycopg

from sandbank_supervisor.workspace import Folder, open_workspace


def die_at(step):
    steps = itertools.count()

    def counting(function):
        def counted(*arguments, **options):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return counted

    os.rename, os.fsync = counting(os.rename), counting(os.fsync)
    psycopg.Connection.wait = counting(psycopg.Connection.wait)


async def main(step, operation, name, place, checkout):
    ws = await open_workspace(name)
    if operation == "sync":
        attached = await ws.reattach(Folder(Path(place)), checkout)
        die_at(step)
        await attached.sync()
    elif operation == "transaction":
        async with ws.transaction() as tx:
            await tx.write("/files/a", str(step))
            await tx.write("/files/b", str(step))
            die_at(step)
    else:
        async with ws.lock("held", ttl=0.5):
            os.kill(os.getpid(), signal.SIGKILL)


for line in sys.stdin:
    if not (child := os.fork()):
        asyncio.run(main(int(line), *sys.argv[1:]))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
