"""A user's program, to be run by either release's Python. Usage: user_program.py URL PROMPT TOKENS

It prints a line once its stream has begun, and then its results as JSON.
"""

import asyncio
import json
import sys

from triton_vllm_client import Client, InvalidArgumentError


async def main(url, prompt, tokens):
    greedy = {"temperature": 0, "max_tokens": int(tokens)}
    async with Client(url) as client:
        first = await anext(stream := client.stream(prompt, **greedy))
        print("begun", flush=True)
        texts = {"stream": first.text + "".join([chunk.text async for chunk in stream])}
        generated = (await client.status()).generated_tokens
        token_ids = (await client.tokenize(prompt)).token_ids
        texts["generate"] = (await client.generate(token_ids, **greedy)).text
        body = json.dumps({"prompt": prompt, **greedy}).encode()
        async with client.relay("/v1/completions", body) as reply:
            whole = json.loads(b"".join([piece async for piece in reply]))
        texts["relay"] = whole["choices"][0]["text"]
        (refused,) = await asyncio.gather(client.generate([5] * 100_000), return_exceptions=True)
        assert isinstance(refused, InvalidArgumentError), refused
        usage = [stream.usage.prompt_tokens, stream.usage.completion_tokens]
        print(json.dumps({"texts": texts, "usage": usage, "generated": generated}))


asyncio.run(main(*sys.argv[1:]))
