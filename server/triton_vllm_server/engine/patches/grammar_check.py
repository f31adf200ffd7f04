"""Takes the check of a grammar out of vLLM's checks of a request, for `Grammars` to make.

Every release needs it: the check compiles the grammar, and would do so on the event loop.
"""

from typing import Any, Final

from vllm.sampling_params import SamplingParams

_validate: Final = SamplingParams._validate_structured_outputs


def leave_grammars_to_us() -> None:
    SamplingParams._validate_structured_outputs = lambda *args: None


def validate_grammar(config: Any, params: Any, tokenizer: Any) -> None:
    _validate(params, config.model_config, config.structured_outputs_config, tokenizer)
