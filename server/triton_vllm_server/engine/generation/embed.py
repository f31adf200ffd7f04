"""Runs one embedding request on the engine and emits its vector."""

from typing import Any

from vllm.pooling_params import PoolingParams

from triton_vllm_protocol.events import Vector
from triton_vllm_protocol.requests import Embed
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_server.engine.generation.generate import new_request_id
from triton_vllm_server.engine.generation.prompts import Prompts
from triton_vllm_server.engine.generation.submit import submit_embedding
from triton_vllm_server.engine.interface import Job

_TRUNCATE = "truncate_prompt_tokens"


async def embed(llm: Any, prompts: Prompts, job: Job, request: Embed, lora: Any) -> None:
    limit = request.truncate_prompt_tokens
    # As on /v1/embeddings, the tokenizer picks the side to cut, and keeps its special tokens.
    options = {} if limit is None else {_TRUNCATE: FIELDS[_TRUNCATE](_TRUNCATE, limit)}
    prompt = await prompts.completion(request.input, [], options)
    dimensions = shortened_to(request.dimensions, llm.model_config)
    output = await submit_embedding(
        llm,
        job,
        prompt,
        pooling_params=PoolingParams(task="embed", dimensions=dimensions),
        request_id=new_request_id(),
        lora_request=lora,
        trace_headers=job.trace,
        priority=request.priority,
    )
    job.emit(Vector(job.id, output.outputs.data.tolist(), len(output.prompt_token_ids)))


def shortened_to(dimensions: int | None, model: Any) -> int | None:
    """vLLM refuses even the full width from a model that cannot shorten its vectors."""
    return None if dimensions == model.embedding_size else dimensions
