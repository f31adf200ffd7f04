import itertools

import pytest
from playwright.sync_api import expect

from tests.gateway.process import Gateway
from tests.page.browser import chromium, enter_key, opened
from tests.support.keys import add_key
from tests.support.server import Server, scripted

_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def browser():
    """For a module, since Playwright's event loop would be in the way of other tests'."""
    with chromium() as running:
        yield running


@pytest.fixture(params=[1100, 320], ids=["desktop", "phone"])
def width(request):
    return request.param


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A gateway with keys before scripted models."""
    add_key(database := tmp_path_factory.mktemp("page") / "gateway.db", "first")
    with (
        Server({"vllm_model": scripted(["gamma"])}) as server,
        Gateway(server.grpc, "--database", database) as gateway,
    ):
        gateway.database = database
        yield gateway


@pytest.fixture
def key_flags():
    return ()


@pytest.fixture
def page(browser, site, width, key_flags):
    """With a key of its own."""
    with opened(browser, site.url, width) as page:
        page.key_name = f"user-{next(_NUMBERS)}"
        page.key = add_key(site.database, page.key_name, *key_flags)
        enter_key(page, page.key)
        expect(page.get_by_label("Model or adapter")).to_have_value("vllm_model")
        yield page
