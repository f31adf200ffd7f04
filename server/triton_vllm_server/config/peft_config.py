"""What PEFT's `adapter_config.json` can say, and which of it can be served."""

from collections.abc import Mapping
from typing import Any, Final

from triton_vllm_protocol.values import brief
from triton_vllm_server.config.settings import SettingsError

LORA_RANKS: Final = (16, 32, 64, 128, 256, 320, 512)
"""Those that an engine may be built for."""

_SCALING: Final = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
_OTHER_ARITHMETIC: Final = {
    *("lora_bias", "layer_replication", "trainable_token_indices", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config"),
}
_HEADS: Final = {"classifier", "score"}
# The others, such as PiSSA and LoftQ, change the base model's weights as they load.
_PLAIN_STARTS: Final = {"gaussian", "eva", "orthogonal", "mica", "lora_ga"}


def check_features(config: Mapping[str, Any]) -> None:
    """vLLM skips what it does not know, and would answer as no trainer ever saw."""
    for key, value in config.items():
        if value and _is_unservable(key, value):
            raise SettingsError(
                f"its {key} is {brief(value)}, which vLLM cannot apply; merge the adapter into "
                "its base model with PEFT's merge_and_unload, and serve that as a model"
            )


def _is_unservable(key: str, value: Any) -> bool:
    match key:
        case "peft_type":
            return str(value).upper() != "LORA"
        case "bias":
            return bool(value != "none")
        case "modules_to_save":
            return not (isinstance(value, list) and _HEADS.issuperset(map(str, value)))
        case "init_lora_weights":
            return isinstance(value, str) and value.lower() not in _PLAIN_STARTS
    return key in _OTHER_ARITHMETIC or (key.startswith("use_") and key != "use_rslora")


def rank_of(config: Mapping[str, Any]) -> int:
    """The highest of any module, or 0 if none is readable."""
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    return max((rank for rank in ranks if type(rank) is int), default=0)


def scaling_of(config: Mapping[str, Any]) -> list[Any]:
    """All of it that shapes answers, beside the weights."""
    return [config.get(key) or None for key in _SCALING]
