"""The hint for installing an extra names the place that Sandbank came from."""

import json

import pytest

from sandbank_agent.extras import install_command

GIT = {"vcs": "git", "commit_id": "abc"}
FROM_SOURCE = "get Sandbank's source, and run pip install '.[mcp]' in its folder"


@pytest.mark.parametrize(
    ("origin", "hint"),
    [
        (
            {"url": "https://example.com/s.git", "vcs_info": GIT},
            "run pip install 'sandbank[mcp] @ git+https://example.com/s.git@abc'",
        ),
        (
            {"url": "file://HERE/s.whl", "archive_info": {}},
            "run pip install 'sandbank[mcp] @ file://localhostHERE/s.whl'",
        ),
        ({"url": "file://HERE", "dir_info": {"editable": True}}, "run pip install -e 'HERE[mcp]'"),
        ({"url": "file://HERE/deleted.whl", "archive_info": {}}, FROM_SOURCE),
        (None, FROM_SOURCE),
    ],
)
def test_the_hint_never_leads_to_an_index(tmp_path, monkeypatch, origin, hint):
    (tmp_path / "s.whl").touch()
    (installed := tmp_path / "sandbank-1.dist-info").mkdir()
    if origin:
        record = json.dumps(origin).replace("HERE", str(tmp_path))
        (installed / "direct_url.json").write_text(record)
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(tmp_path)])
        assert install_command("mcp") == hint.replace("HERE", str(tmp_path))
