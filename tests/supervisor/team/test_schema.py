"""The JSON Schema and the docs' tables of keys agree with the declaration of the options."""

import json
import re
import tomllib

import pytest
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

from sandbank_supervisor.cli import app
from support.command import ROOT

AGENT = '[agents.a]\ncommand = "true"\n'
DESCRIBED_IN_A_POLICYS_ROW = {"Grant", "ApprovalRule"}


@pytest.fixture(scope="module")
def schema():
    printed = CliRunner().invoke(app, ["schema"])
    assert printed.exit_code == 0
    return json.loads(printed.output)


@pytest.fixture(scope="module")
def tables(schema):
    """The keys of each kind of table, by the name of its model."""
    models = {"Team": schema, **schema["$defs"]}
    return {name: model["properties"] for name, model in models.items()}


def test_the_examples_and_the_docs_team_files_fit_the_schema(schema):
    Draft202012Validator.check_schema(schema)
    files = [*ROOT.glob("examples/*/*.toml"), *ROOT.glob("supervisor/*/cli/starter/team.toml")]
    texts = [file.read_text() for file in files]
    for page in ROOT.glob("docs/**/*.md"):
        texts += re.findall(r"(?ms)^```toml\n(.*?)^```", page.read_text())
    assert len(texts) > 10
    for text in texts:
        Draft202012Validator(schema).validate(tomllib.loads(text))


@pytest.mark.parametrize(
    "text",
    [
        "",
        AGENT + "replcias = 2",
        AGENT + "replicas = 0",
        AGENT + 'network = "false"',
        AGENT + 'timeout = "soon"',
        AGENT + "timeout = 0",
        AGENT + 'tools = ["read"]',
        AGENT + 'runner = "claude"',
        AGENT + "policy.writeable_paths = []",
        AGENT + "[limits]\nmax_agents = 0",
        AGENT + "[[jobs]]\npayload = 1",
    ],
    ids=lambda text: text.rpartition("\n")[2],
)
def test_an_editor_would_mark_these_mistakes(schema, text):
    assert not Draft202012Validator(schema).is_valid(tomllib.loads(text))


def test_every_key_has_a_description(tables):
    keys = {(name, key): field for name, table in tables.items() for key, field in table.items()}
    assert [key for key, field in keys.items() if not field.get("description")] == []


def documented_tables():
    """Each Markdown table under a comment `<!-- keys: MODEL -->`, as its rows by key."""
    for page in ROOT.glob("docs/**/*.md"):
        for name, table in re.findall(r"<!-- keys: (\w+) -->\n+((?:\|.*\n)+)", page.read_text()):
            heading, _, *rows = (
                [cell.strip() for cell in row.split("|")[1:]] for row in table.splitlines()
            )
            by_key = {
                key: dict(zip(heading, row, strict=True))
                for row in rows
                for key in re.findall(r"`\[*(\w+)", row[0])
            }
            yield page.name, name, by_key


def test_the_docs_list_every_key_with_its_default(tables):
    documented = list(documented_tables())
    unlisted = tables.keys() - {name for _, name, _ in documented} - DESCRIBED_IN_A_POLICYS_ROW
    assert not unlisted, "give each a table in the docs, under <!-- keys: MODEL -->"
    for page, name, rows in documented:
        assert rows.keys() == tables[name].keys(), f"the table of {name} in {page}"
        for key, row in rows.items():
            default = tables[name][key].get("default")
            shown = row.get("Default", "").replace("_", "")
            if default not in (None, "", [], {}) and shown and "the parent's" not in shown:
                # 20.0 is written as 20.
                expected = json.dumps(default).removesuffix(".0").replace("_", "")
                assert re.search(rf"(?<![\w.]){re.escape(expected)}(?![\w.])", shown), (page, key)
