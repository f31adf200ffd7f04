import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_server.config.settings import Settings

texts = st.text(',[{"\\a', max_size=6)
values = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner)
)


def items(value):
    if not isinstance(value, list | dict):
        return 0
    return (
        32
        + max(len(value) - 1, 0)
        + sum(map(items, value.values() if type(value) is dict else value))
    )


@given(st.lists(values, min_size=2, max_size=4))
def test_items_are_counted_exactly_whatever_the_strings_hold(value):
    def check(most):
        settings = Settings(folder=Path(), engine_args={}, max_json_items=most)
        settings.check_json_size("the body", json.dumps(value).encode())

    check(items(value))
    with pytest.raises(InvalidArgumentError, match=r"items in the body .* max_json_items"):
        check(items(value) - 1)
