"""How error messages tell the user to install an optional part of Sandbank."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install_command(extra: str) -> str:
    """Names the place that Sandbank was installed from, which pip and uv record (PEP 610).

    Sandbank is not on PyPI, so a command without that place could install a stranger's package.
    """
    import json
    from importlib.metadata import distributions

    for name in ("sandbank", "sandbank-agent"):
        for installed in distributions(name=name):
            record = installed.read_text("direct_url.json")
            if record and (arguments := _pip_arguments(name, extra, json.loads(record))):
                return f"run pip install {arguments}"
    return f"get Sandbank's source, and run pip install '.[{extra}]' in its folder"


def _pip_arguments(name: str, extra: str, origin: dict[str, Any]) -> str | None:
    """Returns None if Sandbank came from a file or folder that no longer exists."""
    from os.path import exists, join
    from shlex import quote
    from urllib.parse import unquote, urlsplit

    url, subdirectory = origin["url"], origin.get("subdirectory")
    if url.startswith("file:"):
        path = unquote(urlsplit(url).path)
        if not exists(path):
            return None
        if origin.get("dir_info", {}).get("editable"):
            return "-e " + quote(f"{join(path, subdirectory) if subdirectory else path}[{extra}]")
        url = url.replace("file:///", "file://localhost/")  # Older pips need a host after "git+".
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory:
        url += f"#subdirectory={subdirectory}"
    return quote(f"{name}[{extra}] @ {url}")
