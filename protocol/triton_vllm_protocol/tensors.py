"""The model's tensors: NVIDIA's `vllm_backend` contract, and our additions."""

from typing import Final, NamedTuple

TEXT_INPUT: Final = "text_input"
IMAGE: Final = "image"
STREAM: Final = "stream"
SAMPLING_PARAMETERS: Final = "sampling_parameters"
EXCLUDE_INPUT_IN_OUTPUT: Final = "exclude_input_in_output"
EMBEDDING_REQUEST: Final = "embedding_request"
RERANK_REQUEST: Final = "rerank_request"
CLASSIFY_REQUEST: Final = "classify_request"
TRANSCRIPTION_REQUEST: Final = "transcription_request"
AUDIO: Final = "audio"
INPUT_TOKEN_IDS: Final = "input_token_ids"
MESSAGES: Final = "messages"
ABORT_TOKEN: Final = "abort_token"
TIMEOUT_SECONDS: Final = "timeout_seconds"
CONTROL: Final = "control"
CARRIER: Final = "carrier"

TEXT_OUTPUT: Final = "text_output"
FINISH_REASON: Final = "finish_reason"
CUMULATIVE_LOGPROB: Final = "cumulative_logprob"
LOGPROBS: Final = "logprobs"
NUM_INPUT_TOKENS: Final = "num_input_tokens"
NUM_OUTPUT_TOKENS: Final = "num_output_tokens"
TOKEN_IDS: Final = "token_ids"
PROMPT_LOGPROBS: Final = "prompt_logprobs"
CONTROL_REPLY: Final = "control_reply"
FRAME: Final = "frame"

CALLER: Final = "caller"
BACKGROUND: Final = "background"
CACHE_SCOPE: Final = "cache_scope"
"""Not tensors, but parameters of a plain request."""

STAND_INS: Final = (STREAM, EXCLUDE_INPUT_IN_OUTPUT, SAMPLING_PARAMETERS, ABORT_TOKEN)
"""A parameter of one of these names stands in for the tensor, where that is absent. An ensemble
hands its steps only the tensors that it maps, but all of its request's parameters."""

UNFINISHED: Final = "None"
"""The `finish_reason` of a choice that is still running."""


class TensorSpec(NamedTuple):
    datatype: str
    length: int  # -1 for any length


OPTIONAL_OUTPUTS: Final = {
    FINISH_REASON: TensorSpec("BYTES", -1),
    CUMULATIVE_LOGPROB: TensorSpec("FP32", -1),
    LOGPROBS: TensorSpec("BYTES", -1),
    NUM_INPUT_TOKENS: TensorSpec("UINT32", 1),
    NUM_OUTPUT_TOKENS: TensorSpec("UINT32", -1),
    TOKEN_IDS: TensorSpec("BYTES", -1),
    PROMPT_LOGPROBS: TensorSpec("BYTES", 1),
}

RETURN_FLAGS: Final = {output: f"return_{output}" for output in OPTIONAL_OUTPUTS}
"""The input that turns each optional output on."""

INPUTS: Final = {
    TEXT_INPUT: TensorSpec("BYTES", 1),
    IMAGE: TensorSpec("BYTES", -1),
    STREAM: TensorSpec("BOOL", 1),
    SAMPLING_PARAMETERS: TensorSpec("BYTES", 1),
    EXCLUDE_INPUT_IN_OUTPUT: TensorSpec("BOOL", 1),
    **{flag: TensorSpec("BOOL", 1) for flag in RETURN_FLAGS.values()},
    EMBEDDING_REQUEST: TensorSpec("BYTES", 1),
    INPUT_TOKEN_IDS: TensorSpec("INT32", -1),
    MESSAGES: TensorSpec("BYTES", 1),
    ABORT_TOKEN: TensorSpec("BYTES", 1),
    TIMEOUT_SECONDS: TensorSpec("FP32", 1),
    CONTROL: TensorSpec("BYTES", 1),
    CARRIER: TensorSpec("BYTES", 1),
    RERANK_REQUEST: TensorSpec("BYTES", 1),
    CLASSIFY_REQUEST: TensorSpec("BYTES", 1),
    TRANSCRIPTION_REQUEST: TensorSpec("BYTES", 1),
    AUDIO: TensorSpec("BYTES", 1),
}

OUTPUTS: Final = {
    TEXT_OUTPUT: TensorSpec("BYTES", -1),
    **OPTIONAL_OUTPUTS,
    CONTROL_REPLY: TensorSpec("BYTES", 1),
    FRAME: TensorSpec("BYTES", 1),
}
