"""What every route shares: keys, limits, CORS, request ids, TLS and the API page."""

import socket
import ssl

import httpx
import pytest
import trustme

from tests.gateway.process import Gateway
from tests.support.scripted_engine import answer

SITE = "https://app.example"
KEY = {"Authorization": "Bearer from-file"}
BODY = {"prompt": "a", "max_tokens": 2}


@pytest.fixture(scope="module")
def guarded(scripted_server, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("# a comment\n\nfrom-file\n")
    flags = ("--api-key-file", keys, "--max-body-bytes", 1000, "--cors-origin", SITE)
    env = {"TRITON_VLLM_API_KEYS": "first, second"}
    with Gateway(scripted_server.grpc, *flags, "--access-log", env=env) as running:
        yield running


def test_keys_guard_every_route_but_health(guarded):
    paths = guarded.http.get("/openapi.json", headers=KEY).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", "/docs"), ("get", "/openapi.json"), ("get", "/no/such/route")]
    assert len(routes) == 23

    for method, path in routes:
        expected = 200 if path.startswith("/health") else 401
        assert (path, guarded.http.request(method, path).status_code) == (path, expected)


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
def test_ways_to_show_a_key(guarded, credentials, status):
    assert guarded.http.post("/generate", json=BODY, **credentials).status_code == status
    assert "from-file" not in guarded.log


@pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/worker_generate"])
def test_the_body_limit_holds_with_and_without_a_length(guarded, path):
    for content in (b" " * 1001, iter([b" " * 600] * 2)):
        reply = guarded.http.post(path, content=content, headers=KEY)
        assert (reply.status_code, "--max-body-bytes" in reply.text) == (413, True)
    at_the_limit = b'{"prompt": "a"}'.ljust(1000)
    assert guarded.http.post("/generate", content=at_the_limit, headers=KEY).status_code == 200


def test_endless_headers_are_cut_off(guarded):
    address = guarded.http.base_url
    with socket.create_connection((address.host, address.port), timeout=60) as caller:
        caller.sendall(b"POST /generate HTTP/1.1\r\nX-Filler: ")
        with pytest.raises(ConnectionError):
            caller.sendall(b"x" * (64 << 20))
    assert guarded.http.get("/health", headers={"X-Filler": "x" * 60_000}).status_code == 200


def test_an_offer_of_http2_does_not_cost_the_body(guarded):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    assert guarded.http.post("/generate", json=BODY, headers=KEY | offer).status_code == 200


def test_cors_admits_only_the_named_origin(guarded):
    def preflight(origin):
        asking = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return guarded.http.options("/generate", headers={"Origin": origin} | asking)

    assert preflight(SITE).headers["access-control-allow-origin"] == SITE
    assert "access-control-allow-origin" not in preflight("https://other.example").headers
    refusal = guarded.http.post("/generate", json=BODY, headers={"Origin": SITE})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, SITE)


def test_a_page_cannot_post_a_form(guarded):
    form = KEY | {"Origin": "https://other.example", "Content-Type": "text/plain"}
    assert (
        guarded.http.post("/generate", content=b'{"prompt":"a"}', headers=form).status_code == 415
    )


def test_request_ids_are_passed_through_or_made(guarded):
    def returned(offered):
        return guarded.http.get("/stats", headers={"X-Request-Id": offered}).headers["x-request-id"]

    assert returned("order 17") == "order 17"
    made = {returned(offered) for offered in (b"", b"", b"caf\xe9", b"x" * 201)}
    assert [len(each) for each in made] == [32] * 4


def test_wrong_methods_and_near_misses_say_what_is_right(guarded):
    assert guarded.http.get("/generate", headers=KEY).headers["allow"] == "POST"
    assert guarded.http.head("/health").status_code == 200
    assert "'/v1/chat/completions'" in guarded.http.post("/chat/completions", headers=KEY).text


def test_the_api_page_stands_alone(guarded):
    page = guarded.http.get("/docs", headers=KEY).text
    assert "POST /worker_generate_stream" in page
    assert "http" not in page


def test_every_example_of_the_api_page_works(gateway):
    for path, methods in gateway.http.get("/openapi.json").json()["paths"].items():
        if body := methods.get("post", {}).get("requestBody"):
            reply = gateway.post(path, **body["content"]["application/json"]["example"])
            assert reply.status_code == 200, reply.text
            assert reply.text.count('"error_code":') == reply.text.count('"error_code":0')


def test_https_and_no_cors_by_default(scripted_server, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    flags = ("--https-cert", tmp_path / "cert.pem", "--https-key", tmp_path / "key.pem")

    with Gateway(scripted_server.grpc, *flags, verify=trusting) as gateway:
        reply = gateway.http.post("/generate", json=BODY, headers={"Origin": SITE})
        assert reply.json() == {"text": answer("a", 2)}
        assert "access-control-allow-origin" not in reply.headers
        with pytest.raises(httpx.TransportError):
            gateway.http.get(gateway.url.replace("https", "http") + "/health")
