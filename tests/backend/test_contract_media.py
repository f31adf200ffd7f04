"""Embeddings and pictures."""

import base64
import io
import json

import pytest
from PIL import Image

QUESTION = "What colour is this picture? Answer in one word."
GREEDY = {"temperature": 0, "max_tokens": 6}


def picture(colour, size=(64, 64), mode="RGB"):
    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, "PNG")
    return base64.b64encode(file.getvalue())


async def test_the_embedding_equals_transformers(client, reference):
    text = "Triton serves vLLM."
    ids = reference.token_ids(text, model="embedder")
    for source in (text, ids):
        call = await client.ask(
            model="embedder",
            text_input="ignored",
            embedding_request={"input": source, "pooling_params": {}},
            return_num_input_tokens=True,
        )
        assert json.loads(call.text) == pytest.approx(reference.embedding(text), abs=1e-4)
        assert call.column("num_input_tokens") == [[len(ids)]]


async def test_a_picture_goes_with_a_marked_prompt_or_with_messages(client):
    marked = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
    url = "data:image/png;base64," + picture("green").decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    asked = {
        "red": {"text_input": marked, "image": [picture("red")]},
        "blue": {"messages": [{"role": "user", "content": QUESTION}], "image": [picture("blue")]},
        "green": {"messages": [{"role": "user", "content": parts}]},
    }
    for colour, fields in asked.items():
        call = await client.ask(
            model="vision", sampling_parameters=GREEDY, exclude_input_in_output=True, **fields
        )
        assert colour in call.text.lower(), call.error


REMOTE = [{"type": "image_url", "image_url": {"url": "file:///picture.png"}}]


@pytest.mark.parametrize(
    ("model", "fields", "complaint"),
    [
        ("tiny", {"text_input": "Hi", "image": [picture("red")]}, "load a vision model"),
        ("tiny", {"embedding_request": {"input": "Hi"}}, "this model generates text"),
        ("embedder", {"text_input": "Hi"}, "this model makes embeddings"),
        ("embedder", {"embedding_request": {"input": ["a", "b"]}}, "takes one text"),
        ("embedder", {"embedding_request": {"input": "word " * 600}}, "context length"),
        (
            "embedder",
            {"embedding_request": {"input": "Hi", "pooling_params": {"dimensions": [8]}}},
            "dimensions",
        ),
        ("vision", {"text_input": "<image>", "image": [b"???"]}, "not valid base64"),
        ("vision", {"text_input": "<image>", "image": [picture("red")[:80]]}, "not a whole PNG"),
        (
            "vision",
            {"text_input": "<image>", "image": [picture(0, (8000, 8000), "1")]},
            "max_image_pixels",
        ),
        ("vision", {"text_input": "No marker", "image": [picture("red")]}, "marker"),
        ("vision", {"messages": [{"role": "user", "content": REMOTE}]}, "a data: URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_the_wrong_input_for_a_model_says_what_to_do(client, model, fields, complaint):
    call = await client.ask(model=model, **fields)
    assert call.error.startswith("INVALID_ARGUMENT: ") and complaint in call.error
