"""The chat, with scripted answers."""

import json

from playwright.sync_api import expect

from tests.page.browser import ask, enter_key, finished, go_to, press, sent, unfold
from tests.support.keys import add_key, keys

MARKUP = '<img src="x" onerror="document.title = 1"><script>document.title = 1</script>'
MARKDOWN = """# Title
Some **bold *nested***, f(*args, **kwargs), setup.py and https://a.example/b_(c).

[a [b] c](https://a.example/d "Its title") and [later][1]

    indented *code*

3. third
   - inner

| a | b |
|---|--:|
| 1 | **2** |

````md
```python
```
````

[1]: https://a.example/e
"""
FILL_STORAGE = """() => {
  let filler = "";
  for (let size = 2 ** 23; size >= 1; size /= 2) {
    try {
      localStorage.setItem("filler", filler + "x".repeat(size));
      filler += "x".repeat(size);
    } catch {}
  }
  localStorage.setItem("filler", filler.slice(500));
}"""
ROUTE = "**/v1/chat/completions"


def shown(page):
    return page.locator(".question, .answer .text").all_inner_texts()


def test_markdown_that_streams_is_commonmark(page):
    answer = ask(page, f"!delay=0.01 !say={MARKDOWN}")
    for selector, texts in {
        "a[href='https://a.example/e']": ["later"],
        "h2": ["Title"],
        "h2 + p": ["Some bold nested, f(*args, **kwargs), setup.py and https://a.example/b_(c)."],
        "strong > em": ["nested"],
        "a": ["https://a.example/b_(c)", "a [b] c", "later"],
        "a[title^='Its title']": ["a [b] c"],
        "ol[start='3'] ul > li": ["inner"],
        "td": ["1", "2"],
        "pre": ["indented *code*", "```python ```"],
    }.items():
        expect(answer.locator(selector)).to_have_text(texts)


def test_text_stays_text(page):
    text = f"{MARKUP} [a](javascript:alert(1)) " + "x" * 2000
    answer = ask(page, f"!say={text}\n\n![picture](https://a.example/a.png)")
    expect(answer.get_by_role("link")).to_have_text("picture")
    expect(answer).to_contain_text(text)
    assert page.locator("main :is(img, script, a:not([href^='https:']))").count() == 0
    assert page.title() == "triton-vllm"


def test_what_is_shown_is_what_is_sent(page):
    expect(ask(page, "!delay=3600")).to_contain_text("Waiting for the model")
    press(page, "Stop")
    expect(page.locator(".answer")).to_contain_text("Stopped.")
    page.get_by_label("Message").fill("Twice?")
    page.get_by_role("button", name="Send").dblclick(force=True)
    page.keyboard.press("Escape")  # with the focus on the button
    expect(page.locator(".answer").last).to_contain_text("Stopped.")
    expect(ask(page, "Last")).to_contain_text("Waiting for the model")
    page.keyboard.press("Escape")
    finished(page)
    assert len(sent(page)) == 3
    assert [each["content"] for each in sent(page)[-1]["messages"]] == shown(page)[:-1]

    page.get_by_label("Message").fill("A draft")
    page.get_by_role("button", name="Stop").click(force=True)  # a moment too late
    expect(page.get_by_label("Message")).to_have_value("A draft")
    press(page, "New chat")
    expect(ask(page, "!empty")).to_contain_text("The answer is empty.")
    ask(page, "And now?")
    finished(page)
    assert [each["content"] for each in sent(page)[-1]["messages"]] == ["!empty", "", "And now?"]
    assert len(sent(page)) == 5


def test_a_failed_turn_can_be_retried_or_edited(page):
    def fail_with(**reply):
        page.route(ROUTE, lambda route: route.fulfill(**reply), times=1)

    fail_with(status=404, json={"error": {"message": "there is no such model"}})
    answer = ask(page, "!say=Hello")
    expect(answer.get_by_role("alert")).to_have_text("There is no such model.")
    half = f"data: {json.dumps({'choices': [{'delta': {'content': 'Half'}}]})}\n\n"
    for ending, words in [
        (f"data: {json.dumps({'error': {'message': MARKUP}})}\n\n", MARKUP),
        ("", "The connection broke"),
    ]:
        fail_with(body=half + ending)
        press(answer, "Retry")
        expect(answer.get_by_role("alert")).to_contain_text(words)
        expect(answer.locator(".text")).to_have_text("Half")
    press(answer, "Retry")
    expect(answer.locator(".text")).to_have_text("Hello")
    assert all(each == sent(page)[0] for each in sent(page))

    press(answer, "Edit")
    expect(page.get_by_label("Message")).to_have_value("!say=Hello")
    assert shown(page) == []


