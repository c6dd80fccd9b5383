"""A container's configuration. Anyone who can use the engine can read it, so it has no secrets."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import keeper, python
from ..errors import UnsupportedOption
from ..options import MEGABYTE, PRIVATE, SYSTEM_PATH, WORKDIR, Options, source_and_target
from . import boot
from .engine import NAME, Identity

FORMAT = 1
FORMAT_LABEL, HOME_LABEL, ID_LABEL = "sandbank.format", "sandbank.home", "sandbank.id"
LIMITS = {"cpu": ("NanoCpus", 10**9), "memory_mb": ("Memory", MEGABYTE), "pids": ("PidsLimit", 1)}
"""For each resource: the engine's name for it, and the engine's units in one of ours."""
EMPTY = "empty"
LIBRARY, STARTER = PRIVATE / python.LIBRARY, PRIVATE / "start"
START = f"import sys; sys.path.append('{STARTER}'); import boot; boot.main()"


def name_of(sandbox_id: str) -> str:
    return f"sandbank-{sandbox_id}"


def labels(home: Path) -> dict[str, str]:
    return {FORMAT_LABEL: str(FORMAT), HOME_LABEL: str(home)}


def configuration(
    sandbox_id: str,
    options: Options,
    image: str,
    identity: Identity,
    home: Path,
    workdir: Path,
    lifeline: Path,
) -> dict[str, Any]:
    shown = [(workdir, WORKDIR), *map(source_and_target, options.mounts)]
    # Sandbank's home has tokens, sockets and other agents' files.
    hidden = [at / home.relative_to(source) for source, at in shown if home.is_relative_to(source)]
    binds = [
        *shown,
        *((lifeline.with_name(EMPTY), at) for at in hidden),
        *_our_code(),
        (lifeline, Path(boot.LIFELINE)),
    ]
    limits = [(*LIMITS[name], amount) for name, amount in (options.resources or {}).items()]
    asked = {field: round(amount * unit) for field, unit, amount in limits}
    return {
        "Image": image,
        "Entrypoint": ["python3", "-I", "-S", "-B", "-c"],
        "Cmd": [START],
        "User": f"{identity.uid}:{identity.gid}",
        "WorkingDir": str(WORKDIR),
        "Labels": {**labels(home), ID_LABEL: sandbox_id},
        "StopTimeout": 0,
        "HostConfig": {
            **_mounts(binds, options.volumes or {}),
            "NetworkMode": "host" if options.network else "none",
            "CapDrop": ["ALL"],
            # Under SELinux, a labelled container could use neither our folders nor our sockets.
            # `boot` sets no-new-privileges, because Docker from snap starts nothing that has it.
            "SecurityOpt": ["label=disable"],
            # With remapped ids, the container's user could not use our folders or sockets.
            **({"UsernsMode": "host"} if identity.is_remapped else {}),
            "Init": False,
            **asked,
            **({"MemorySwap": asked["Memory"]} if "Memory" in asked else {}),
        },
    }


def variables(image: Mapping[str, Any], given: Mapping[str, str]) -> dict[str, str]:
    """The image's variables, then those that the client needs, and then the `given` ones."""
    pairs = (entry.partition("=") for entry in (image.get("Config") or {}).get("Env") or ())
    env = {"LANG": "C.UTF-8", **{name: value for name, _, value in pairs}, "HOME": boot.HOME}
    env = {**env, "PATH": f"{boot.PROGRAMS}:{env.get('PATH', SYSTEM_PATH)}", **given}
    return python.with_client(env, PRIVATE)


def _mounts(binds: list[tuple[Path, Path]], volumes: Mapping[str, str]) -> dict[str, Any]:
    """`Binds` cannot hold a colon, and Podman reads a comma in `Mounts` as the end of a path."""
    wanted = [("bind", str(source), str(at), at != WORKDIR) for source, at in binds]
    wanted += [("volume", name, at, False) for name, at in volumes.items()]
    lines, mounts = [], []
    for kind, source, at, read_only in wanted:
        if ":" not in source + at:
            lines.append(f"{source}:{at}:{'ro' if read_only else 'rw'}")
        elif "," not in source + at:
            mounts.append({"Type": kind, "Source": source, "Target": at, "ReadOnly": read_only})
        else:
            message = f"cannot mount {source} at {at}: the paths may have ':' or ',', but not both"
            raise UnsupportedOption(message, NAME)
    return {"Binds": lines, "Mounts": mounts}


def _our_code() -> Iterator[tuple[Path, Path]]:
    for module in (boot, keeper):
        file = Path(str(module.__file__))
        yield file.resolve(), STARTER / file.name
    yield python.CLIENT.resolve(), LIBRARY / python.CLIENT.name
