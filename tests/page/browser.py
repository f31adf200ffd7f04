"""The gateway's page in a real Chromium."""

import json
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
    """Leaving the block checks that no script failed, that nothing came from elsewhere, and that
    the page is no wider than its window."""
    size, rights = {"width": width, "height": height}, ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport=size, permissions=rights, **options) as context:
        page, faults = context.new_page(), []
        page.requests_made = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: page.requests_made.append(request))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        yield page
        assert faults == []
        assert all(each.url.removeprefix("blob:").startswith(url) for each in page.requests_made)
        too_wide = "[...document.querySelectorAll('html, main, [role=log]')]"
        assert not page.evaluate(f"{too_wide}.some(each => each.scrollWidth > each.clientWidth)")


def press(where, name):
    where.get_by_role("button", name=name, exact=True).click()


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    press(page, "Continue")


def unfold(where, title):
    if where.locator("details:not([open]) > summary", has_text=title).count():
        where.get_by_text(title, exact=True).click()


def go_to(page, view):
    page.get_by_role("link", name=view).click()


def card(page, title):
    return page.locator("article.card", has=page.locator(f"h3:text-is({json.dumps(title)})"))


def fact(where, name):
    return where.locator(f"dt:text-is({json.dumps(name)}) + dd")


def ask(page, text):
    """Returns the answer's element."""
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".answer").last


def finished(page):
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def sent(page):
    """The body of each request for an answer."""
    return [each.post_data_json for each in page.requests_made if each.url.endswith("/completions")]


def after_a_refresh(page, path):
    for _ in range(2):  # the second is asked for only once the first is drawn
        page.wait_for_event("request", lambda request: path in request.url)
