"""One bubblewrap sandbox cannot use up the machine's memory, processes or processors."""

import os
import signal

import pytest

from sandbank_supervisor import Session
from sandbank_supervisor.agents.tools import Tools
from sandbank_supervisor.sandboxes import UnsupportedOption, bubblewrap, cgroups, provider_named

on_bubblewrap = pytest.mark.parametrize("provider", ["bubblewrap"], indirect=True)
LIMITS = {"memory_mb": 64, "pids": 16, "cpu": 0.9}


@pytest.fixture
def control_groups():
    """Returns the groups that a sandbox has."""
    try:
        parents = {cgroups.parent_for(resource) for resource in LIMITS}
    except cgroups.Unavailable as error:
        (pytest.fail if os.environ.get("CI") and not os.getuid() else pytest.skip)(str(error))
    return lambda sandbox: [g for parent in parents for g in parent.glob(f"sandbank-{sandbox.id}")]


@on_bubblewrap
async def test_tmp_and_home_are_on_disk_and_dev_is_bounded(provider, home):
    sandbox = await provider.create()
    await sandbox.exec("echo 1 > /tmp/note; echo 2 > ~/note; mkdir -p /tmp/a/b; chmod 0 /tmp/a")
    assert sorted(path.read_text() for path in home.glob("*/*/*/*/note")) == ["1\n", "2\n"]
    assert "Read-only" in (await sandbox.exec("echo > /dev/null && touch /dev/new")).stderr
    assert "No space" in (await sandbox.exec("fallocate -l 257M /dev/shm/large")).stderr
    assert (await sandbox.exec("python3 -c 'import multiprocessing as m; m.Lock()'")).exit_code == 0
    await sandbox.destroy()
    assert not list(home.glob(f"*/*/{sandbox.id}.*"))


@on_bubblewrap
async def test_an_old_bubblewrap_has_shared_memory_on_disk(provider, home, monkeypatch):
    monkeypatch.setattr(bubblewrap, "_can_limit_tmpfs", lambda program: False)
    await (await provider.create()).exec("touch /dev/shm/note")
    assert list(home.glob("*/*/*/shm/note"))


@on_bubblewrap
async def test_the_user_changes_only_inside(provider, workdir):
    sandbox = await provider.create(user="nobody", workdir=workdir)
    assert (await sandbox.exec("touch made; id -un; stat -c %U made")).stdout == "nobody\nnobody\n"
    assert (workdir / "made").stat().st_uid == os.getuid()


@on_bubblewrap
async def test_limits_hold_and_only_the_memory_limit_is_blamed_on_memory(provider, control_groups):
    sandbox = await provider.create(resources=LIMITS)

    async def ending(line):
        return str(await (await sandbox.start(["sh", "-c", line])).wait())

    assert "exceeded its memory limit of 64 MB" in await ending("head -c 200M /dev/zero | tail")
    assert await ending("kill -9 $$") == "signal SIGKILL"
    groups = control_groups(sandbox)
    (quota,) = (file for g in groups for n in ("cpu.max", "cpu.cfs_quota_us") for file in g.glob(n))
    assert quota.read_text().split()[0] == "90000"
    assert (quota.parent / "processes/cgroup.procs").read_text()
    assert "fork" in (await sandbox.exec(f"for n in {'x ' * 20}; do sleep 100 & done")).stderr
    await sandbox.destroy()
    assert control_groups(sandbox) == []


@on_bubblewrap
async def test_the_next_sandbox_frees_what_a_killed_supervisor_held(
    provider, home, elsewhere, control_groups
):
    maker = await elsewhere(f"""
        sandbox = await provider.create(resources={LIMITS})
        print("ready")
        await sandbox.exec("sleep 100")
    """)
    assert await maker.stdout.readline() == b"ready\n"
    (dead,), live = await provider.list(), await provider.create(resources=LIMITS)
    maker.send_signal(signal.SIGKILL)
    while await dead.state() == "running":
        await live.exec("sleep 0.01")
    assert control_groups(dead)
    await (await provider_named("bubblewrap", home=home).create()).destroy()
    assert control_groups(live) and not control_groups(dead)
    assert [path.stem for path in home.glob("*/*/*.scratch")] == [live.id]


async def test_an_agent_over_its_memory_fails_and_says_so(home, control_groups):
    async with Session(["bubblewrap"], home=home) as session:
        greedy = "python3 -c 'b\"x\" * (200 << 20)'"
        agent = await session.spawn("greedy", greedy, resources={"memory_mb": 64})
        completion = await agent.wait()
    assert completion.status == "failure"
    assert "it exceeded its memory limit of 64 MB" in completion.summary


@on_bubblewrap
async def test_a_model_is_told_why_its_command_was_killed(provider, control_groups):
    tools = Tools(await provider.create(resources={"memory_mb": 64}))
    result = await tools.call("Bash", {"command": "head -c 200M /dev/zero | tail"})
    await tools.close()
    assert "exceeded its memory limit of 64 MB" in str(result)


@pytest.fixture
def version_2(tmp_path, monkeypatch):
    """Plain files in the place of a desktop's control groups. Returns the terminal's parent."""
    parent = tmp_path / "cgroup/user.slice/app.slice"
    (parent / "terminal.scope").mkdir(parents=True)
    for folder in (parent, parent / "terminal.scope"):
        files = {"type": "domain", "procs": "", "controllers": "memory pids"}
        for name, text in {**files, "subtree_control": "memory"}.items():
            (folder / f"cgroup.{name}").write_text(text)
    (proc := tmp_path / "proc").mkdir()
    (proc / "cgroup").write_text("0::/user.slice/app.slice/terminal.scope\n")
    (proc / "mountinfo").write_text(
        f"35 24 0:30 / {tmp_path}/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"
    )
    monkeypatch.setattr(cgroups, "PROC", proc)
    return parent


def test_in_version_2_the_group_stands_beside_the_supervisors(version_2):
    limits = {"memory_mb": 64, "pids": 16}
    (group := cgroups.ControlGroup.named("one", limits)).create(limits)
    written = {path.name: path.read_text() for path in version_2.glob("one/*.max")}
    assert written == {"memory.max": str(64 << 20), "pids.max": "16"}
    assert (version_2 / "cgroup.subtree_control").read_text() == "+pids"
    assert group.wrapper()[-2] == f"{version_2}/one/processes/cgroup.procs"
    (version_2 / "one/memory.events").write_text("oom 3\noom_kill 2\noom_group_kill 0\n")
    assert group.memory_kills() == 2


@on_bubblewrap
async def test_without_a_control_group_a_limit_is_refused_with_the_remedy(provider, version_2):
    with pytest.raises(UnsupportedOption, match=r"cannot limit cpu .* `systemd-run --user"):
        await provider.create(resources={"cpu": 1})
    (version_2 / "cgroup.procs").unlink()
    with pytest.raises(UnsupportedOption, match="may not make a control group in"):
        await provider.create(resources={"pids": 9})
