"""Lets `offload` choose the thread for each step of vLLM's renderer.

Every release needs it: one thread serves all callers in order of arrival, so a long prompt holds
up everyone's, and a short one spends longer on its way there than in being tokenized.
"""

from typing import Any

from triton_vllm_server.engine.offload.work import RenderThreads


def share_renderer_threads(renderer: Any) -> RenderThreads:
    model, executor = renderer.model_config, renderer._executor
    # Such a model's pictures pass through this executor, and their cache has no lock.
    embeds_pictures = model.runner_type == "pooling" and model.is_multimodal_model
    threads = RenderThreads(executor.submit, model.renderer_num_workers, only=embeds_pictures)
    executor.submit = threads.submit
    return threads
