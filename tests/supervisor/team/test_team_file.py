import textwrap

import pytest

from sandbank_supervisor.specs.team import TeamFileError, load_team

WHOLE = '''\
providers = ["bubblewrap", "local"]

[context]
spec = { endpoints = ["/users"], note = "é" }

[agents.worker]
command = """
echo one
echo two"""
replicas = 3
restarts = 2
timeout = 600
daemon = true
env = { MODE = "fast" }
pass_env = ["LANG"]
mounts = ["."]
setup = "true"
network = true

[agents.lead]
command = "true"

[limits]
max_agents = 4
'''
AGENT = '[agents.a]\ncommand = "true"\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text):
        path = tmp_path / "team.toml"
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return load_team(path.relative_to(tmp_path))

    return load


@pytest.fixture
def mistakes(load):
    def mistakes(text):
        with pytest.raises(TeamFileError) as refusal:
            load(text)
        return str(refusal.value).splitlines()

    return mistakes


def test_every_key_reaches_the_spec(load, tmp_path):
    team = load(WHOLE)
    worker, lead = team.specs(tmp_path)
    assert team.providers == ["bubblewrap", "local"]
    assert team.context == {"spec": {"endpoints": ["/users"], "note": "é"}}
    assert team.limits.max_agents == 4
    assert (worker.name, worker.command, worker.setup) == ("worker", "echo one\necho two", "true")
    assert (worker.replicas, worker.restarts, worker.timeout) == (3, 2, 600)
    assert (worker.daemon, worker.network, dict(worker.env)) == (True, True, {"MODE": "fast"})
    assert (list(worker.pass_env), list(map(str, worker.mounts))) == (["LANG"], [str(tmp_path)])
    assert (lead.replicas, lead.daemon, lead.files) == (None, False, tmp_path)


def test_without_providers_only_a_real_sandbox_will_do(load):
    assert load(AGENT).providers == ("bubblewrap",)


@pytest.mark.parametrize(
    "saved",
    [
        WHOLE.encode("utf-8-sig"),
        WHOLE.replace("\n", "\r\n").encode("utf-8-sig"),
        WHOLE.replace("bubblewrap", "BubbleWrap").encode(),
    ],
    ids=["bom", "bom-crlf", "letter-case"],
)
def test_files_as_people_save_them_read_like_clean_ones(load, saved):
    assert load(saved) == load(WHOLE)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("right", "wrong", "place", "advice"),
    [
        ("providers", "provider", "1: provider", "Did you mean 'providers'?"),
        ('"local"', '\n"locl"', "2: providers[1]", "Did you mean 'local'?"),
        ('["bubblewrap", "local"]', '"local"', "1: providers", "expected a list"),
        ('["bubblewrap", "local"]', "[]", "1: providers", "cannot be empty"),
        ('"é"', "nan", "4: context.spec", "no nan or inf"),
        ("spec =", '"" =', "4: context.''", "1 to 512 characters"),
        ("replicas", "replcias", "10: agents.worker.replcias", "Did you mean 'replicas'?"),
        ("replicas", "REPLICAS", "10: agents.worker.REPLICAS", "Did you mean 'replicas'?"),
        ("replicas", "zzz", "10: agents.worker.zzz", "The keys here are: command, model"),
        ("replicas", "on_deadlock", "10: agents.worker.on_deadlock", "top of the file"),
        ("= 3", '= "3"', "10: agents.worker.replicas", "expected a whole number, found a string"),
        ("= 3", "= true", "10: agents.worker.replicas", "expected a whole number"),
        ("= 3", "= 0", "10: agents.worker.replicas", "replicas"),
        ("= 3", "= 3_000_000_000", "24: limits.max_agents", "the limit is 4"),
        ("= 2", "= -1", "11: agents.worker.restarts", "restarts"),
        ("= 600", '= "600"', "12: agents.worker.timeout", 'a duration such as "90s"'),
        ("= 600", '= "0m"', "12: agents.worker.timeout", "must be above 0"),
        ("= 600", "= nan", "12: agents.worker.timeout", "timeout"),
        ('"fast"', "1", "14: agents.worker.env.MODE", "expected a string"),
        ('["."]', '["absent"]', "16: agents.worker.mounts[0]", "there is nothing at /"),
        ('["."]', '["${NOT_SET}"]', "16: agents.worker.mounts[0]", "NOT_SET is not set"),
        ("agents.lead", "agents.orchestrator", "20: agents.orchestrator", "choose another"),
        ("agents.lead", "agents.worker-2", "20: agents.worker-2", "two agents"),
        ('command = "true"', 'comand = "x"', "21: agents.lead.comand", "Did you mean 'command'?"),
        ('command = "true"', "", "20: agents.lead", "needs a `command`, or a `model`"),
        ('command = "true"', 'command = "x"\ndaemon = true', "6: agents", "every agent"),
        ("[limits]", "[limit]", "23: limit", "Did you mean 'limits'?"),
        ("max_agents = 4", "max_agents = 3", "24: limits.max_agents", "has 4 agents"),
        ("= 600", "= 10 minutes", "12", "not valid TOML"),
        ("= 600", "=\xa0600", "12", "Retype the no-break space"),
        ("max_agents = 4", "max_agents = [", "24", "not valid TOML"),
    ],
)
def test_a_mistake_gets_its_place_and_advice(mistakes, right, wrong, place, advice, newline):
    [line] = mistakes(WHOLE.replace(right, wrong).replace("\n", newline).encode("utf-8-sig"))
    assert line.startswith(f"team.toml:{place}: ")
    assert advice in line