def test_nothing_moves_under_a_selection(page):
    answer = ask(page, "!delay=0.01 !say=" + "Chosen words and some more.\n\n" * 60 + "End")
    first = answer.locator(".text p").first
    expect(answer.locator(".text p").nth(1)).to_be_attached()
    first.select_text()
    place = first.bounding_box()
    expect(answer).to_contain_text("End")
    finished(page)
    assert page.evaluate("getSelection().toString()").strip() == "Chosen words and some more."
    assert first.bounding_box() == place


def test_chats_drafts_and_settings_outlast_a_reload_until_they_are_deleted(page):
    unfold(page, "Chats and settings")
    page.get_by_label("Temperature").fill("0.3")
    expect(ask(page, "!say=*One*").locator("em")).to_have_text("One")
    press(page, "New chat")
    expect(ask(page, "!delay=0.2 !say=" + "Two " * 100)).to_contain_text("Two")
    page.get_by_label("Message").fill("Unsent")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    expect(page.locator(".answer")).to_contain_text("before the answer ended")
    expect(page.locator(".answer .text")).to_contain_text("Two")
    unfold(page, "Chats and settings")
    expect(page.get_by_label("Temperature")).to_have_value("0.3")

    press(page, "Delete chat")
    page.reload()
    expect(page.locator(".answer em")).to_have_text("One")
    unfold(page, "Chats and settings")
    expect(page.get_by_role("combobox", name="Chat", exact=True).locator("option")).to_have_count(1)
    press(page, "Delete all")
    expect(page.get_by_label("Temperature")).to_have_value("0.7")
    assert (shown(page), page.evaluate("localStorage.length")) == ([], 0)


def test_a_full_storage_loses_no_chat_and_saves_it_once_there_is_room(page):
    message, warning = page.get_by_label("Message"), page.get_by_text("storage is full")
    message.fill("Short")
    page.evaluate(FILL_STORAGE)
    message.fill("Long " * 200)
    expect(warning).to_be_visible()
    unfold(page, "Chats and settings")
    page.get_by_label("Temperature").fill("1")  # a write that fits
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(message).to_have_value("Long " * 200)
    expect(warning).to_be_visible()

    page.evaluate("localStorage.removeItem('filler')")
    page.get_by_label("Temperature").fill("0")
    expect(warning).to_be_hidden()
    page.reload()
    expect(message).to_have_value("Long " * 200)


def test_one_key_sees_nothing_of_another(page, site):
    expect(ask(page, "!say=Private")).to_contain_text("first after")
    page.get_by_label("Message").fill("Half a thought")
    other = add_key(site.database, f"{page.key_name}-next")
    page.get_by_role("button", name="Forget key").click()
    enter_key(page, page.key)
    expect(page.get_by_label("Message")).to_have_value("Half a thought")
    page.get_by_label("Message").focus()
    keys(site.database, "revoke", page.key_name)
    expect(page.get_by_text("Your key no longer works")).to_be_visible()
    expect(page.get_by_label("API key")).not_to_be_focused()
    for key, words in [("sk-…", "only ASCII"), ("sk-wrong", "does not accept that key")]:
        enter_key(page, key)
        expect(page.get_by_role("alert")).to_contain_text(words)
        assert "Private" not in page.content()
    enter_key(page, other)
    expect(page.get_by_label("Message")).to_have_value("")
    assert "Private" not in page.content()
    expect(page.get_by_role("link")).to_have_text(["Chat", "Models", "Batches", "Usage"])
    go_to(page, "Usage")
    expect(page.get_by_text("Nothing was used")).to_be_visible()
