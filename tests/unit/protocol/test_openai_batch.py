import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.openai_batch import error_line, parse_request, response_line

BODY = {"model": "m", "input": "é"}
LINE = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": BODY}


def test_a_request_keeps_its_body_but_for_the_stream_fields():
    body = BODY | {"stream": False, "stream_options": {"include_usage": True}}
    request = parse_request(json.dumps(LINE | {"body": body}))
    assert (request.custom_id, request.url, request.model) == ("a", "/v1/embeddings", "m")
    assert json.loads(request.body) == BODY


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"custom_id": None}, "no custom_id"),
        ({"custom_id": 7}, "custom_id must be a string"),
        ({"method": "GET"}, "method must be 'POST'"),
        ({"url": "https://example.com/v1/embeddings"}, "url must be a path"),
        ({"body": "{}"}, "body must be a JSON object"),
        ({"body": {"model": 3}}, "model must be a string"),
        ({"body": {"stream": True}}, "cannot stream"),
    ],
)
def test_a_bad_field_is_named(change, words):
    with pytest.raises(InvalidArgumentError, match=words):
        parse_request(json.dumps(LINE | change))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(st.characters(codec="utf-8") | st.sampled_from("\n\x7f\x85\u2028")))
def test_any_text_stays_on_one_line(text):
    body = json.dumps({"text": text}, ensure_ascii=False, indent=1).encode()
    answered, failed = response_line(text, 200, body), error_line(text, "batch_expired", text)
    assert len((answered + failed).decode().splitlines()) == 2
    assert json.loads(answered)["response"]["body"] == {"text": text}
    assert json.loads(failed)["error"] == {"code": "batch_expired", "message": text}
    assert json.loads(failed)["custom_id"] == text
