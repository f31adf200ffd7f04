"""Requests on Triton's own HTTP generate route."""

import aiohttp

from benchmarks.soak.ledger import ANSWERED, UNAVAILABLE, code_of


async def one_generate(session, url, ledger, cases, dice):
    case = dice.choice(cases)
    body = {"text_input": case.prompt, "exclude_input_in_output": True, "parameters": case.sampling}
    with ledger.request("Triton's HTTP, whole", case) as entry:
        try:
            async with session.post(f"{url}/v2/models/vllm_model/generate", json=body) as reply:
                answer = await reply.json(content_type=None)
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            answer = {"error": f"{UNAVAILABLE}: {error!r}"}
        entry.text, entry.detail = answer.get("text_output", ""), answer.get("error", "")
        entry.endings.append(code_of(entry.detail) if entry.detail else ANSWERED)
