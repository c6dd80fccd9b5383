"""Against a stand-in for Parallel's API, shaped after its SDK, parallel-web 1.3.7."""

import pytest
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from sandbank_supervisor.agents.tools import ResultCache, Web

pytestmark = pytest.mark.parametrize("sandbox", ["local"], indirect=True)
FETCH = "WebFetch", {"url": "https://a.example/old", "prompt": "Who?"}


@pytest.fixture
def tools(make, parallel):
    echo = FunctionModel(lambda sent, info: ModelResponse([TextPart(sent[0].parts[0].content)]))
    url = f"http://127.0.0.1:{parallel.server_port}"
    web = Web("made-up", echo, base_url=url)
    return make(["WebSearch", "WebFetch"], web=web, cache=ResultCache())


async def test_search_gives_ten_results_outside_the_blocked_domains(tools, parallel):
    urls = ["https://x.bad.example/", *(f"https://notbad.example/{n}" for n in range(11))]
    parallel.answer = 200, {"results": [{"url": u, "title": "T", "excerpts": ["a"]} for u in urls]}
    args = {"query": "q", "allowed_domains": [".example"], "blocked_domains": ["bad.example"]}
    result = await tools.call("WebSearch", args)
    assert result["results"] == [{"title": "T", "url": url, "snippet": "a"} for url in urls[1:11]]
    tools.files_changed()
    assert await tools.call("WebSearch", args) == result
    ((path, key, body),) = parallel.requests
    assert (path, key, body["search_queries"]) == ("/v1/search", "made-up", ["q"])
    assert body["advanced_settings"]["source_policy"]["include_domains"] == [".example"]


async def test_fetch_has_the_model_answer_from_the_page(tools, parallel):
    page = {"url": "https://a.example/new", "excerpts": [], "full_content": "The whole page"}
    parallel.answer = 200, {"results": [page], "errors": []}
    result = await tools.call(*FETCH)
    assert "The whole page" in result["response"]
    assert "Who?" in result["response"]
    assert (result["url"], result["final_url"]) == (FETCH[1]["url"], page["url"])
    assert parallel.requests[0][0] == "/v1/extract"
    assert [need.id for need in await tools.needs(*FETCH)] == ["a.example"]


@pytest.mark.parametrize(
    ("answer", "status", "retryable"),
    [
        ((429, {}), 429, True),
        ((401, {"error": "bad key made-up"}), 401, False),
        ((200, "a portal"), 200, False),
        (
            (200, {"results": [], "errors": [{"error_type": "x", "http_status_code": 503}]}),
            503,
            True,
        ),
    ],
)
async def test_errors_say_whether_to_retry(tools, parallel, answer, status, retryable):
    parallel.answer = answer
    result = await tools.call(*FETCH)
    assert (result["status_code"], result["retryable"]) == (status, retryable)
    assert "made-up" not in result["error"]


@pytest.mark.parametrize(
    "url", ["a.txt", "http://u@a.example", "http://a.\nexample", "http://ß.example", "http://a:x"]
)
async def test_only_plain_web_addresses_are_fetched(tools, parallel, url):
    assert "Bad input" in (await tools.call("WebFetch", {"url": url, "prompt": ""}))["error"]
    assert not parallel.requests
