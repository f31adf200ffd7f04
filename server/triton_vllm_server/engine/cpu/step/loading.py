"""Decides how a model will run, between vLLM's building it and loading its weights."""

import importlib.metadata
import logging
from typing import Any

from vllm.model_executor.model_loader import get_model_loader, register_model_loader

from triton_vllm_server.engine.checkpoint.quantized.grids import stored_quantization
from triton_vllm_server.engine.cpu.kernels.attention import LONGEST_CONTEXT
from triton_vllm_server.engine.cpu.kernels.cache import PAGE
from triton_vllm_server.engine.cpu.step.products import replace_products
from triton_vllm_server.engine.cpu.step.traces import Traces
from triton_vllm_server.engine.cpu.step.tracing import NotPlanned
from triton_vllm_server.engine.cpu.step.weights import Weights, take_over

_log = logging.getLogger(__name__)


class Loading:
    """Make it before the model loads. Afterwards it has `traces`, or vLLM must run the model."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self.traces: Traces | None = None
        self._config, self.weights = config, weights
        prepare = self._prepare

        class Loader(type(get_model_loader(config.load_config))):  # type: ignore[misc]
            def load_weights(self, model: Any, model_config: Any) -> None:
                if model_config is config.model_config:  # and not a draft model's
                    prepare(model)
                super().load_weights(model, model_config)

        register_model_loader(config.load_config.load_format)(Loader)

    def _prepare(self, model: Any) -> None:
        try:
            _check_settings(self._config)
            self.traces = Traces(model, self._config.model_config)
        except NotPlanned as cause:
            _log.warning("vLLM runs this model's layers one by one, which is slower: %s", cause)
        planned = self.traces.layers if self.traces else []
        for layer in planned:
            take_over(layer, lambda _: None)
        self.weights.pack_on_arrival(planned)
        if is_quantized := bool(stored_quantization(self._config.model_config)):
            self.weights.pack_tables_on_arrival(planned)
        others = set(model.modules()).difference(planned, _pooler_of(model))
        replace_products(others, self.weights, is_quantized=is_quantized)


def _pooler_of(model: Any) -> Any:
    return model.pooler.modules() if getattr(model, "pooler", None) else ()


def _check_settings(config: Any) -> None:
    model, cache, lora = config.model_config, config.cache_config, config.lora_config
    plugins = importlib.metadata.entry_points(group="vllm.logits_processors")
    obstacles = {
        "parallelism": config.parallel_config.world_size_across_dp > 1,
        "speculative_config": config.speculative_config,
        "kv_transfer_config": config.kv_transfer_config,
        "watermark_config": getattr(config, "watermark_config", None),
        "logits_processors": model.logits_processors or plugins,
        "this logprobs_mode": model.logprobs_mode != "raw_logprobs",
        "enable_prompt_embeds": model.enable_prompt_embeds,
        "attention within pictures": model.is_mm_prefix_lm,
        "adapters of an encoder": lora
        and (model.is_encoder_decoder or lora.enable_tower_connector_lora),
        "this kv_cache_dtype": cache.cache_dtype != "auto",
        "this block_size": cache.block_size % PAGE,
        "this max_model_len": model.max_model_len > LONGEST_CONTEXT,
    }
    for name, is_there in obstacles.items():
        if is_there:
            raise NotPlanned(f"our step cannot do {name}")
