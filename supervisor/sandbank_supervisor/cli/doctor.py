"""`sandbank doctor`."""

import json
import shutil
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from sandbank_agent.extras import install_command

from .terminal import escaped

_PROGRAMS = {
    "git": ("git", "Task and workspaces need it"),
    "rg": ("ripgrep", "Grep and Glob are slower without it"),
}
_EXTRAS = {
    "acp": ("acp", "mcp"),
    "agents": ("pydantic_ai", "pydantic_ai_harness"),
    "claude": ("claude_agent_sdk", "genai_prices", "mcp"),
    "mcp": ("mcp",),
    "postgres": ("psycopg",),
}


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    image: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Test containers with this image instead of the default."
        ),
    ] = None,
) -> None:
    """Show what works on this machine, and how to fix the rest.

    A cloud provider is contacted only if you have set its key.
    """
    import asyncio

    report = {
        "providers": asyncio.run(_providers(image)),
        "resources": _resources(),
        "programs": [
            _row(name, None if shutil.which(name) else f"{use}: apt-get install {package}")
            for name, (package, use) in _PROGRAMS.items()
        ],
        "agents": _coding_agents(),
        "extras": [
            _row(name, None if all(map(find_spec, modules)) else install_command(name))
            for name, modules in _EXTRAS.items()
        ],
    }
    if as_json:
        typer.echo(json.dumps(report))
        return
    width = max(len(row["name"]) for rows in report.values() for row in rows)
    for title, rows in report.items():
        typer.secho(title.capitalize(), bold=True)
        for row in rows:
            mark = typer.style("ok", "green") if row["usable"] else typer.style("no", "yellow")
            note = escaped(row["reason"] or row.get("remark") or row.get("isolation", ""))
            typer.echo(f"  {mark}  {escaped(row['name']):{width}}  {note}".rstrip())


def _row(name: str, reason: str | None) -> dict[str, Any]:
    return {"name": name, "usable": reason is None, "reason": reason}


def _coding_agents() -> list[dict[str, Any]]:
    """Whether the program of each `runner` is installed. Claude Code comes with its extra."""
    from ..agents.acp.presets import PRESETS

    rows = [
        _row("claude-code", None if find_spec("claude_agent_sdk") else install_command("claude"))
    ]
    for name, preset in PRESETS.items():
        rows.append(_row(name, None if shutil.which(preset.program) else preset.install_command))
    return rows


def _resources() -> list[dict[str, Any]]:
    """Which `resources` bubblewrap can limit on this machine."""
    from ..sandboxes import cgroups

    rows = []
    for resource in cgroups.CONTROLLERS:
        try:
            cgroups.parent_for(resource)
        except cgroups.Unavailable as error:
            rows.append(_row(resource, f"bubblewrap cannot apply this limit: {error}"))
        else:
            rows.append(_row(resource, None))
    return rows


async def _providers(image: str | None) -> list[dict[str, Any]]:
    from ..sandboxes import SandboxError
    from ..sandboxes.survey import survey

    rows = []
    async with survey() as findings:
        for found in findings:
            rows.append(row := _row(found.name, found.reason))
            if provider := found.provider:
                row.update(isolation=provider.isolation, capabilities=sorted(provider.capabilities))
                try:
                    row["remark"] = await provider.try_out(image)
                except SandboxError as error:
                    row.update(_row(found.name, error.reason))
    return rows
