"""Removes the containers of a process that has died. It runs beside that process, on its own.

A keeper ends with its maker, but a paused container cannot, and an ended one is still there.
Standard input has a JSON line `[NAME, FILES]` before a container is made, and `[NAME, null]` once
it is gone.
"""

import contextlib
import http.client
import json
import os
import socket
import sys
import time

PAUSES = (0, 1, 4)
"""Seconds before each try: the engine may still be making a container when its maker dies."""


def remove(engine: str, name: str) -> bool:
    ask(engine, "POST", f"/containers/{name}/unpause")  # Frozen, it would be slow to die.
    return ask(engine, "DELETE", f"/containers/{name}?force=true&v=true")


def ask(engine: str, method: str, path: str) -> bool:
    connection = http.client.HTTPConnection("localhost")
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(60)
        connection.sock.connect(engine)
        connection.request(method, path)
        return connection.getresponse().status == http.HTTPStatus.NO_CONTENT
    return False


def main(engine: str) -> None:
    wanted: dict[str, list[str]] = {}
    for name, files in map(json.loads, sys.stdin):
        if files is None:
            wanted.pop(name, None)
        else:
            wanted[name] = files
    for files in wanted.values():
        for file in files:
            with contextlib.suppress(OSError):
                os.unlink(file)
    left = set(wanted)
    for pause in PAUSES:
        if left:
            time.sleep(pause)
            left = {name for name in left if not remove(engine, name)}


if __name__ == "__main__":
    main(sys.argv[1])
