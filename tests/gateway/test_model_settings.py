"""What an operator can open up in model.json."""

import pytest

from tests.gateway.process import Gateway
from tests.gateway.samples import QUESTION, about_picture
from tests.support import models
from tests.support.server import Server

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def gateway():
    tiny = models.tiny(chat_template="mine.jinja", override_generation_config={"max_new_tokens": 9})
    tiny.files["mine.jinja"] = "{% for m in messages %}<{{ m.content }}>{% endfor %}!"
    served = {"tiny": tiny, "vision": models.vision(allowed_media_domains=["127.0.0.1"])}
    with Server(served) as server, Gateway(server.grpc) as running:
        yield running


def test_a_chat_template_of_ones_own(gateway):
    tokens = gateway.json("/tokenize", model="tiny", messages=QUESTION)["tokens"]
    prompt = gateway.json("/detokenize", model="tiny", tokens=tokens)["prompt"]
    assert prompt == f"<{QUESTION[0]['content']}>!"


def test_the_models_cap_holds_for_a_null_max_tokens(gateway):
    reply = gateway.json("/v1/completions", model="tiny", prompt="a", max_tokens=None)
    assert reply["usage"]["completion_tokens"] == 9


def test_pictures_come_only_from_named_hosts_and_never_by_redirect(gateway, picture_host):
    def ask(url):
        body = {"messages": about_picture(url), "max_tokens": 3, "temperature": 0}
        return gateway.post("/v1/chat/completions", model="vision", **body)

    reply = ask(f"{picture_host.url}/red.png").json()
    assert "red" in reply["choices"][0]["message"]["content"].lower()
    assert ask(f"http://localhost:{picture_host.server_port}/unnamed.png").status_code == 400
    ask(f"{picture_host.url}/moved")
    assert picture_host.asked == ["/red.png", "/moved"]
