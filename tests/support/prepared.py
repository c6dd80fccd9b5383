"""A project with an editable install, and what every provider must make of it."""

import json

from sandbank_supervisor import PrepareSpec, Session, SubagentType

INSTALL = """
import os, pathlib, sys, venv
venv.create(".venv", symlinks=True)
[packages] = pathlib.Path(".venv").glob("lib/*/site-packages")
for name in ("library", "replaced"):
    (packages / name).mkdir()
    for number in range(60):
        (packages / name / f"m{number}.py").write_text("")
(packages / "built.py").write_text(f"ID = {os.urandom(8).hex()!r}")
(packages / "edited.py").write_text("BY = 'prepare'")
(packages / "project.pth").write_text(os.path.abspath("src"))
tool = pathlib.Path(".venv/bin/tool")
tool.write_text(f"#!{os.path.abspath('.venv/bin/python')} -B\\nimport app; print(app.OWNER)")
tool.chmod(0o755)
pathlib.Path("src/version.py").write_text("VERSION = 1")
"""
AGENT = """
import json, os, pathlib, shutil, subprocess, sys
import built, edited, sandbank_agent, version
me = os.environ["SANDBANK_SANDBOX_NAME"]
packages = pathlib.Path(built.__file__).parent
pathlib.Path("src/app.py").write_text(f"OWNER = {me!r}")
seen = {
    "built": built.ID,
    "edited by": edited.BY,
    "added": sorted(file.stem for file in packages.glob("*.added")),
    "library": len(os.listdir(packages / "library")),
    "replaced": len(os.listdir(packages / "replaced")),
    "imports": subprocess.check_output("tool", text=True).strip(),
}
(packages / "edited.py").write_text(f"BY = {me!r}")
(packages / f"{me}.added").touch()
min((packages / "library").iterdir()).unlink()
shutil.rmtree(packages / "replaced")
(packages / "replaced").mkdir()
with sandbank_agent.Client() as agent:
    if me in ("lead", "child-1"):
        task = agent.task("Look around", subagent_type="child")
        assert not task.get("error"), task
        seen["child"] = json.loads(task["result"])
        seen["afterwards"] = sorted(file.stem for file in packages.glob("*.added"))
print(json.dumps(seen))
"""


def write_project(folder):
    """Git does not ignore what the install makes."""
    (folder / "src").mkdir(parents=True, exist_ok=True)
    (folder / "src/app.py").write_text("OWNER = 'the user'")
    (folder / "install.py").write_text(INSTALL)
    (folder / "agent.py").write_text(AGENT)
    return folder


async def check_a_team_shares_what_was_prepared(provider, scratch, **options):
    """Returns the agents of a lead with a child and a grandchild."""
    project = write_project(scratch / "project")
    work = {"command": "python3 -B agent.py", "tools": ["Task"]}
    settings = {
        "prepare": PrepareSpec("python3 install.py"),
        "subagents": {"child": SubagentType(**work)},
        "home": scratch / "home",
    }

    async def run(name):
        async with Session([provider], **settings) as session:
            agent = await session.spawn(name, files=project, **work, **options)
            assert (await agent.wait()).status == "success", agent.log.read_text()
        return json.loads(agent.completion.summary), session.agents

    lead, agents = await run("lead")
    child = lead.pop("child")
    grandchild = child.pop("child")
    untouched = {"built": lead["built"], "edited by": "prepare", "added": []}
    untouched |= {"library": 60, "replaced": 60}
    assert lead == {**untouched, "imports": "lead", "afterwards": ["lead"]}
    assert child == {
        "built": lead["built"],
        "edited by": "lead",
        "added": ["lead"],
        "library": 59,
        "replaced": 0,
        "imports": "child-1",
        "afterwards": ["child-1", "lead"],
    }
    assert (grandchild["added"], grandchild["library"]) == (["child-1", "lead"], 58)
    assert grandchild["imports"] == "child-2"
    assert not [path for path in agents[0].changes.changed if "venv" in path or "version" in path]

    later, _ = await run("later")
    assert later == {**untouched, "imports": "later"}
    assert not (project / ".venv").exists()
    return agents
