"""Embeds with transformers' own model, where vLLM has none and cannot lend it its attention."""

import itertools
import logging
from argparse import Namespace
from collections import defaultdict
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from vllm.model_executor.models.registry import ModelRegistry

from triton_vllm_server.config import hub
from triton_vllm_server.config.settings import read_json_object
from triton_vllm_server.engine.checkpoint.lora_modules import WORKER_EXTENSION

_log = logging.getLogger(__name__)


def choose_any_encoder(args: Namespace) -> None:
    file = hub.file_of(args.model, "config.json", args.revision)
    config = read_json_object(file) if file else {}
    name = str(next(iter(config.get("architectures") or ()), ""))
    is_known = name in ModelRegistry.get_supported_archs() or args.worker_extension_cls
    is_encoder = config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_known or not is_encoder or config.get("is_encoder_decoder") or args.model_impl != "auto":
        return
    if name.endswith(("Model", "ForMaskedLM")) and hasattr(transformers, name):
        _log.warning("vLLM has no %s, so transformers runs it, which is slower", name)
        args.hf_overrides = {"architectures": [AnyEncoderModel.__name__], **args.hf_overrides}
        args.worker_extension_cls, args.enforce_eager = WORKER_EXTENSION, True


class AnyEncoderModel(torch.nn.Module):  # type: ignore[misc]
    """For vLLM, which gives a step's inputs end to end."""

    is_pooling_model, attn_type = True, "encoder_only"
    default_seq_pooling_type, default_tok_pooling_type = "CLS", "ALL"

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        from vllm.model_executor.layers.pooler import DispatchPooler

        super().__init__()
        self._config, self._device = vllm_config.model_config, vllm_config.device_config.device
        self.pooler = DispatchPooler.for_embedding(self._config.pooler_config)

    def load_weights(self, weights: Any) -> None:
        config = self._config
        options = {"config": config.hf_config, "revision": config.revision, "dtype": config.dtype}
        self.model = transformers.AutoModel.from_pretrained(config.model, **options)
        self.model.to(self._device)

    def embed_input_ids(self, input_ids: Any) -> Any:
        return self.model.get_input_embeddings()(input_ids)

    def forward(self, input_ids: Any, positions: Any, **_: Any) -> Any:
        """Inputs of one length run together, so no padding can change a result."""
        starts = (positions == 0).nonzero().flatten().tolist()
        by_length = defaultdict[int, list[int]](list)
        for start, end in itertools.pairwise([*starts, len(positions)]):
            by_length[end - start].append(start)
        states = self.model.get_input_embeddings().weight.new_empty(
            len(positions), self._config.get_hidden_size()
        )
        for length, firsts in by_length.items():
            rows = (torch.tensor(firsts)[:, None] + torch.arange(length)).to(input_ids.device)
            states[rows] = self.model(input_ids[rows].long()).last_hidden_state
        return states


ModelRegistry.register_model(AnyEncoderModel.__name__, AnyEncoderModel)
