"""What the cards and the chat say, in two windows, while models sleep and things fail."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.gateway.process import Gateway
from tests.page.browser import ask, card, fact, go_to, opened, press
from tests.support import weights
from tests.support.server import Server, scripted


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    torn = shutil.copytree(weights.adapter("gamma"), tmp_path_factory.mktemp("torn") / "torn")
    (torn / "adapter_model.safetensors").write_bytes(b"cut")
    served = {"vllm_model": scripted(), "sleepy": scripted({"torn": torn}, on_demand=True)}
    with Server(served) as running:
        yield running


@pytest.fixture(scope="module")
def gateway(server):
    with Gateway(server.grpc) as running:
        yield running


@pytest.fixture
def pages(browser, gateway):
    with (
        opened(browser, gateway.url, 1100) as cards,
        opened(browser, gateway.url, 320) as chat,
    ):
        go_to(cards, "Models")
        expect(state(cards, "vllm_model")).to_have_text("serving")
        expect(chat.get_by_label("Model or adapter")).to_have_value("vllm_model")
        yield cards, chat


def state(page, model):
    return card(page, model).locator(".badge")


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def test_a_folder_or_an_adapter_that_fails_has_its_cause(pages, server):
    cards, _ = pages
    expect(card(cards, "sleepy")).to_contain_text("torn is broken: adapter_model.safetensors")
    scripted(typo=1).write(server.repository / "new")
    expect(state(cards, "new")).to_have_text("failed")
    expect(card(cards, "new")).to_contain_text("unknown key 'typo'")
    shutil.rmtree(server.repository / "new")
    expect(card(cards, "new")).to_have_count(0)


def test_requests_wait_for_a_model_that_wakes(pages, server, gateway):
    cards, chat = pages
    expect(state(cards, "sleepy")).to_have_text("sleeping")
    (hold := server.version_folder("sleepy") / "hang_build").touch()
    chat.get_by_label("Model or adapter").select_option("sleepy")
    with ThreadPoolExecutor(4) as pool:
        try:
            for _ in range(4):
                pool.submit(gateway.json, "/generate", model="sleepy", prompt="a")
            expect(answer := ask(chat, "!say=Awake")).to_contain_text("The model is waking")
            expect(fact(card(cards, "sleepy"), "Waiting")).to_have_text("5")
        finally:
            hold.unlink()
    expect(answer.locator(".text")).to_have_text("Awake")
    expect(fact(card(cards, "sleepy"), "Waiting")).to_have_text("0")


def test_a_frozen_stub_stops_only_its_own_card(pages, server):
    cards, chat = pages
    with frozen(server.stub("sleepy")):
        expect(state(cards, "sleepy")).to_have_text("unreachable")
        made = fact(card(cards, "vllm_model"), "Tokens made")
        before = int(made.inner_text())
        expect(ask(chat, "!say=one two")).to_contain_text("2 tokens")
        expect(made).to_have_text(str(before + 2))
    expect(state(cards, "sleepy")).not_to_have_text("unreachable")


def test_a_frozen_gateway_is_out_of_reach(pages, gateway):
    cards, chat = pages
    with frozen(gateway.process):
        expect(answer := ask(chat, "!say=Back")).to_contain_text("The gateway is out of reach")
        expect(state(cards, "vllm_model")).to_have_text("unknown")
    expect(answer.locator(".text")).to_have_text("Back")
    expect(cards.get_by_role("alert")).to_have_count(0)


def test_a_model_recovers_and_then_triton_goes_and_comes_back(pages, server):
    cards, chat = pages
    (hold := server.version_folder("vllm_model") / "hang_build").touch()
    expect(answer := ask(chat, "!die")).to_contain_text("The model is recovering")
    expect(state(cards, "vllm_model")).to_have_text("recovering")
    server.kill()
    hold.unlink()
    expect(state(cards, "vllm_model")).to_have_text("unreachable")
    expect(answer).to_contain_text("The model is out of reach")
    press(chat, "New chat")
    expect(answer := ask(chat, "!say=Here")).to_contain_text("server behind the gateway is out of")
    assert "127.0.0.1" not in answer.inner_text()
    server.start()
    expect(state(cards, "vllm_model")).to_have_text("serving")
    press(answer, "Retry")
    expect(answer.locator(".text")).to_have_text("Here")
