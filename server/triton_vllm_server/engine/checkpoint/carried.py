"""All that is read of a checkpoint to answer as its own library would."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from triton_vllm_server.engine.checkpoint.generation_config import NO_DEFAULTS, GenerationDefaults
from triton_vllm_server.engine.checkpoint.sentence_model import SentenceModel
from triton_vllm_server.engine.tasks import tasks_of


@dataclass(frozen=True)
class Carried:
    generation: GenerationDefaults = NO_DEFAULTS
    sentences: SentenceModel = field(default_factory=SentenceModel)

    @classmethod
    def adopt(cls, config: Any, given: Mapping[str, Any]) -> Self:
        if config.model_config.runner_type == "pooling":
            return cls(sentences=SentenceModel.adopt(config.model_config, given))
        if "generate" in tasks_of(config.model_config):
            return cls(generation=GenerationDefaults.adopt(config))
        return cls()  # a speech model's own defaults are the transcriber's
