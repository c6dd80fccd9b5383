"""The rules of the protocol, each written once for every store and transport.

Importing a module registers its methods in `rpc.table.METHODS`.
"""

from . import (  # noqa: F401
    agents,
    completions,
    context,
    deadlocks,
    discovery,
    events,
    jobs,
    kept,
    letters,
    locks,
    messages,
    overview,
    questions,
    sessions,
)
