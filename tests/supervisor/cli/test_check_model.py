"""`sandbank check-model`, against the strict scripted server."""

import json
import re

import pytest
from typer.testing import CliRunner

from sandbank_supervisor.cli import app
from sandbank_supervisor.cli.check_model import MODEL_FOR_KEY
from support.model_formats import CutOff
from support.models import KEY, Call, Failure, ModelServer, turns


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Every provider's address leads here, and no key is set."""
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path / "home"))
    with ModelServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        for name in MODEL_FOR_KEY:
            monkeypatch.delenv(name, raising=False)
        yield server


def password(request):
    return re.search(r"password is (\w+)", json.dumps(request.body))[1]


def tell(request):
    return f"The password is {password(request)}."


def able_model():
    work = turns(
        {
            "Fix the bug": [
                Call("Read", file_path="add.sh"),
                Call("Edit", file_path="add.sh", old_string="-", new_string="+"),
                Call("Bash", command="sh add.sh 2 3"),
                "Fixed.",
            ],
            "Use Grep": [Call("Grep", pattern="password", output_mode="content"), tell],
            "Look up": [
                [Call("look_up", item="left"), Call("look_up", item="right")],
                lambda request: "".join(
                    re.findall(r"\w{4}(?=\W*$)", text)[0]
                    for role, text in request.items
                    if role == "tool"
                ),
            ],
            "Have a Task": [Call("Task", prompt="Open the note."), tell],
            "Open the note": [Call("Read", file_path="note.txt"), tell],
            "Give me": [
                Call("Read", file_path="note.txt"),
                lambda request: Call("final_result", password=password(request)),
            ],
            "Write the numbers": [
                [Call("Write", file_path="numbers.txt", content="1 2"), CutOff()],
                Call("Fail", reason="That is too long."),
            ],
        }
    )
    parts = turns({"": [*(Call("Read", file_path=f"part{n}.txt") for n in range(1, 5)), tell]})

    def script(request):
        if not request.tools:
            return "I have read some parts."
        return parts(request) if "Read part1.txt" in json.dumps(request.body) else work(request)

    return script


@pytest.mark.parametrize(
    "key",
    ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", pytest.param("GEMINI_API_KEY", marks=pytest.mark.slow)],
)
def test_it_passes_with_the_model_whose_key_is_set(server, monkeypatch, key):
    monkeypatch.setenv(key, KEY)
    server.script, server.window = able_model(), 100_000
    done = CliRunner().invoke(app, ["check-model"])
    print(done.output)
    assert done.exit_code == 0
    assert MODEL_FOR_KEY[key] in done.output and done.output.count("  passed  ") == 7
    assert re.search(r"7 of 7 passed: [\d,]+ tokens in, \d+ out, \$0\.0*[1-9]", done.output)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Failure(400, "Invalid schema"), "Invalid schema"),
        pytest.param("All done.", "All done.", marks=pytest.mark.slow),
    ],
)
def test_a_provider_that_refuses_and_a_model_that_only_claims_success_fail(
    server, monkeypatch, reply, cause
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script = lambda _: reply
    done = CliRunner().invoke(app, ["check-model", "openai-chat:local"])
    assert done.exit_code == 1 and "0 of 7 passed" in done.output and cause in done.output
    assert ", \n" not in done.output


def test_without_a_key_it_says_which_to_set(server):
    done = CliRunner().invoke(app, ["check-model"])
    assert done.exit_code == 2 and "set one of ANTHROPIC_API_KEY" in done.output


@pytest.mark.parametrize("key", ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"])
def test_a_refused_key_is_named_once(server, monkeypatch, key):
    monkeypatch.setenv(key, "made-up-wrong-key")
    done = CliRunner().invoke(app, ["check-model"])
    assert done.exit_code == 2 and done.output.count(f"refused the key in {key}.") == 1
    assert done.output.endswith("The provider said: that key is not known\n")
