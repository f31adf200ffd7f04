"""The page's chat with a real model."""

import json
import subprocess

import pytest
from playwright.sync_api import expect

from tests.gateway.browser import ask, chromium, finished, opened

pytestmark = pytest.mark.extended

SYSTEM = {"role": "system", "content": "You're brief. Never say $HOME."}
FRANCE = {"role": "user", "content": "What is the capital of France?"}
ITALY = {"role": "user", "content": "And of Italy?"}


@pytest.fixture
def page(gateway):
    with chromium() as browser, opened(browser, gateway.url) as page:
        expect(page.get_by_label("Model or adapter")).to_have_value("vllm_model")
        page.get_by_label("Temperature").fill("0")
        yield page


def test_a_chat_has_the_models_answers_and_its_curl_command_gives_the_same(page, reference):
    offered = page.get_by_label("Model or adapter").locator("option").all_inner_texts()
    assert {"alpha", "gpt-4", "tiny"} <= set(offered) and "embedder" not in offered
    page.get_by_label("System prompt").fill(SYSTEM["content"])
    page.get_by_label("Max tokens").fill("12")
    first = reference.text([SYSTEM, FRANCE], 12)
    expect(ask(page, FRANCE["content"]).locator(".text")).to_have_text(first)
    finished(page)
    expect(page.locator(".answer")).to_contain_text("tokens/s")

    page.get_by_label("Stop texts").fill(" is")
    so_far = [SYSTEM, FRANCE, {"role": "assistant", "content": first}, ITALY]
    second, stop, _ = reference.text(so_far, 12).partition(" is")
    answer = ask(page, ITALY["content"])
    finished(page)
    assert stop and answer.locator(".text").inner_text() == second

    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("status")).to_have_text("Copied.")
    printed = subprocess.check_output(["sh", "-c", page.evaluate("navigator.clipboard.readText()")])
    assert json.loads(printed)["choices"][0]["message"]["content"] == second


def test_stop_frees_the_engine_and_keeps_what_was_said(page, stack):
    def without_end(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"ignore_eos": True}))

    page.route("**/v1/chat/completions", without_end)
    answer = ask(page, "Tell me a long story.")
    expect(answer).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    expect(answer).to_contain_text("Stopped.")
    stack.assert_idle("vllm_model", timeout=20)
    assert answer.locator(".text").inner_text()
