import random

import pytest

from triton_vllm_gateway.web.markdown import MAX_CHARACTERS, blocks_of

PIECES = [*"*_`[]()<>|-#!\\ \n", "\n\n", "    ", "```", "](https://a.example)", "](javascript:x)"]
PIECES += ["<b onclick=x>", "1. ", "> ", "https://a.example", "](/admin)", "word"]
TAGS = {"p", "a", "em", "strong", "s", "code", "pre", "blockquote", "hr", "ul", "ol", "li", "div"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td", "h2", "h3", "h4", "h5", "h6"}


def elements(node):
    if isinstance(node, list):
        yield node
        for child in node[2:]:
            yield from elements(child)


def test_any_text_gives_only_harmless_elements():
    choose, links = random.Random(0), 0
    for _ in range(1500):
        for _, block in blocks_of("".join(choose.choices(PIECES, k=20))):
            for tag, props, *_ in elements(block):
                assert tag in TAGS and not any(name.startswith("on") for name in props)
                assert props.get("href", "https://").startswith("https://")
                links += tag == "a"
    assert links > 100


@pytest.mark.parametrize(
    "text",
    [
        "> - " * 500 + "deep",
        "*a* " * MAX_CHARACTERS,
        f"[a]: https://{'a' * 50_000}\n\n" + "[a] " * 100,
    ],
    ids=["nested", "long", "multiplied"],
)
def test_past_a_limit_the_text_is_plain_and_whole(text):
    assert blocks_of(text) == [(0, ["p", {}, text])]
