"""Reads skills from folders on the host or from GitHub, and installs them in a sandbox."""

import asyncio
import hashlib
import io
import os
import re
import shlex
import tarfile
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from sandbank_agent.extras import install_command

from ...disk import read_regular_file
from ...sandboxes import Sandbox
from ...specs.session import GITHUB
from ...workspace.sync.ignore import withheld
from .skill import Skill, SkillError, list_for_prompt, parse_skill, parse_skills

if TYPE_CHECKING:
    import httpx2

MAX_FILES = 500
MAX_SIZE = 32 << 20
TOO_LARGE = f"a skill can have at most {MAX_FILES} files and {MAX_SIZE >> 20} MiB"
TIMEOUT = 120
SKILL_FILE = "[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"
SESSION_SKILLS = ".sandbank/skills"
"""The folder in each sandbox that holds the session's `skills`."""
HOW_TO_READ = (
    "The user has given you the skills below, besides any of your own. Before you do work that "
    "fits a skill's description, read the file at its location, which is relative to your "
    "working folder. Git ignores these files, so use the shell if a file tool refuses them."
)


@dataclass(frozen=True)
class Bundle:
    """A skill's files by their paths in its folder, and which of them are programs."""

    files: dict[str, bytes]
    executable: frozenset[str] = frozenset()


Source = str | Mapping[str, bytes | str] | Bundle


async def install_skills(
    sandbox: Sandbox, skills: Mapping[str, Source], *, folders: Sequence[str] = ()
) -> list[Skill]:
    """Create `folders`, and replace `.skills/NAME/` for each skill. A bad skill changes nothing.

    A skill is the text of its SKILL.md, its files by path, or the result of `fetch_skill`.
    """
    return await _install(sandbox, skills, ".skills", folders)


async def install_ignored(
    sandbox: Sandbox, skills: Mapping[str, Bundle], into: str = SESSION_SKILLS
) -> None:
    """Install skills where git ignores them, so that they do not count as the agent's work."""
    if skills:
        await sandbox.write_file(f"{into}/.gitignore", "*\n")
        await _install(sandbox, skills, into, ())


def describe_session_skills(skills: Mapping[str, Bundle]) -> str:
    """Lists the session's skills for a coding agent, whose own Skill tool does not know them."""
    usable, _ = parse_skills(
        (f"{SESSION_SKILLS}/{name}/SKILL.md", bundle.files["SKILL.md"])
        for name, bundle in skills.items()
    )
    return list_for_prompt(usable, HOW_TO_READ)


async def _install(
    sandbox: Sandbox, skills: Mapping[str, Source], into: str, folders: Sequence[str]
) -> list[Skill]:
    bundles = {name: _bundle(name, source) for name, source in skills.items()}
    installed = [
        parse_skill(bundle.files["SKILL.md"], f"{sandbox.workdir}/{into}/{name}/SKILL.md")
        for name, bundle in bundles.items()
    ]
    stage = f"{into}/.new-{uuid.uuid4().hex}"
    wanted = [_inside(folder) for folder in [*folders, stage]]
    steps = [f"./{step}" for path in wanted for step in (path, *path.parents[:-1])]
    await _run(
        sandbox,
        f"for step in {shlex.join(steps)}; do "
        'if [ -L "$step" ]; then echo "$step is a link, which may lead outside" >&2; exit 1; fi; '
        f"done; mkdir -p {shlex.join(f'./{path}' for path in wanted)}",
    )
    try:
        with tempfile.NamedTemporaryFile() as archive:
            _pack(bundles, archive.name)
            await sandbox.upload_archive(archive.name, stage)
        move = f'rm -rf {into}/"$name" && mv {stage}/"$name" {into}/ || exit'
        await _run(sandbox, f"for name in {shlex.join(bundles)}; do {move}; done")
    finally:
        await _run(sandbox, f"rm -rf {stage}")
    return installed


def _bundle(name: str, source: Source) -> Bundle:
    if _inside(name).name != name:
        raise SkillError(f"the skill name {name!r} must be the name of one folder")
    if isinstance(source, str):
        source = {"SKILL.md": source}
    if not isinstance(source, Bundle):
        source = Bundle({k: v.encode() if isinstance(v, str) else v for k, v in source.items()})
    if "SKILL.md" not in source.files:
        raise SkillError(f"the skill {name!r} has no SKILL.md")
    if len({_inside(path) for path in source.files}) < len(source.files):
        raise SkillError(f"the skill {name!r} names one file twice")
    return source


def _inside(text: str) -> PurePosixPath:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in text:
        raise SkillError(f"{text!r} must be a relative path that stays inside its folder")
    return path


