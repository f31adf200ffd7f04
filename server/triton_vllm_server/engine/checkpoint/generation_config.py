"""`generation_config.json`: the defaults of every request, by any way in."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, Self

from triton_vllm_protocol.sampling import MODEL_DEFAULTS
from triton_vllm_protocol.values import brief
from triton_vllm_server.config.settings import SettingsError

_BANNED: Final = -1e9
_UNSUPPORTED: Final[dict[str, Any]] = {  # with the value at which each does nothing
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens")),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "dola_layers")),
    "watermarking_config": None,
}


def read_generation_config(model: Any) -> dict[str, Any]:
    saved = {} if model.generation_config == "vllm" else model.try_get_generation_config()
    return {**saved, **model.override_generation_config}


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]
    stop: list[str]
    min_tokens: int
    banned_tokens: list[int]

    @classmethod
    def adopt(cls, config: Any) -> Self:
        """Takes vLLM's whole configuration, before an engine is built from it."""
        model = config.model_config
        saved = read_generation_config(model)
        words = saved.get("bad_words_ids") or []
        refused = [k for k, v in _UNSUPPORTED.items() if saved.get(k) not in (None, v, [])]
        refused += ["bad_words_ids"] * any(len(word) > 1 for word in words)
        if config.speculative_config:  # beside which vLLM takes no bias and no least length
            refused += filter(saved.get, ("suppress_tokens", "bad_words_ids", "min_new_tokens"))
        if refused:
            raise SettingsError(
                f"the model's generation_config.json has {refused[0]} {brief(saved[refused[0]])}, "
                "which vLLM cannot apply. To serve it without, put in model.json: "
                f'"override_generation_config": {json.dumps(dict.fromkeys(refused))}'
            )
        if saved.get("do_sample") is False:
            model.override_generation_config = {
                "temperature": 0,
                **model.override_generation_config,
            }
        sampling = model.get_diff_sampling_param()
        stop = saved.get("stop_strings") or []
        return cls(
            {name: sampling[name] for name in sampling.keys() & {*MODEL_DEFAULTS, "max_tokens"}},
            [stop] if isinstance(stop, str) else stop,
            saved.get("min_new_tokens") or 0,
            [*(saved.get("suppress_tokens") or ()), *(word[0] for word in words)],
        )

    def under(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A request's sampling fields, over these. One with no length gets the model's."""
        merged = self.sampling | fields
        if "max_tokens" in self.sampling and fields.get("max_tokens") is None:
            merged["max_tokens"] = max(self.sampling["max_tokens"], fields.get("min_tokens", 0))
        return merged

    def complete(self, params: Any) -> None:
        """Add the rest to vLLM's sampling parameters."""
        if self.banned_tokens:
            params.logit_bias = banning(self.banned_tokens) | (params.logit_bias or {})
        if self.min_tokens and not params.min_tokens:
            params.min_tokens = min(self.min_tokens, params.max_tokens or self.min_tokens)
        if self.stop and not params.stop and params.detokenize:
            params.stop = list(self.stop)


def banning(token_ids: Iterable[int]) -> dict[int, float]:
    return dict.fromkeys(token_ids, _BANNED)


NO_DEFAULTS: Final = GenerationDefaults({}, [], 0, [])
