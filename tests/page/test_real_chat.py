"""The chat with real models."""

import json
import subprocess

import pytest
from playwright.sync_api import expect

from tests.gateway.process import Gateway
from tests.page.browser import ask, finished, opened, press, sent, unfold

SYSTEM = {"role": "system", "content": "You're brief. Never say $HOME."}
FRANCE = {"role": "user", "content": "What is the capital of France?"}
ITALY = {"role": "user", "content": "And of Italy?"}


@pytest.fixture(scope="module")
def gateway(stack):
    with Gateway(stack.grpc, "--alias", "gpt-4=vllm_model") as running:
        yield running


@pytest.fixture
def page(browser, gateway, width):
    with opened(browser, gateway.url, width) as page:
        expect(page.get_by_label("Model or adapter")).to_have_value("vllm_model")
        unfold(page, "Chats and settings")
        page.get_by_label("Temperature").fill("0")
        yield page


def without_end(route):
    route.continue_(post_data=json.dumps(route.request.post_data_json | {"ignore_eos": True}))


def test_two_models_answer_side_by_side_and_each_curl_command_gives_its_answer(page, reference):
    offered = page.get_by_label("Model or adapter").locator("option").all_inner_texts()
    assert {"alpha", "gpt-4", "tiny"} <= set(offered) and "embedder" not in offered
    page.get_by_label("System prompt").fill(SYSTEM["content"])
    page.get_by_label("Max tokens").fill("5")
    page.get_by_label("Compare with").select_option("alpha")
    expected = []
    for lora in (None, "alpha"):
        first = reference.text([SYSTEM, FRANCE], 5, lora=lora)
        so_far = [SYSTEM, FRANCE, {"role": "assistant", "content": first}, ITALY]
        expected.append((first, reference.text(so_far, 5, lora=lora)))
    assert expected[0] != expected[1]
    for question, texts in zip((FRANCE, ITALY), zip(*expected, strict=True), strict=True):
        ask(page, question["content"])
        finished(page)
        expect(page.locator(".turn").last.locator(".text")).to_have_text(list(texts))
    expect(page.locator(".answer").first).to_contain_text("at its limit of tokens")

    page.get_by_label("Max tokens").fill("2")
    page.get_by_label("Compare with").select_option("tiny")
    press(page.locator(".answer").last, "Copy as curl")
    expect(page.get_by_role("status")).to_have_text("Copied.")
    printed = subprocess.check_output(["sh", "-c", page.evaluate("navigator.clipboard.readText()")])
    assert json.loads(printed)["choices"][0]["message"]["content"] == expected[1][1]


def test_a_full_context_is_told_and_the_oldest_turns_are_left_out(page, stack):
    page.get_by_label("Model or adapter").select_option("tiny")
    context = stack.status("tiny").context_length
    page.route("**/v1/chat/completions", without_end)
    expect(ask(page, "1" * (context - 300))).to_contain_text("The context is full")
    page.get_by_label("Max tokens").fill("4")
    for number, question in enumerate(["Go on.", "2" * (context // 2), "3" * (context // 2)]):
        expect(ask(page, question)).to_contain_text("4 tokens")
        expect(page.locator(".left-out")).to_have_count([1, 1, 3][number])
    assert [each["content"] for each in sent(page)[-1]["messages"]] == [question]

    expect(ask(page, "4" * context)).to_contain_text("does not fit the model's context")
    expect(ask(page, "Short")).to_contain_text("4 tokens")


def test_stop_frees_the_engine_and_keeps_what_was_said(page, stack):
    page.route("**/v1/chat/completions", without_end)
    answer = ask(page, "Tell me a long story.")
    expect(answer).to_contain_text("tokens/s")
    press(page, "Stop")
    expect(answer).to_contain_text("Stopped.")
    stack.assert_idle("vllm_model", timeout=20)
    assert answer.locator(".text").inner_text()
