"""Finds the parts of an adapter that an engine has no place for. vLLM silently leaves them out."""

from typing import Any

from triton_vllm_server.config.settings import SettingsError

WORKER_EXTENSION = "triton_vllm_server.engine.worker_extension.WorkerExtension"


async def check_all_modules_are_used(llm: Any, lora_id: int) -> None:
    if llm.vllm_config.parallel_config.worker_extension_cls != WORKER_EXTENSION:
        return
    by_worker = await llm.collective_rpc("unused_lora_modules", args=(lora_id,))
    if unused := set.intersection(*map(set, by_worker)):  # each stage of a pipeline has some layers
        raise SettingsError(
            f"the engine has no place for {len(unused)} of its modules, such as {min(unused)}. It "
            "was made for another class of model, or needs model.json's enable_tower_connector_lora"
        )