def _pack(bundles: Mapping[str, Bundle], archive: str) -> None:
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for name, bundle in bundles.items():
            for path, content in bundle.files.items():
                entry = tarfile.TarInfo(f"{name}/{path}")
                entry.size, entry.mtime = len(content), int(time.time())
                entry.mode = 0o755 if path in bundle.executable else 0o644
                tar.addfile(entry, io.BytesIO(content))


async def _run(sandbox: Sandbox, script: str) -> None:
    result = await sandbox.exec(script)
    if result.exit_code:
        raise SkillError(f"could not install skills: {result.stderr.strip()}")


async def load_skills(sources: Sequence[str]) -> dict[str, Bundle]:
    """Read or fetch a session's `skills`, by their folders' names. Raises SkillError."""
    bundles: dict[str, Bundle] = {}
    for source in sources:
        if source.startswith(GITHUB):
            reference, token = source.removeprefix(GITHUB), os.environ.get("GITHUB_TOKEN")
            found = [(reference.rpartition("/")[2], await fetch_skill(reference, token=token))]
        else:
            found = await asyncio.to_thread(_read_skills, Path(source))
        for name, bundle in found:
            if bundles.setdefault(name, bundle) != bundle:
                raise SkillError(f"{source}: `skills` already has another skill named {name!r}")
    return bundles


def _read_skills(folder: Path) -> list[tuple[str, Bundle]]:
    """The skill that `folder` is, or else the skills in it."""
    if not (found := sorted(folder.glob(SKILL_FILE)) or sorted(folder.glob(f"*/{SKILL_FILE}"))):
        raise SkillError(f"{folder} has no SKILL.md, and neither has any folder in it")
    return [(path.parent.resolve().name, read_skill(path)) for path in found]


def read_skill(skill_file: Path) -> Bundle:
    """Read the folder of a SKILL.md on the host, without key files. Raises SkillError."""
    folder, executable = skill_file.parent.resolve(), set()
    files, room = dict[str, bytes](), MAX_SIZE
    for path in folder.rglob("*"):
        relative = path.relative_to(folder)
        name = "SKILL.md" if str(relative) == skill_file.name else str(relative)
        if any(part == ".git" or withheld(part) for part in relative.parts):
            continue
        if not path.resolve().is_relative_to(folder):
            raise SkillError(f"{path} is a link that leads out of the skill: copy the file instead")
        if path.is_file() or name == "SKILL.md":
            try:
                files[name] = read_regular_file(path, room + 1)
            except OSError as error:
                raise SkillError(f"{path}: {error.strerror}") from None
            room -= len(files[name])
            if room < 0 or len(files) > MAX_FILES:
                raise SkillError(f"{folder}: {TOO_LARGE}")
            if os.access(path, os.X_OK):
                executable.add(name)
    parse_skill(files.get("SKILL.md", b""), str(skill_file))
    return Bundle(files, frozenset(executable))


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
    """Download the skill `OWNER/REPO/NAME`, which is the folder `skills/NAME` on `main`.

    Raises SkillError unless every file arrives and matches its git hash.
    """
    try:
        import httpx2
    except ImportError:
        problem = "a skill from GitHub needs the extra `agents`"
        raise SkillError(f"{problem}: {install_command('agents')}") from None
    repo, _, name = reference.rpartition("/")
    if not re.fullmatch(r"[\w-]+(/\.*[\w-][\w.-]*){2}", reference, re.ASCII):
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
                    raise SkillError(f"{entry.path} does not match its git hash: try again")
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
    if len(entries) > MAX_FILES or sum(entry.size for entry in entries.values()) > MAX_SIZE:
        raise SkillError(TOO_LARGE)
    for entry in entries.values():
        if not entry.mode.startswith("100"):
            raise SkillError(
                f"{entry.path} is a link or a submodule, but a skill can have only files"
            )
    return entries


def _git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


async def _get(client: "httpx2.AsyncClient", url: str) -> bytes:
    content = bytearray()
    async with client.stream("GET", url) as response:
        if (status := response.status_code) != 200:
            advice = ". Check the name, or set GITHUB_TOKEN (in `fetch_skill`, pass `token`)"
            may_need_token = status in (401, 403, 404, 429)
            raise SkillError(f"HTTP {status} from {url}{advice if may_need_token else ''}")
        async for chunk in response.aiter_bytes():
            content += chunk
            if len(content) > MAX_SIZE:
                raise SkillError(f"{url} is over {MAX_SIZE >> 20} MiB")
    return bytes(content)
