"""Starting programs and running commands, on the providers of this machine."""

import asyncio
import signal
import sys

import pytest

from sandbank_supervisor.sandboxes import ExecResult, ExitStatus, ProviderError
from sandbank_supervisor.sandboxes.process import MAX_OUTPUT


async def test_commands_run_in_the_working_folder(sandbox, workdir):
    (workdir / "sub").mkdir()
    assert (await sandbox.exec("pwd")).stdout == f"{sandbox.workdir}\n"
    await sandbox.exec("touch made", cwd="sub")
    assert (workdir / "sub" / "made").exists()


async def test_what_cannot_start_is_named(sandbox):
    with pytest.raises(ProviderError, match=rf"{sandbox.id}.*'no-such-program'.*No such file"):
        await sandbox.start(["no-such-program"])
    with pytest.raises(ProviderError, match="absent"):
        await sandbox.exec("true", cwd="absent")
    with pytest.raises(ProviderError, match="Invalid argument"):
        await sandbox.exec("echo \0")
    with pytest.raises(ValueError, match="For a shell line, use exec"):
        await sandbox.start("echo hello")
    assert (await sandbox.exec("true")).exit_code == 0


async def test_only_the_given_variables_arrive(provider, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "x")
    big = "v" * 100_000
    sandbox = await provider.create(
        env={"A": "a b\n'$c'", "B": "old", "C": big, "D": big, "E": big}
    )
    result = await sandbox.exec('printf %s "$A|$B|$HOST_ONLY|$E$F"', env={"B": "new", "F": big})
    assert result.stdout == f"a b\n'$c'|new||{big}{big}"


async def test_wait_tells_a_signal_from_an_exit_status(sandbox):
    exited = await sandbox.start(["sh", "-c", "exit 143"])
    killed = await sandbox.start(["sleep", "100"])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(killed.wait(), 0.01)
    await killed.kill(signal.SIGTERM)
    assert await exited.wait() == ExitStatus(code=143)
    assert str(await killed.wait()) == "signal SIGTERM"
    await killed.kill()


async def test_a_child_that_holds_the_pipes_holds_up_nothing(sandbox, sleepers):
    line = f"exec 3<&0; {sleepers.command} <&3 & head -c 150000 /dev/zero; exit 7"
    process = await sandbox.start(["sh", "-c", line], stdin=True)
    write = asyncio.create_task(process.write(bytes(1_000_000)))
    assert await process.stdout.read() == bytes(150_000)
    assert await process.wait() == ExitStatus(code=7)
    with pytest.raises(BrokenPipeError):
        await write
    await sleepers.reach(1)
    await process.kill()
    await sleepers.reach(0)


async def test_a_background_job_can_go_on_writing(sandbox):
    wait = "until [ -e {} ]; do sleep 0.01; done"
    await sandbox.exec(f"({wait.format('go')}; head -c 999999 /dev/zero && touch done) &")
    assert (await sandbox.exec(f"touch go; {wait.format('done')}", timeout=30)).exit_code == 0


async def test_exec_keeps_the_end_of_a_flood(sandbox):
    result = await sandbox.exec(f"head -c {MAX_OUTPUT} /dev/zero; echo end")
    assert result.stdout.startswith("[4 earlier bytes dropped]\n")
    assert result.stdout.endswith("end\n")


async def test_python_is_the_supervisors_own(sandbox):
    code = "import sys, sandbank_agent, sandbank_relay.home, websockets; print(sys.prefix)"
    assert await sandbox.exec(f"python3 -c '{code}'") == ExecResult(f"{sys.prefix}\n", "", 0)
    assert "recv" in (await sandbox.exec("sandbank-agent --help")).stdout


async def test_a_new_virtual_environment_can_import_the_client(provider):
    sandbox = await provider.create(env={"PYTHONPATH": "src"})
    await sandbox.write_file("src/app.py", "import sandbank_agent; print('imported')")
    done = await sandbox.exec("python3 -m venv --without-pip env && env/bin/python -m app")
    assert done.stdout == "imported\n", done.stderr
    assert (await sandbox.exec("env/bin/python -c 'import sandbank_supervisor'")).exit_code == 1
