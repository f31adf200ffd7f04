"""Small requests that would cost much, and large ones that need not."""

import asyncio
import base64
import io
import re
import secrets

import pytest
from PIL import Image

from triton_vllm_client import Caller, InvalidArgumentError

OPTIONAL = {f"p{number}": {"type": "string"} for number in range(300)}
EXPLOSIVE = {"type": "object", "properties": OPTIONAL, "minProperties": 100, "maxProperties": 200}


def test_a_huge_document_is_cut_or_refused_before_it_is_tokenized(gateway, reference):
    opening, query = "Oslo is in Norway. " * 200, "Where is Oslo?"
    body = {"model": "reranker", "query": query, "documents": [opening + "Cats purr. " * 1_400_000]}
    refused = gateway.post("/rerank", **body)
    assert refused.status_code == 400 and "512" in refused.text
    assert max(map(int, re.findall(r"\d+", refused.text))) < 10_000  # the tokens that it came to
    (result,) = gateway.json("/rerank", **body, truncate_prompt_tokens=-1)["results"]
    assert result["relevance_score"] == pytest.approx(reference.score(query, opening), abs=0.1)
    assert result["document"]["text"] == body["documents"][0]


def test_tools_have_a_limit(gateway):
    tools = [{"type": "function", "function": {"name": f"t{number}"}} for number in range(1270)]
    chat = {"model": "vllm_model", "messages": [{"role": "user", "content": "Hi"}]}
    reply = gateway.post("/v1/chat/completions", **chat, tools=tools, tool_choice="required")
    assert (reply.status_code, "1270, where max_tools is 512" in reply.text) == (400, True)


async def test_a_grammar_that_explodes_is_refused_and_holds_up_no_other(sdk):
    def ask(schema, caller):
        options = {"model": "vllm_model", "max_tokens": 4, "caller": caller}
        return asyncio.create_task(
            sdk.generate("a", structured_outputs={"json": schema}, **options)
        )

    heavy = ask(EXPLOSIVE, "heavy")
    await asyncio.sleep(0.5)
    async with asyncio.timeout(120):
        assert (await ask({"type": "string", "maxLength": 2}, "light")).text.startswith('"')
        with pytest.raises(InvalidArgumentError, match=r"too complex.*max_grammar_seconds"):
            await heavy


def test_small_files_of_many_pixels_have_a_limit_together(gateway):
    Image.new("1", (7000, 7000)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}] * 5
    reply = gateway.post(
        "/v1/chat/completions", model="vision", messages=[{"role": "user", "content": content}]
    )
    assert (reply.status_code, "max_total_image_pixels" in reply.text) == (400, True)


async def test_retrieval_keeps_its_callers_cache_apart_and_stops_with_it(stack, sdk):
    question = "Who built the lighthouse? " + "Think it over. " * 60 + secrets.token_hex(4)
    used = []

    async def cached_tokens(scope):
        before = stack.status("vllm_model")
        await sdk.generate(
            question, model="retrieval", max_tokens=2, caller=Caller("a", cache_scope=scope)
        )
        return stack.status("vllm_model").prefix_cache_hits - before.prefix_cache_hits

    assert [
        bool(await cached_tokens(scope))
        for scope in (question[-8:], "x" + question[-8:], question[-8:])
    ] == [False, False, True]

    before, caller = (
        stack.status("vllm_model"),
        Caller("a", on_usage=lambda *tokens: used.append(tokens)),
    )
    async with sdk.stream(
        question, model="retrieval", max_tokens=1000, ignore_eos=True, caller=caller
    ) as stream:
        await anext(stream)
    await asyncio.to_thread(stack.assert_idle, "vllm_model", 300)
    after = stack.status("vllm_model")
    assert after.generated_tokens - before.generated_tokens < 200
    assert (
        used[0][0] > after.prompt_tokens - before.prompt_tokens and used[0][1] >= 1
    )  # every step's
