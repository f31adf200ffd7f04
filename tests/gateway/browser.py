"""The gateway's page in a real Chromium."""

import os
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.deploy.tools import tool

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    *before, program = tool("chromium")
    env = os.environ | dict(word.split("=", 1) for word in before[1:])
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=program, env=env) as it,
    ):
        yield it


@contextmanager
def opened(browser, url, width=1100, height=680, **options):
    """Leaving the block checks that no script failed, and that nothing came from elsewhere."""
    size, rights = {"width": width, "height": height}, ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport=size, permissions=rights, **options) as context:
        page, faults, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page
        assert faults == []
        assert [each for each in requests if not each.removeprefix("blob:").startswith(url)] == []


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def ask(page, text):
    """Returns the answer's element."""
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".answer").last


def finished(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
