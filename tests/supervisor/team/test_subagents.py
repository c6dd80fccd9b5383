import json

import pytest

from sandbank_supervisor import Session
from sandbank_supervisor.specs.team import TeamFileError, load_team

LEAD = '[agents.lead]\nmodel = "anthropic:any"\nprompt = "Go."\n'
PROFILES = {"subagentTypes": {"review": {"systemPrompt": "Prüfe.", "tools": ["Read"]}}}


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "team.toml").write_text(text)
        return load_team(tmp_path / "team.toml")

    return load


def test_a_model_agent_its_types_and_limits_are_read(load):
    team = load(f"""{LEAD}
        policy = {{ writable_paths = ["src"], require_approval = [{{ tool = "Bash" }}] }}
        [subagents.research]
        tools = ["Read"]
        pass_env = []
        [limits]
        max_cost = 2
    """)
    (lead,) = team.specs()
    assert (lead.command, lead.model, lead.prompt) == (None, "anthropic:any", "Go.")
    assert lead.policy.writable_paths == ("src",) and lead.policy.asks("Bash", ())
    research = team.subagent_types()["research"]
    assert (research.tools, research.pass_env, research.mounts) == (["Read"], [], ())
    assert (team.limits.max_cost, team.limits.max_depth) == (2, 3)


def test_a_models_options_are_read(load, tmp_path):
    team = load(f"""{LEAD}
        context_options = {{ max_tokens = 8192, global_path = "rules.md", skill_paths = ["s"] }}
        tool_options.Bash = {{ timeout = 5, blocked_commands = ["rm"] }}
        [subagents.research]
        result_cache = true
    """)
    (lead,) = team.specs()
    assert (lead.context_options.max_tokens, lead.tool_options["Bash"].timeout) == (8192, 5)
    assert lead.context_options.global_path == str(tmp_path / "rules.md")
    assert team.subagent_types()["research"].result_cache and not lead.result_cache


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ('command = "true"', "1: agents.lead: give a `command` or a `model`, not both"),
        ('tools = ["read"]', "4: agents.lead.tools[0]: there is no tool 'read'"),
        ("context_options.max_token = 1", "4: agents.lead.context_options.max_token: unknown"),
        ("context_options.summarizer_model = 1", "must be a model's name"),
        ("tool_options.Bash.timout = 1", "Did you mean 'timeout'?"),
        ("tool_options.Bash.timeout = 0", "must be above 0, not 0"),
        ("tool_options.bash.timeout = 1", "can be set for Bash, "),
        ("tool_options.Read.allowed_paths = []", "in `policy`"),
        ("policy.writeable_paths = []", "Did you mean 'writable_paths'?"),
        ('policy.grants = [{ kind = "a", scop = "b" }]', "Did you mean 'scope'?"),
        ("[subagents.a]\nmax_steps = 0", "5: subagents.a.max_steps: must be at least 1"),
        ('[subagents.a]\ncommand = "sh"\nsystem_prompt = "x"', "4: subagents.a: `system_prompt`"),
        ('[subagents."a/b"]', "1 to 64 letters"),
        ("[limits]\nmax_cost = nan", "5: limits.max_cost: should be a finite number"),
        ("[limits]\nmax_concurrent = 0", "5: limits.max_concurrent: must be at least 1"),
    ],
)
def test_a_mistake_is_named(load, more, complaint):
    with pytest.raises(TeamFileError) as raised:
        load(LEAD + more)
    assert complaint in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_profiles_read_the_same_however_they_were_saved(load, tmp_path, encoding):
    text = json.dumps(PROFILES, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "shared.json").write_bytes(text.encode(encoding))
    review = Session(profiles=load(f'profiles = "shared.json"\n{LEAD}').profiles).subagents[
        "review"
    ]
    assert (review.system_prompt, review.tools) == ("Prüfe.", ["Read"])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{\n,", "shared.json:2: this is not valid JSON"),
        ("[]", 'expected {"subagentTypes"'),
        ('{"subagentTypes": {"a": {"Tools": []}}}', "type 'a': unknown key 'Tools'"),
        ('{"subagentTypes": {"a": {"tools": "Read"}}}', "type 'a': tools: expected a list"),
        ('{"subagentTypes": {"a": {}, "a": {}}}', "the key 'a' appears twice"),
    ],
)
def test_a_mistake_in_the_profiles_is_named(load, tmp_path, text, complaint):
    (tmp_path / "shared.json").write_text(text)
    with pytest.raises(TeamFileError) as raised:
        load(f'profiles = "shared.json"\n{LEAD}')
    assert complaint in str(raised.value)
