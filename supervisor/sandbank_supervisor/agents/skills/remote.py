"""Fetching a skill from GitHub."""

import asyncio
import hashlib
import re
from dataclasses import dataclass
from urllib.parse import quote

import httpx2
from pydantic import BaseModel, ValidationError

from .skill import SkillError, is_name, parse_skill

MAX_FILES = 500
MAX_BYTES = 32 << 20
TIMEOUT = 120


@dataclass(frozen=True)
class Bundle:
    """A skill's files by their paths in its folder, and which of them are programs."""

    files: dict[str, bytes]
    executable: frozenset[str] = frozenset()


class _Entry(BaseModel):
    path: str
    mode: str
    sha: str
    size: int = 0


class _Tree(BaseModel):
    tree: list[_Entry]
    truncated: bool


async def fetch_skill(
    reference: str,
    *,
    token: str | None = None,
    api_url: str = "https://api.github.com",
    raw_url: str = "https://raw.githubusercontent.com",
) -> Bundle:
    """The folder `skills/NAME` on `main` of `OWNER/REPO/NAME`, whole and exact, or SkillError."""
    repo, _, name = reference.rpartition("/")
    if not (re.fullmatch(r"[\w-]+/\.*[\w-][\w.-]*", repo, re.ASCII) and is_name(name)):
        raise SkillError(f"{reference!r} is not of the form OWNER/REPO/NAME")
    folder = f"skills/{name}/"
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    try:
        async with (
            asyncio.timeout(TIMEOUT),
            httpx2.AsyncClient(headers=headers, follow_redirects=True, timeout=None) as client,
        ):
            tree = await _get(client, f"{api_url}/repos/{repo}/git/trees/main?recursive=1")
            entries = _entries(_Tree.model_validate_json(tree), folder)
            files = {}
            for path, entry in entries.items():
                files[path] = await _get(client, f"{raw_url}/{repo}/main/{quote(entry.path)}")
                if _git_hash(files[path]) != entry.sha:
                    raise SkillError(f"{entry.path} is not what the listing says: try again")
    except ValidationError:
        raise SkillError(f"{reference}: {api_url} did not answer with a git tree") from None
    except (SkillError, httpx2.HTTPError, TimeoutError) as error:
        raise SkillError(f"{reference}: {str(error) or type(error).__name__}") from None
    parse_skill(files["SKILL.md"], f"{reference}/SKILL.md")
    return Bundle(files, frozenset(path for path in files if entries[path].mode == "100755"))


def _entries(tree: _Tree, folder: str) -> dict[str, _Entry]:
    if tree.truncated:
        raise SkillError("the repository is too large to list: copy the skill into .skills/")
    entries = {
        entry.path.removeprefix(folder): entry
        for entry in tree.tree
        if entry.path.startswith(folder) and entry.mode != "040000"
    }
    if "SKILL.md" not in entries:
        raise SkillError(f"the branch main has no {folder}SKILL.md")
    if len(entries) > MAX_FILES or sum(entry.size for entry in entries.values()) > MAX_BYTES:
        raise SkillError(f"it has over {MAX_FILES} files or {MAX_BYTES >> 20} MiB")
    for entry in entries.values():
        if not entry.mode.startswith("100"):
            raise SkillError(f"{entry.path} is a link or a submodule, and a skill holds only files")
    return entries


def _git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


async def _get(client: httpx2.AsyncClient, url: str) -> bytes:
    content = bytearray()
    async with client.stream("GET", url) as response:
        if (status := response.status_code) != 200:
            advice = ": check the name, or pass a token" if status in (401, 403, 404, 429) else ""
            raise SkillError(f"HTTP {status} from {url}{advice}")
        async for chunk in response.aiter_bytes():
            content += chunk
            if len(content) > MAX_BYTES:
                raise SkillError(f"{url} is over {MAX_BYTES >> 20} MiB")
    return bytes(content)
