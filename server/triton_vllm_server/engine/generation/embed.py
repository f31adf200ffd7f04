"""Runs one embedding request on the engine and emits its vector."""

from typing import Any

from vllm.pooling_params import PoolingParams

from triton_vllm_protocol.events import Vector
from triton_vllm_protocol.requests import Embed
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_server.engine.checkpoint.sentence_model import SentenceModel
from triton_vllm_server.engine.generation.generate import new_request_id
from triton_vllm_server.engine.generation.prompts import Prompts
from triton_vllm_server.engine.generation.submit import submit_embedding
from triton_vllm_server.engine.interface import Job

_TRUNCATE = "truncate_prompt_tokens"


async def embed(
    llm: Any, prompts: Prompts, saved: SentenceModel, job: Job, request: Embed, lora: Any
) -> None:
    limit = request.truncate_prompt_tokens
    # As on /v1/embeddings, the tokenizer picks the side to cut, and keeps its special tokens.
    options = {} if limit is None else {_TRUNCATE: FIELDS[_TRUNCATE](_TRUNCATE, limit)}
    prompt = await prompts.completion(
        saved.prompted(request.input, request.prompt_name), [], options
    )
    dimensions, width = widths(request.dimensions, llm.model_config, saved)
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
    job.emit(Vector(job.id, output.outputs.data[:width].tolist(), len(output.prompt_token_ids)))


def widths(asked: int | None, model: Any, saved: SentenceModel) -> tuple[int | None, int | None]:
    """What to ask vLLM for, and how many of its values to keep.

    vLLM refuses even the full width from a model that cannot shorten its vectors.
    """
    is_usual = asked in (model.embedding_size, saved.truncate_dim)
    return None if is_usual else asked, asked or saved.truncate_dim
