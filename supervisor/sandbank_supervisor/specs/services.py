"""The options of a service: a server, such as a database, that agents reach on their loopback."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from ..sandboxes import Needs
from .agent import Image, Mounts, Network, Resources, VariableName, as_mount, environment_of
from .base import Command, Providers, Seconds, Spec


def _service_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        raise ValueError("a service's name has 1 to 64 lowercase letters, digits, '_' or '-'")
    return name


ServiceName = Annotated[str, AfterValidator(_service_name)]


class ServiceSpec(Spec):
    """A server that runs in a sandbox of its own, from its first agent's start to the run's end."""

    command: Command
    """A shell line that starts the server."""
    port: int = Field(ge=1024, le=65535)
    """The port at which the server listens on its loopback. Agents find it at the same port."""
    setup: Command | None = None
    """A shell line that runs once before `command`, such as "initdb data"."""
    ready: Command | None = None
    """A shell line that succeeds once the server is ready. By default, an open port is enough."""
    start_timeout: Seconds = 120
    """Seconds in which `setup` must end and the server must become ready."""
    env: Mapping[VariableName, str] = Field(default={}, repr=False)
    """Environment variables to set."""
    pass_env: Sequence[VariableName] = ()
    """Names of variables to pass on from your environment. "NAME?" need not be set."""
    mounts: Mounts = ()
    """Files and folders of the host, visible read-only at the same absolute path."""
    network: Network | None = None
    """The hosts that the server may reach, or true or false. Agents do not get this network."""
    providers: Providers | None = None
    """The sandbox providers to try, instead of the session's list."""
    programs: Sequence[str] = ()
    """Programs that the sandbox must have. They are looked for before any agent starts."""
    image: Image | None = None
    """The sandbox's image: one name, or a table with a name for each provider."""
    resources: Resources | None = None
    """The sandbox's limits, such as { cpu = 1, memory_mb = 512 }."""
    volumes: Mapping[str, str] | None = None
    """The provider's volumes to attach to the sandbox."""
    user: str | None = None
    """The user that runs the server. On `bubblewrap`, the default is nobody if you are root."""

    def __init__(self, command: str, port: int, **options: Any) -> None:
        Spec.__init__(self, "service", command=command, port=port, **options)

    def needs(self) -> Needs:
        """What the service asks of a sandbox provider."""
        plain = ("network", "image", "resources", "volumes", "user")
        return Needs(
            providers=self.providers,
            capabilities=["exec.stream", "port.forward"],
            programs=self.programs,
            options={
                "env": environment_of(self),
                "mounts": [as_mount(mount) for mount in self.mounts],
                **{key: getattr(self, key) for key in plain},
            },
        )


def mistakes_in_services(listed: Sequence[str], known: Mapping[str, ServiceSpec]) -> Iterator[str]:
    """What is wrong with an agent's `services`."""
    by_port: dict[int, str] = {}
    for name in listed:
        if name not in known:
            yield f"there is no service {name!r}; the services are: {', '.join(known) or 'none'}"
        elif (other := by_port.setdefault(port := known[name].port, name)) != name:
            yield f"the services {other!r} and {name!r} both have port {port}: change one of them"
