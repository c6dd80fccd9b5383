"""Small agents for tests of the supervisor."""

import shlex
import textwrap

AWAIT_MAIL = "sandbank-agent recv --wait 60"


def python(source):
    """A shell line that runs `source`, with a blocking client in `agent`."""
    prelude = "import os, sys\nfrom sandbank_agent import Client\nagent = Client()\n"
    return f"exec python3 -c {shlex.quote(prelude + textwrap.dedent(source))}"
