"""Fits a request to a model that has only tensors, such as an ensemble, or refuses it."""

from typing import Any, Final

from triton_vllm_protocol import tensors
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.model_names import Target
from triton_vllm_protocol.requests import Chat, Generate, Message, Request
from triton_vllm_protocol.sampling import asked_for
from triton_vllm_protocol.values import Fields, brief, refusal

_REFUSED: Final = {"logprobs", "prompt_logprobs", "logprob_token_ids"}


def fit_to_pipeline(request: Request, target: Target, body: Fields) -> None:
    """No field that asks for something is ignored."""
    if not isinstance(request, Generate):
        return  # the SDK names the tensor that it lacks, if any
    inputs, prompt, sampling = target.status.pipeline_inputs, request.prompts[0], request.sampling
    refused = _REFUSED & sampling.keys() | ({"echo"} if request.echo else set())
    if isinstance(prompt, Chat):
        usual = Chat(prompt.messages, prompt.parse, may_merge_system=prompt.may_merge_system)
        options = set(Chat.__struct_fields__) - {"parallel_tool_calls"}
        if prompt.tool_choice == "none":
            options.remove("tool_choice")
        refused |= {name for name in options if getattr(prompt, name) != getattr(usual, name)}
        prompt.parse = False
    if refused:
        raise InvalidArgumentError(f"a pipeline cannot honour {brief(min(refused))}")
    if isinstance(prompt, Chat) and tensors.MESSAGES not in inputs:
        request.prompts = [_as_text(prompt.messages)]
    if tensors.SAMPLING_PARAMETERS in inputs:
        sampling["max_tokens"] = sampling["max_tokens"] or request.default_max_tokens
        return
    if not any(map(body.given.get, ("max_tokens", "max_completion_tokens", "max_output_tokens"))):
        del sampling["max_tokens"]  # which was only the route's default
    if asked := asked_for(sampling):
        raise InvalidArgumentError(
            f"the pipeline {target.name!r} cannot honour {', '.join(sorted(asked))}: it has no "
            f"{tensors.SAMPLING_PARAMETERS} input"
        )
    request.sampling = {"max_tokens": None}


def _as_text(messages: list[Message]) -> str:
    turns = [_turn(f"messages[{place}]", message) for place, message in enumerate(messages)]
    if len(turns) == 1 and turns[0][0] == "user":
        return turns[0][1]
    return "".join(f"{role.capitalize()}: {text}\n" for role, text in turns) + "Assistant:"


def _turn(name: str, message: Any) -> tuple[str, str]:
    match message:
        case {"tool_calls": [_, *_]}:
            raise InvalidArgumentError(
                f"{name}.tool_calls cannot be put in a pipeline's text_input"
            )
        case {"role": str(role), "content": str(text)}:
            return role, text
        case {"role": str(role), "content": list(parts)}:
            return role, "\n".join(_part(f"{name}.content", part) for part in parts)
    raise refusal(name, "an object with a role and content", message)


def _part(name: str, part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise refusal(f"for a pipeline without messages, each part of {name}", "text", part)