def test_the_place_is_not_that_of_the_same_word_elsewhere(mistakes):
    lines = mistakes('''\
        # timeout = "soon"
        [agents.a]
        timeout = 5
        command = """
        [agents.b]
        timeout = 1"""
        [agents]
        c = { command = "true", "timeout" = [] }
        b.command = "timeout 1 true"
        b.timeout = "soon"
    ''')
    assert [line.split(": ")[:2] for line in lines] == [
        ["team.toml:8", "agents.c.timeout"],
        ["team.toml:10", "agents.b.timeout"],
    ]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "a team needs an agent"),
        ("[agents]", "a team needs an agent"),
        ('[agents]\ncommand = "true"', "such as [agents.worker]"),
        ('[[agents]]\ncommand = "true"', "expected a table, found a list"),
        ('[agent.a]\ncommand = "true"', "Did you mean 'agents'?"),
        (AGENT.encode("utf-16"), "Save the file as UTF-8"),
        ("a = " + "[" * 100_000, "at most 32 levels"),
        ("a = " + "9" * 5000, "not valid TOML"),
        ("#" * 2**20 + "\n", "at most 1 MiB"),
    ],
    ids=range(9),
)
def test_files_that_are_no_team(mistakes, text, advice):
    [line] = mistakes(text)
    assert advice in line


def test_a_flood_of_mistakes_is_cut_short(mistakes):
    lines = mistakes(AGENT + "".join(f"key{n} = 1\n" for n in range(50)))
    assert (len(lines), lines[-1]) == (21, "team.toml: and 30 more mistakes")


def test_a_refusal_does_not_repeat_a_secret(mistakes):
    assert "made-up-key" not in "".join(mistakes(AGENT + 'env = "KEY=made-up-key"'))


def test_dates_in_the_context_become_text(load):
    team = load("[context]\nwhen = [2030-01-02, 2030-01-02T03:04:05Z]\n" + AGENT)
    assert team.context == {"when": ["2030-01-02", "2030-01-02T03:04:05+00:00"]}


def test_mounts_are_expanded_and_start_from_the_files_folder(tmp_path, monkeypatch):
    for name in ("team/near", "home/far", "given"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIVEN", str(tmp_path / "given"))
    path = tmp_path / "team/team.toml"
    path.write_text(AGENT + 'mounts = ["${NOT_SET:-near}", "~/far", "${GIVEN}", "${NOT_SET:-}"]')
    expected = [str(tmp_path / name) for name in ("team/near", "home/far", "given")]
    assert load_team(path).agents["a"].mounts == expected


def test_every_duration_may_have_a_unit(load):
    team = load("""
        limits.timeout = "1d"
        workspace.lock_ttl = "90s"
        subagents.b = { timeout = "1.5 H", tool_options.Bash.timeout = "2m" }
        agents.a = { command = "true", timeout = "10m", auto_destroy_minutes = "2h" }
    """)
    (agent,), kind = team.specs(), team.subagent_types()["b"]
    assert (team.limits.timeout, team.workspace.lock_ttl) == (86400, 90)
    assert (kind.timeout, kind.tool_options["Bash"].timeout) == (5400, 120)
    assert (agent.timeout, agent.auto_destroy_minutes) == (600, 120)
