"""What every route shares: keys, limits, CORS, request ids and the API page."""

import re

import pytest

from tests.unit.gateway.fakes import InProcess
from triton_vllm_gateway.http import body

SITE = "https://app.example"
KEY = {"Authorization": "Bearer from-file"}
BODY = {"prompt": "a", "max_tokens": 2}


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    (keys := tmp_path / "keys").write_text("# a comment\n\nfrom-file\n")
    monkeypatch.setenv("TRITON_VLLM_API_KEYS", "first, second")
    return InProcess("--api-key-file", keys, "--max-body-bytes", 1000, "--cors-origin", SITE)


async def in_parts(*parts):
    for part in parts:
        yield part


async def test_keys_guard_every_route_but_health(guarded):
    paths = (await guarded.get("/openapi.json", headers=KEY)).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", "/docs"), ("get", "/openapi.json"), ("get", "/no/such/route")]
    assert len(routes) > 30

    for method, path in routes:
        expected = 200 if path.startswith("/health") else 401
        assert (path, (await guarded.request(method, path)).status_code) == (path, expected)


@pytest.mark.parametrize(
    ("credentials", "status"),
    [
        ({"headers": KEY}, 200),
        ({"headers": {"Authorization": "bearer first"}}, 200),
        ({"headers": {"X-Api-Key": "second"}}, 200),
        ({"auth": ("anyone", "first")}, 200),
        ({"headers": {"Authorization": "Bearer firs"}}, 401),
        ({"headers": {"Authorization": "Bearer # a comment"}}, 401),
        ({"headers": {"Authorization": "Bearer"}}, 401),
        ({"headers": {"Authorization": b"Basic \xff="}}, 401),
        ({"headers": {"Authorization": b"Bearer \xff"}}, 401),
    ],
    ids=str,
)
async def test_ways_to_show_a_key(guarded, credentials, status):
    assert (await guarded.post("/generate", json=BODY, **credentials)).status_code == status


@pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/worker_generate"])
async def test_the_body_limit_holds_with_and_without_a_length(guarded, path):
    for content in (b" " * 1001, in_parts(b" " * 600, b" " * 600)):
        reply = await guarded.post(path, content=content, headers=KEY)
        assert (reply.status_code, "--max-body-bytes" in reply.text) == (413, True)
    at_the_limit = b'{"prompt": "a"}'.ljust(1000)
    assert (await guarded.post("/generate", content=at_the_limit, headers=KEY)).status_code == 200


async def test_cors_admits_only_the_named_origin(guarded):
    async def preflight(origin):
        asking = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return await guarded.options("/generate", headers={"Origin": origin} | asking)

    assert (await preflight(SITE)).headers["access-control-allow-origin"] == SITE
    assert "access-control-allow-origin" not in (await preflight("https://other.example")).headers
    refusal = await guarded.post("/generate", json=BODY, headers={"Origin": SITE})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, SITE)


async def test_a_page_cannot_post_a_form(guarded):
    form = KEY | {"Origin": "https://other.example", "Content-Type": "text/plain"}
    assert (
        await guarded.post("/generate", content=b'{"prompt":"a"}', headers=form)
    ).status_code == 415


async def test_request_ids_are_passed_through_or_made(guarded):
    async def returned(offered):
        return (await guarded.get("/stats", headers={"X-Request-Id": offered})).headers[
            "x-request-id"
        ]

    assert await returned("order 17") == "order 17"
    made = {await returned(offered) for offered in (b"", b"", b"caf\xe9", b"x" * 201)}
    assert [len(each) for each in made] == [32] * 4


async def test_wrong_methods_and_near_misses_say_what_is_right(guarded):
    reply = await guarded.get("/v1/messages", headers=KEY)
    assert (reply.status_code, reply.headers["allow"], reply.json()["type"]) == (
        405,
        "POST",
        "error",
    )
    assert (await guarded.head("/health")).status_code == 200
    assert "'/v1/chat/completions'" in (await guarded.post("/chat/completions", headers=KEY)).text


async def test_the_api_page_stands_alone(guarded):
    page = (await guarded.get("/docs", headers=KEY)).text
    assert "POST /worker_generate_stream" in page
    assert "http" not in page


async def test_a_body_that_stops_coming_is_a_408(monkeypatch):
    monkeypatch.setattr(body, "PAUSE_SECONDS", 0.01)
    gateway = InProcess()
    task, caller = gateway.call("/generate")
    caller.put_nowait(caller.get_nowait() | {"more_body": True})
    await task
    assert gateway.sent[0]["status"] == 408


@pytest.mark.parametrize(
    ("flags", "host", "status"),
    [
        ("", "127.0.0.1:9000", 200),
        ("", "[::1]:9000", 200),
        ("", "other.example:9000", 403),
        ("", "localhost.other.example", 403),
        ("--allowed-host https://LLM.example", "llm.example:443", 200),
        ("--allowed-host *", "other.example", 200),
        ("--host 0.0.0.0", "other.example", 200),
        ("--host 0.0.0.0 --allowed-host llm.example", "other.example", 403),
    ],
)
async def test_without_keys_a_foreign_host_reaches_only_the_health_routes(flags, host, status):
    gateway = InProcess(*flags.split())
    gateway.headers["host"] = host
    for path in ("/", "/usage", "/v1/files", "/v1/batches", "/v1/models", "/stats", "/metrics"):
        assert (path, (await gateway.get(path)).status_code) == (path, status)
    for path in ("/v1/responses", "/v1/completions", "/worker_generate"):
        assert (path, (await gateway.ask(path)).status_code) == (
            path,
            status,
        )
    assert (await gateway.get("/health")).status_code == 200


async def test_the_page_needs_no_key_and_may_load_only_from_the_gateway(guarded):
    guarded.headers["host"] = "llm.example"
    page = await guarded.get("/")
    assert page.headers["content-security-policy"].startswith("default-src 'self';")
    files = re.findall(r'(?:src|href)="([^#].*?)"', page.text)
    assert {(await guarded.get(f"/{file}")).status_code for file in files} == {200}
