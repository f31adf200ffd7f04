"""What a request's parameters can do for it, going by the models behind an ensemble.

Triton hands them to every step. Other backends would take them for
sampling fields, so an ensemble with such a step gets none.
"""

from typing import Any, Final, NamedTuple

from triton_vllm_client._request import Caller
from triton_vllm_client._transport.channel import Channel
from triton_vllm_protocol import tensors
from triton_vllm_protocol.errors import PermissionDeniedError

_PROMPTS: Final = {tensors.TEXT_INPUT, tensors.MESSAGES, tensors.INPUT_TOKEN_IDS}


class BackendSteps(NamedTuple):
    models: tuple[str, ...] = ()  # those of ours that get the parameters
    stand_ins: frozenset[str] = frozenset()  # of `tensors.STAND_INS`, those that work as meant


async def find_backend_steps(channel: Channel, metadata: Any) -> BackendSteps:
    inputs = {each.name for each in metadata.inputs}
    if metadata.platform != "ensemble" or tensors.CARRIER in inputs:  # as a gateway shows it
        return BackendSteps((metadata.name,)) if _is_ours(inputs) else BackendSteps()
    try:
        steps = await _leaves(channel, metadata.name)
    except PermissionDeniedError:  # configurations may be closed to this caller
        return BackendSteps()
    ours = [step for step, inputs in steps if _is_ours(inputs)]
    if not ours or len(ours) < sum(tensors.SAMPLING_PARAMETERS in inputs for _, inputs in steps):
        return BackendSteps()
    stand_ins = {tensors.ABORT_TOKEN, tensors.EXCLUDE_INPUT_IN_OUTPUT}
    writers = [step for step in ours if _PROMPTS.intersection(step.input_map)]
    if len(writers) == 1:  # or it is not clear which of them a caller's settings are for
        stand_ins |= {tensors.SAMPLING_PARAMETERS}.difference(writers[0].input_map)
        # A later step would get the answer in pieces.
        if {*writers[0].output_map.values()} >= {each.name for each in metadata.outputs}:
            stand_ins |= {tensors.STREAM}.difference(writers[0].input_map)
    return BackendSteps(
        tuple(dict.fromkeys(step.model_name for step in ours)), frozenset(stand_ins)
    )


def _is_ours(inputs: set[str]) -> bool:
    """The backend, or a model that is built on `triton_vllm_server.pipeline`."""
    return inputs >= {tensors.CONTROL, tensors.ABORT_TOKEN}


def name_the_caller(request: Any, caller: Caller, background: bool) -> None:
    request.parameters[tensors.CALLER].string_param = caller.name
    request.parameters[tensors.BACKGROUND].bool_param = background
    if caller.cache_scope:
        request.parameters[tensors.CACHE_SCOPE].string_param = caller.cache_scope


async def _leaves(channel: Channel, ensemble: str) -> list[tuple[Any, set[str]]]:
    """Its steps and those of the ensembles in it, each with the inputs that its model has."""
    found = []
    for step in await channel.steps(ensemble):
        model = await channel.describe(step.model_name)
        if model.platform == "ensemble":
            for inner, inputs in await _leaves(channel, step.model_name):
                inner.output_map.clear()  # whose names mean nothing out here
                found.append((inner, inputs))
        else:
            found.append((step, {each.name for each in model.inputs}))
    return found
