"""`sandbank serve`."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .terminal import fail

if TYPE_CHECKING:
    from sandbank_relay import Settings


def serve(
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="The address to listen on.", show_default="127.0.0.1"),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The port to listen on. 0 picks a free port.", show_default="4000"
        ),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Where to store data: sqlite:///PATH or redis://HOST:6379/0.",
            show_default="relay.db in SANDBANK_HOME",
        ),
    ] = None,
    sync: Annotated[
        str | None,
        typer.Option(
            metavar="normal|full",
            help="With full, SQLite waits for the disk, so a power cut loses no confirmed change.",
            show_default="normal on loopback, otherwise full",
        ),
    ] = None,
    tls_cert: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Serve https and wss with this PEM certificate chain."),
    ] = None,
    tls_key: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="The private key, if it is not in the certificate's file."
        ),
    ] = None,
    log_format: Annotated[
        str | None,
        typer.Option(metavar="text|json", help="The format of the log.", show_default="text"),
    ] = None,
    log_level: Annotated[
        str | None,
        typer.Option(
            metavar="info|warning|error",
            help="How much to log. The level info includes each refused call.",
            show_default="warning",
        ),
    ] = None,
) -> None:
    """Run a relay until it is stopped.

    Each option can also be set as an environment variable, such as SANDBANK_PORT. More settings
    are described in docs/reference/relay.md.
    """
    from sandbank_relay import StartupError, server

    from .watch.relays import note_relay

    settings = _settings(
        host=host,
        port=port,
        store=store,
        sync=sync,
        tls_cert=tls_cert,
        tls_key=tls_key,
        log_format=log_format,
        log_level=log_level,
    )

    notes = ExitStack()

    def announce(address: server.Address) -> None:
        notes.enter_context(note_relay(settings.home, address.url, settings.admin_token is None))
        print(f"Listening on {address.url}", f"Storing in {address.store}", sep="\n", flush=True)
        if settings.admin_token is None:
            print(f"The admin token is in {settings.home / 'admin-token'}", flush=True)

    try:
        with notes:
            server.serve(settings, announce)
    except StartupError as error:
        fail(error)


def _settings(**options: Any) -> "Settings":
    from pydantic import ValidationError

    from sandbank_relay import Settings

    given = {name: value for name, value in options.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name = str(problem["loc"][0])
            source = f"--{name.replace('_', '-')}" if name in given else f"SANDBANK_{name.upper()}"
            problems.append(
                f"{source}: {problem['msg'].replace('items after validation', 'characters')}"
            )
        fail("\n".join(problems), 2)
