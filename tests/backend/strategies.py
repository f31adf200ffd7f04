"""Requests as careless clients write them."""

import json

from hypothesis import strategies as st

from triton_vllm_protocol.sampling import FIELDS

_edges = st.sampled_from([-1, 0, 1, 2, 5, 511, 512, 2**31 - 1, 2**31, 2**63 - 1, -(2**63)])
_numbers = _edges | st.floats(-3, 3) | st.sampled_from([1e-300, 1e-9, 1e38, 1e300])
_scalars = st.none() | st.booleans() | _numbers | _numbers.map(str) | st.text(max_size=6)
_keys = st.sampled_from(["json", "regex", "choice", "grammar", "type", "min_count", "3", "600"])
json_values = st.recursive(
    _scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_keys, inner, max_size=2),
    max_leaves=4,
)
samplings = st.dictionaries(
    st.sampled_from(sorted(FIELDS)),
    _scalars | json_values | json_values.map(json.dumps),
    max_size=3,
)

_parts = st.fixed_dictionaries({"type": st.sampled_from(["text", "image_url"]), "text": _scalars})
_message = st.fixed_dictionaries(
    {"role": st.just("user") | _scalars, "content": json_values | st.lists(_parts, max_size=2)},
    optional={"tool_calls": json_values, "name": json_values},
)
_embedding = st.fixed_dictionaries({"input": json_values}, optional={"pooling_params": json_values})
_ids = st.lists(st.sampled_from([-1, 0, 7, 511, 512, 2**31 - 1]), max_size=4)


def _as_json(values):
    return values.map(lambda value: [json.dumps(value).encode()])


_prompts = st.one_of(
    st.fixed_dictionaries({"text_input": st.text(max_size=9).map(lambda text: [text.encode()])}),
    st.just({"text_input": [b"a plain prompt"]}),
    st.fixed_dictionaries({"text_input": st.binary(max_size=4).map(lambda data: [data])}),
    st.fixed_dictionaries({"input_token_ids": _ids}),
    st.fixed_dictionaries({"messages": _as_json(st.lists(_message, max_size=2) | json_values)}),
    st.fixed_dictionaries({"embedding_request": _as_json(_embedding | json_values)}),
)
_options = st.fixed_dictionaries(
    {"sampling_parameters": _as_json(samplings)},
    optional={
        "stream": st.just([True]),
        "return_logprobs": st.just([True]),
        "return_prompt_logprobs": st.just([True]),
    },
)
_noise = st.dictionaries(
    st.sampled_from(["image", "sampling_parameters", "abort_token"]),
    st.binary(max_size=6).map(lambda data: [data]),
    max_size=1,
)
tensor_inputs = st.builds(
    lambda *parts: {name: value for part in parts for name, value in part.items()},
    _prompts,
    _options,
    st.just({}) | _noise,
)
"""Each input tensor's elements, by name."""
