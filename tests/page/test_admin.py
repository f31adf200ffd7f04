import pytest
from playwright.sync_api import expect

from tests.page.browser import after_a_refresh, card, fact, go_to, press, unfold
from tests.support import weights
from tests.support.keys import bearer


@pytest.fixture
def key_flags():
    return ["--admin"]


def part(page, title):
    go_to(page, "Admin")
    expect(found := page.get_by_role("region", name=title)).to_be_visible()
    return found


def test_keys_are_added_limited_and_revoked(page, site):
    name, adder = f"{page.key_name}-made", part(page, "Keys").locator("div.card")
    unfold(adder, "A new key")
    adder.get_by_label("Name").fill(name)
    adder.get_by_label("Tokens a month").fill("5000")
    adder.get_by_label("Last day").fill("2099-12-31")
    after_a_refresh(page, "admin/keys")  # which must leave what was typed
    press(adder, "Add key")
    headers = bearer((made := card(page, name)).locator("code").inner_text())

    def status():
        return site.http.post("/generate", json={"prompt": "!say=a"}, headers=headers).status_code

    assert status() == 200
    expect(fact(made, "Tokens this month")).to_have_text("2 of 5,000")
    unfold(made, "Change")
    made.get_by_label("Models").fill("gamma")
    made.get_by_label("Tokens a month").clear()
    press(made, "Save")
    expect(fact(made, "Tokens this month")).to_have_text("No limit")
    expect(fact(made, "Last day (UTC)")).to_have_text("2099-12-31")
    assert status() == 403
    press(made, "Revoke")
    expect(made.locator(".badge")).to_have_text("revoked")
    assert status() == 401

    press(own := card(page, page.key_name), "New secret")
    assert own.locator("code").inner_text() != page.key
    page.reload()
    expect(own).to_contain_text("An admin key")


def test_aliases_are_set_and_removed(page, site):
    name, adder = f"team/{page.key_name}", part(page, "Aliases").locator("div.card")
    unfold(adder, "A new alias")
    adder.get_by_label("Name").fill(name)
    adder.get_by_label("Targets").fill("vllm_model=3, gamm")
    press(adder, "Add alias")
    expect(adder.get_by_role("alert")).to_contain_text("did you mean 'gamma'")
    adder.get_by_label("Targets").fill("vllm_model=3, gamma")
    press(adder, "Add alias")
    expect(fact(made := card(page, name), "gamma")).to_have_text("25%")
    unfold(made, "Change")
    made.get_by_label("Targets").fill("gamma")
    press(made, "Save")
    expect(fact(made, "gamma")).to_have_text("100%")
    body = {"model": name, "prompt": "a"}
    reply = site.http.post("/v1/completions", json=body, headers=bearer(page.key))
    assert reply.json()["model"] == "gamma"
    press(made, "Remove")
    expect(made).to_have_count(0)


def test_an_adapter_is_uploaded_and_rolled_back(page, site):
    name, adder = f"by-{page.key_name}", part(page, "Adapters").locator("div.card")
    made = card(page, name)

    def upload(source, pattern="adapter_*"):
        expect(adder.get_by_role("button", name="Upload")).to_be_enabled()
        adder.get_by_label("Name").fill(name)
        adder.get_by_label("Files").set_input_files([*weights.adapter(source).glob(pattern)])
        press(adder, "Upload")

    def serves(version):
        expect(fact(made, "Version")).to_have_text(version)
        expect(made.locator(".badge")).to_have_text("serving")

    def fingerprint():
        stats = site.http.get("/stats", headers=bearer(page.key)).json()
        return stats["models"]["vllm_model"]["fingerprints"][name]

    unfold(adder, "A new adapter or version")
    expect(adder.get_by_label("Model")).to_have_value("vllm_model")
    upload("gamma", "adapter_config.json")
    expect(adder.get_by_role("alert")).to_contain_text("has no adapter_model.safetensors")
    upload("gamma")
    serves("1")
    first = fingerprint()
    upload("delta")
    serves("2")
    assert fingerprint() != first
    press(made, "Roll back")
    serves("1")
    assert fingerprint() == first
    press(made, "Remove")
    expect(made).to_have_count(0)
