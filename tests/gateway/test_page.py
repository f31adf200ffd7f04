"""The page in a browser. The chat's replies are scripted here, and real in `test_page_chat`."""

import json

import pytest
from playwright.sync_api import expect

from tests.gateway.batches import answered, submit
from tests.gateway.browser import ask, chromium, enter_key, finished, opened
from tests.gateway.process import Gateway
from tests.support.keys import add_key, bearer, keys
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

MARKUP = '<img src="x" onerror="document.title = 1"><script>document.title = 1</script>'
MARKDOWN = """# Title
Some **bold *nested***, *slanted*, `a*b*c`, snake_case_name, 2 * 3 * 4 and [a link](https://a.example).

3. third
   - inner
4. fourth

> quoted

| a | b |
|---|--:|
| 1 | **2** |

```python
if a < b:
    **c**
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def site(scripted_server, tmp_path_factory):
    database = tmp_path_factory.mktemp("page") / "gateway.db"
    add_key(database, "first")
    with Gateway(scripted_server.grpc, "--database", database) as gateway:
        gateway.database = database
        yield gateway


@pytest.fixture
def page(browser, site, tmp_path):
    """At a phone's width, with a key of its own."""
    with opened(browser, site.url, width=360, height=740) as page:
        page.key_name, page.key = tmp_path.name, add_key(site.database, tmp_path.name)
        enter_key(page, page.key)
        expect(page.get_by_label("Model or adapter")).to_have_value("vllm_model")
        yield page
        too_wide = "[document.documentElement, document.querySelector('main')]"
        assert not page.evaluate(f"{too_wide}.some(each => each.scrollWidth > each.clientWidth)")


def reply_with(page, text, ending="[DONE]"):
    chunks = [json.dumps({"choices": [{"delta": {"content": text}}]}), ending]
    body = "".join(f"data: {chunk}\n\n" for chunk in chunks if chunk)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))


def test_a_wrong_or_revoked_key_is_asked_for_again(page, site):
    keys(site.database, "revoke", page.key_name)
    expect(page.get_by_role("alert")).to_have_text("The gateway does not accept that key.")
    enter_key(page, "sk-…")
    expect(page.get_by_role("alert")).to_contain_text("only ASCII")
    page.get_by_label("API key").clear()
    enter_key(page, add_key(site.database, "second"))
    expect(page.get_by_label("Message")).to_be_focused()
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_markdown_is_rendered(page):
    reply_with(page, MARKDOWN)
    answer = ask(page, "Show me")
    for selector, texts in {
        "h2": ["Title"],
        "p > strong": ["bold nested"],
        "em": ["nested", "slanted"],
        "p > code": ["a*b*c"],
        "a[href='https://a.example']": ["a link"],
        "ol[start='3'] > li > p": ["third", "fourth"],
        "ol ul > li": ["inner"],
        "blockquote": ["quoted"],
        "td": ["1", "2"],
        "pre": ["if a < b: **c**"],
    }.items():
        expect(answer.locator(selector)).to_have_text(texts)


def test_text_stays_text(page):
    text = f"{MARKUP} [a](javascript:alert(1)) " + "x" * 300
    reply_with(page, f"{text}\n\n![picture](https://a.example/a.png)\n\n{'> - ' * 5000}deep")
    expect(ask(page, MARKUP)).to_contain_text(text)
    expect(page.locator(".question")).to_have_text(MARKUP)
    assert page.locator("#turns :is(img, script, a:not([href^='https:']))").count() == 0
    assert page.title() == "triton-vllm"


def test_failures_are_told_in_words(page):
    refusal = {"error": {"message": "there is no such model"}}
    page.route("**/v1/chat/completions", lambda route: route.fulfill(status=404, json=refusal))
    expect(ask(page, "Hi")).to_contain_text("answered 404: there is no such model")
    expect(page.get_by_label("Message")).to_have_value("Hi")
    for ending, words in [
        (json.dumps({"error": {"message": MARKUP}}), f"The answer broke off: {MARKUP}"),
        (None, "The connection broke"),
    ]:
        finished(page)
        reply_with(page, "Half", ending)
        expect(ask(page, "Hi").get_by_role("alert")).to_contain_text(words)

    page.context.set_offline(True)
    expect(page.locator("#problem")).to_have_text("The gateway cannot be reached.")
    page.context.set_offline(False)
    expect(page.locator("#problem")).to_be_hidden()


def test_the_keyboard_reaches_the_models(page):
    while page.evaluate("document.activeElement.textContent") != "Models":
        page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    card = page.get_by_role("region", name="Models").get_by_role("article")
    expect(card.get_by_role("heading")).to_have_text("vllm_modelserving")
    expect(card).to_contain_text("Context100,000")


def test_a_batch_shows_its_progress_and_can_be_cancelled_and_fetched(page, site):
    client = site.openai(page.key)
    bodies = [{"prompt": "quick"}, {"prompt": "!delay=3600"}]
    batch = submit(client, "/generate", bodies, metadata={"description": MARKUP})
    wait_until(lambda: answered(client, batch))
    page.get_by_role("link", name="Batches").click()
    card = page.get_by_role("region", name="Batches").get_by_role("article")
    expect(card.get_by_role("heading")).to_have_text(f"{MARKUP}in progress")
    expect(card.get_by_role("progressbar")).to_have_js_property("position", 0.5)

    card.get_by_role("button", name="Cancel").click()
    expect(card).to_contain_text("cancelled")
    with page.expect_download() as download:
        card.get_by_role("button", name="Errors").click()
    assert json.loads(download.value.path().read_text())["custom_id"] == "1"


def test_usage_is_charted(page, site):
    body = {"prompt": "a b c", "max_tokens": 12}
    site.http.post("/generate", json=body, headers=bearer(page.key))
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("cell")).to_have_text(["vllm_model", "1", "3", "12"])
    bar, scale = page.get_by_title("vllm_model: 15 tokens"), page.locator(".bars")
    assert bar.bounding_box()["height"] / scale.bounding_box()["height"] == pytest.approx(
        0.75, 0.02
    )
    page.get_by_role("combobox", name="By").select_option("Key")
    expect(page.get_by_role("cell").first).to_have_text(page.key_name)
