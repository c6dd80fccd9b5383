import asyncio
import subprocess
import uuid

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from sandbank_supervisor.agents.tools import ToolOptions
from support.programs import require
from support.waiting import eventually, skip_ahead

everywhere = pytest.mark.parametrize("sandbox", ["local", "bubblewrap", "no-stream"], indirect=True)


async def sh(tools, command, **more):
    return await tools.call("Bash", {"command": command, **more})


def sleeper():
    return f"sleep 200.{uuid.uuid4().int % 10**12}"


def running(command):
    require("ps")
    listing = subprocess.run(["ps", "axww", "-o", "args="], capture_output=True, check=True)
    return listing.stdout.splitlines().count(command.encode())


async def time_out(sandbox, call):
    """The result of a running call after a minute. Its output so far is read before time is up."""
    await sandbox.exec("true")
    skip_ahead(60)
    return await asyncio.wait_for(call, 30)


async def test_a_failing_command_is_no_error(tools):
    result = await sh(tools, "echo out; echo err >&2; cat; exit 3", timeout=None, description=None)
    assert result.pop("duration_ms") >= 0
    assert result == {"stdout": "out\n", "stderr": "err\n", "exit_code": 3, "interrupted": False}


@everywhere
async def test_the_shell_is_kept_between_calls(tools):
    await sh(
        tools,
        "mkdir 'a b'; cd 'a b'; plain=$'x\\ny'; export OUT=é; list=(1 '2 3'); unset GIVEN;"
        "greet() { echo hi $1; }; alias hey='greet you'; umask 027",
    )
    await sh(tools, "true")
    result = await sh(
        tools, 'echo "${PWD##*/}|$plain|${list[1]}|${GIVEN-gone}"; printenv OUT plain; hey; umask'
    )
    assert (result["stdout"], result["stderr"]) == ("a b|x\ny|2 3|gone\né\nhi you\n0027\n", "")


@pytest.mark.parametrize(
    "command",
    [
        "exit 1",
        "set -euxo pipefail; false",
        "exec >/dev/null 2>&1",
        "trap 'echo bye' EXIT",
        "IFS=:; PATH=/nowhere",
        "echo 'unclosed",
        "alias eval=false",
    ],
)
async def test_no_command_breaks_the_shell(tools, command):
    assert "__sb" not in (await sh(tools, f"kept=yes\n{command}"))["stderr"]
    result = await sh(tools, "echo $kept")
    assert (result["stdout"], result["stderr"], result["exit_code"]) == ("yes\n", "", 0)


async def test_a_timeout_kills_children_but_not_earlier_background_jobs(tools, sandbox):
    server, child = sleeper(), sleeper()
    await sh(tools, f"{server} & pid=$!")
    command = f"echo begun; ({child} &); setsid {child} & timeout 199 {child}"
    call = asyncio.create_task(sh(tools, command, timeout=60_000))
    await eventually(lambda: (running(server), running(child)) == (1, 3))
    result = await time_out(sandbox, call)
    assert (result["stdout"], result["interrupted"]) == ("begun\n", True)
    await eventually(lambda: running(child) == 0)
    assert running(server) == 1
    await sh(tools, "kill $pid")
    await eventually(lambda: running(server) == 0)


@everywhere
async def test_the_timeout_option_caps_what_the_model_asks_for(make, sandbox):
    tools, child = make(options={"Bash": ToolOptions(timeout=60)}), sleeper()
    command = f"echo begun; {child} & while :; do :; done"
    call = asyncio.create_task(sh(tools, command, timeout=10**9))
    await eventually(lambda: running(child))
    result = await time_out(sandbox, call)
    assert "60 s. That is the longest allowed" in result["stderr"]
    assert (result["stdout"], result["interrupted"]) == ("begun\n", True)
    await eventually(lambda: running(child) == 0)


async def test_cancelling_kills_the_command_and_keeps_its_output_and_the_shell(tools):
    child = sleeper()
    await sh(tools, "kept=yes")
    call = asyncio.create_task(tools.call("Bash", {"command": f"echo begun; {child}"}, "call-1"))
    await eventually(lambda: running(child))
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert tools.output_so_far("call-1")["stdout"] == "begun\n"
    await eventually(lambda: running(child) == 0)
    assert (await sh(tools, "echo $kept"))["stdout"] == "yes\n"


async def test_a_command_is_not_run_in_another_folder_when_its_own_is_gone(tools, put):
    precious = put("precious")
    await sh(tools, "mkdir sub; cd sub; rmdir ../sub")
    assert "was not run" in (await sh(tools, "rm precious"))["stderr"]
    assert precious.exists()
    assert (await sh(tools, "ls"))["stdout"] == "precious\n"


async def test_long_commands_run_and_long_output_keeps_head_and_tail(tools):
    result = await sh(tools, f"cat <<END\nA{'x' * 200_000}Z\nEND")
    half = "x" * 14_998
    assert result["stdout"] == f"Ax{half}\n[170003 characters cut]\n{half}Z\n"


async def test_blocked_commands_do_not_run(make, workdir):
    tools = make(options={"Bash": ToolOptions(blocked_commands=["touch"])})
    assert "blocked" in (await sh(tools, "true; touch made"))["error"]
    assert not (workdir / "made").exists()


async def test_the_saved_shell_has_no_given_secret_and_goes_on_close(tools, sandbox):
    state = (await sh(tools, "mine=1; echo $__sb_dir"))["stdout"].strip()
    saved = (await sandbox.exec(f"cat {state}/state")).stdout
    assert "mine=" in saved
    assert "made-up-secret" not in saved
    await tools.close()
    assert (await sandbox.exec(f"test -e {state}")).exit_code == 1


async def test_a_destroyed_sandbox_is_an_error_and_not_an_exception(tools, sandbox):
    await sh(tools, "true")
    await sandbox.destroy()
    assert "terminated" in (await sh(tools, "true"))["error"]


@pytest.mark.parametrize("sandbox", ["no-stream"], indirect=True)
async def test_cancelling_kills_the_command_without_streams_too(tools):
    child = sleeper()
    call = asyncio.create_task(sh(tools, f"setsid {child} & wait"))
    await eventually(lambda: running(child))
    call.cancel()
    await eventually(lambda: running(child) == 0 and call.cancelled())


@pytest.mark.parametrize(
    "timeout, limits",
    [
        (None, "120000 ms by default, and at most 600000"),
        (900, "900000 ms by default, and at most 900000"),
    ],
)
async def test_the_model_is_told_the_timeouts_that_apply(make, timeout, limits):
    model = TestModel(call_tools=[])
    tools = make(options={"Bash": ToolOptions(timeout=timeout)})
    await Agent(model, toolsets=[tools]).run("Go.")
    offered = {tool.name: tool for tool in model.last_model_request_parameters.function_tools}
    assert limits in offered["Bash"].description
