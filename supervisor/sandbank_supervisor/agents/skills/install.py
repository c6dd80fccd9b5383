"""Putting skills and work folders into a sandbox."""

import io
import shlex
import tarfile
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from ...sandboxes import Sandbox
from .remote import Bundle
from .skill import NAME_RULE, Skill, SkillError, is_name, parse_skill

Source = str | Mapping[str, bytes | str] | Bundle


async def install_skills(
    sandbox: Sandbox, skills: Mapping[str, Source], *, folders: Sequence[str] = ()
) -> list[Skill]:
    """Make `folders`, and replace `.skills/NAME/` for each skill. All are checked first.

    A skill is the text of its SKILL.md, its files by path, or what `fetch_skill` gave.
    """
    bundles = {name: _bundle(name, source) for name, source in skills.items()}
    installed = [
        parse_skill(bundle.files["SKILL.md"], f"{sandbox.workdir}/.skills/{name}/SKILL.md")
        for name, bundle in bundles.items()
    ]
    stage = f".skills/.new-{uuid.uuid4().hex}"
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
        for name in bundles:
            await _run(sandbox, f"rm -rf .skills/{name} && mv {stage}/{name} .skills/")
    finally:
        await _run(sandbox, f"rm -rf {stage}")
    return installed


def _bundle(name: str, source: Source) -> Bundle:
    if not is_name(name):
        raise SkillError(f"the skill name {name!r} {NAME_RULE}")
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
