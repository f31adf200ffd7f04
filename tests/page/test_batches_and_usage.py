import json

import pytest
from playwright.sync_api import expect

from tests.gateway.batches import answered, ended, submit
from tests.page.browser import after_a_refresh, card, fact, go_to, press
from tests.support.keys import add_key, bearer
from tests.support.waiting import wait_until

SLOW = {"prompt": "!delay=3600"}


def start(page, name, lines):
    file = {
        "name": name,
        "mimeType": "text/plain",
        "buffer": "\r\n".join(lines).encode("utf-8-sig"),
    }
    page.get_by_label("A file of requests").set_input_files(file)
    press(page, "Start batch")
    expect(card(page, name)).to_be_visible()
    expect(page.get_by_role("button", name="Start batch")).to_be_enabled()
    return card(page, name)


def lines_of(*bodies):
    line = {"method": "POST", "url": "/generate"}
    return [json.dumps(line | {"custom_id": str(n), "body": b}) for n, b in enumerate(bodies)]


def test_a_chosen_file_starts_a_batch_whose_card_tells_how_it_went(page, site):
    go_to(page, "Batches")
    good = start(page, "<b>good</b>.jsonl", lines_of({"prompt": "!say=Yes"}))
    broken = start(page, "broken.jsonl", ["{"] * 7 + lines_of({"prompt": "a"}))
    refused = start(page, "refused.jsonl", lines_of({"prompt": 1}, {"prompt": 2}))
    mixed = start(page, "mixed.jsonl", lines_of({"prompt": 1}, {"prompt": "a"}))
    expect(page.locator(".badge")).to_have_text(["partly failed", "failed", "failed", "completed"])
    expect(broken.get_by_role("listitem")).to_contain_text([f"line {n}: " for n in range(1, 8)])
    expect(fact(refused, "Failed")).to_have_text("2")
    expect(fact(mixed, "Answered")).to_have_text("1 of 2")
    with page.expect_download() as download:
        press(good, "Output")
    assert json.loads(download.value.path().read_text())["response"]["body"] == {"text": "Yes"}

    client = site.openai(page.key)
    client.files.delete(client.batches.list().data[-1].output_file_id)
    press(good, "Output")
    expect(good.get_by_role("alert")).to_contain_text("has been deleted")
    expect(good.get_by_role("alert")).to_be_in_viewport()


def test_a_batch_says_what_it_waits_for_and_cancelled_lines_are_not_failures(page, site):
    client, bodies = site.openai(page.key), [{"prompt": "a"}, {"prompt": 1}, SLOW, SLOW]
    names = ("first", "second", "third")
    made = [submit(client, "/generate", bodies, metadata={"description": each}) for each in names]
    wait_until(lambda: answered(client, made[0]) and answered(client, made[1]))
    go_to(page, "Batches")
    expect(page.locator(".badge")).to_have_text(["queued", "in progress", "in progress"])
    expect(card(page, "third")).to_contain_text("It waits for one of this key's 2 running batches")
    expect(card(page, "first").get_by_role("progressbar")).to_have_js_property("position", 0.5)
    for name in reversed(names):
        press(card(page, name), "Cancel")
    expect(page.locator(".badge")).to_have_text(["cancelled"] * 3)
    expect(card(page, "first").locator("dt, dd")).to_contain_text(
        ["Answered", "1 of 4", "Failed", "1", "Cancelled", "2"]
    )


def test_older_batches_can_be_reached_and_a_refresh_moves_nothing(page, site):
    client = site.openai(page.key)
    for number in range(26):
        last = submit(client, "/generate", [{"prompt": "a"}], metadata={"description": f"{number}"})
    ended(client, last)
    go_to(page, "Batches")
    expect(page.get_by_role("article")).to_have_count(24)
    press(page, "Show older")
    with page.expect_download():
        press(card(page, "0"), "Output")
    expect(page.get_by_role("button", name="Show older")).to_have_count(0)
    (heading := card(page, "12").get_by_role("heading")).select_text()
    page.evaluate("document.querySelector('main').scrollTop = 0")
    selected = page.evaluate("getSelection().toString()")
    submit(client, "/generate", [{"prompt": "a"}])
    expect(page.get_by_role("article")).to_have_count(27)
    after_a_refresh(page, "v1/batches")
    assert page.evaluate("getSelection().toString()") == selected and "12" in selected
    assert page.evaluate("document.querySelector('main').scrollTop") == 0
    expect(heading).not_to_be_in_viewport()


@pytest.mark.parametrize("key_flags", [["--admin"]])
def test_usage_keeps_its_figures_in_view(page, site):
    name = f"{page.key_name}-{'long' * 13}"
    body, key = {"prompt": "a " * 99_999, "max_tokens": 12}, add_key(site.database, name)
    for _ in range(3):
        site.http.post("/generate", json=body, headers=bearer(key)).raise_for_status()
    go_to(page, "Usage")
    page.get_by_label("By").select_option("Key")
    cells = page.get_by_role("row", name=name).get_by_role("cell")
    expect(cells).to_have_text([name, "3", "299,997", "36"])
    for cell in [*cells.all(), *page.get_by_role("link").all()]:
        box = cell.bounding_box()
        assert box["x"] + box["width"] <= page.viewport_size["width"]
        assert cell.evaluate("each => each.scrollWidth <= each.clientWidth")
    assert len({each.bounding_box()["height"] for each in page.get_by_role("link").all()}) == 1
    rows = site.http.get("/usage", headers=bearer(page.key)).json()["data"]
    total = f"{sum(each['prompt_tokens'] for each in rows):,}"
    expect(page.get_by_role("row", name="Total").get_by_role("cell").nth(2)).to_have_text(total)
    bar, scale = page.get_by_title(f"UTC, {name}: 300,033 tokens"), page.locator(".scale span")
    share = bar.bounding_box()["height"] / page.locator(".bars").bounding_box()["height"]
    top = int(scale.first.inner_text().replace(",", ""))
    assert share == pytest.approx(300_033 / top, 0.02)
